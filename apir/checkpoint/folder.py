"""A checkpoint's folder, which at every moment holds the old checkpoint or the new one, complete.

Each save has a token, which is in the names of its files. It first makes an empty file for its index, the claim, and
commits by one rename: of the claim to `.metadata`, or of a new folder from its hidden name. Whoever deletes a save's
files first takes that name away, so a save either has committed or never will, whatever other jobs do. A running save
also locks its claim, and is then left alone. Only files with apir's own kind of name are ever deleted.

An object store cannot rename, and nor can its mounts. There a save writes its index twice: to a spare file of its own,
and then, if its claim is still there, over `.metadata`. A reader takes the spare if `.metadata` is not whole. A save
that has a spare may yet overwrite `.metadata`, even after later ones have. So its files stay until it has done that, or
until a save has committed that is later by a day.

A series is a folder of numbered checkpoints. A run that goes back to an earlier step abandons the later ones.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from apir.checkpoint.formats.native import DATA_FILE, METADATA, SPARE_INDEX, read_index, read_serial, serial_in
from apir.errors import Error
from apir.formats.drafts import CANNOT_RENAME
from apir.storage.paths import AnyPath, StoreError, durable, names_in

if sys.platform != "win32":
    import fcntl

_PARTIAL = re.compile(r"\.(.*?)(?:\.([0-9a-f]{16}))?\.apir-partial", re.DOTALL)
"""A claim, or a hidden folder."""
_NUMBERED = re.compile(r"step-(\d+)")
GRACE_NANOSECONDS = 24 * 3600 * 10**9
"""The longest that a save is taken to stall between its spare and `.metadata`, with the difference between clocks."""


@dataclass(frozen=True)
class Draft:
    """A save that is under way."""

    path: AnyPath
    token: str
    is_new: bool
    renames: bool = True

    @property
    def folder(self) -> AnyPath:
        return self.path.with_name(f".{self.path.name}.{self.token}.apir-partial") if self.is_new else self.path

    @property
    def claim(self) -> AnyPath:
        return self.folder / (METADATA if self.is_new else f"{METADATA}.{self.token}.apir-partial")

    @property
    def spare(self) -> AnyPath:
        return self.path / f"{METADATA}.{self.token}.apir-spare"

    def data_file(self, rank: int) -> AnyPath:
        return self.folder / f"__{rank}_{self.token}.distcp"

    def commit(self, metadata: bytes) -> None:
        """If it raises, this save is not the checkpoint."""
        try:
            if self.renames:
                self._rename(metadata)
            else:
                self._overwrite(metadata)
        except Exception as error:
            # A network file system may report the failure of a rename that it has done.
            if self.token not in (_tokens_in_use(self.path) or ()):
                if isinstance(error, FileNotFoundError):
                    raise Error("its files were deleted meanwhile, perhaps by another job that saves there") from error
                raise

    def _overwrite(self, metadata: bytes) -> None:
        with durable(self.spare) as stream:
            stream.write(metadata)
        try:
            self.claim.stat()
        except FileNotFoundError:
            _unlink([self.spare])
            raise
        try:
            with durable(self.path / METADATA) as stream:
                stream.write(metadata)
        except OSError:
            # A mount has refused. A request to a store, on the other hand, may arrive after it has timed out.
            if serial_in(self.path / METADATA) is not None:
                _unlink([self.spare])
            raise
        with contextlib.suppress(StoreError):
            _unlink([self.spare])

    def _rename(self, metadata: bytes) -> None:
        with durable(self.claim, "r+b") as stream:
            stream.write(metadata)
        _sync(self.folder)
        if self.is_new:
            self._rename_folder(metadata)
        else:
            os.replace(str(self.claim), str(self.path / METADATA))
        _sync(self.path.parent if self.is_new else self.path)

    def _rename_folder(self, metadata: bytes) -> None:
        try:
            os.rename(str(self.folder), str(self.path))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) or not is_checkpoint(self.path):
                raise
            # Another job was first.
            files, inside = read_index(self.folder).files, Draft(self.path, self.token, False)
            with _claimed(inside):
                for name in files:
                    os.rename(str(self.folder / name), str(self.path / name))
                inside.commit(metadata)


@contextlib.contextmanager
def drafting(path: AnyPath) -> Iterator[Draft]:
    """It first clears away what killed saves have left, which may be what fills the disk."""
    if path.exists() and not path.is_dir():
        raise Error("a file is in its place, and a checkpoint is a folder")
    names, is_first = names_in(path), not is_checkpoint(path)
    if is_first and any(name == METADATA or not _is_ours(name) for name in names):
        raise Error("the folder holds other files, and is not one of apir's checkpoints; choose a new or empty one")
    # Data files with neither an index nor a claim would look like a damaged checkpoint.
    if not (claims_first := is_first and bool(names)):
        sweep(path)
    hides = not path.exists() and _can_rename(path, is_new=True)
    renames = hides or _can_rename(path, is_new=False)
    try:
        with contextlib.ExitStack() as stack:
            for attempts_left in (2, 1, 0):
                # Until the claim is locked, another job may take it for a killed save's.
                with contextlib.suppress(FileNotFoundError) if attempts_left else contextlib.nullcontext():
                    draft = Draft(path, secrets.token_hex(8), hides and not path.exists(), renames)
                    stack.enter_context(_claimed(draft))
                    break
            if claims_first:
                sweep(path, running=draft.token)
            yield draft
    finally:
        sweep(path)


def _can_rename(path: AnyPath, is_new: bool) -> bool:
    """Tried on what looks like a killed save's: a hidden folder, or a claim."""
    if not isinstance(path, Path):
        return False
    old, new = (Draft(path, secrets.token_hex(8), is_new) for _ in range(2))
    try:
        old.folder.mkdir(parents=True, exist_ok=True)
        old.claim.touch()
        os.rename(*map(str, (old.folder, new.folder) if is_new else (old.claim, new.claim)))
    except OSError as error:
        return error.errno not in CANNOT_RENAME
    finally:
        _unlink([old.claim, new.claim])
        for each in (old, new) if is_new else ():
            with contextlib.suppress(OSError):
                each.folder.rmdir()
    return True


def sweep(path: AnyPath, running: str | None = None) -> None:
    """Delete what belongs neither to the checkpoint nor to a running save. If a store fails, the next sweep will."""
    with contextlib.suppress(StoreError):
        delete_unfinished(path.parent, lambda name: name == path.name)
        names = names_in(path)
        files = {name: match[1] for name in names if (match := DATA_FILE.fullmatch(name))}
        claims = {match[2] for name in names if (match := _PARTIAL.fullmatch(name)) and f".{match[1]}" == METADATA}
        spares = {match[1] for match in map(SPARE_INDEX.fullmatch, names) if match}
        tokens = {*files.values(), *claims, *spares} - ({running} if running else set())
        ended = {token for token in tokens if _end(path, token)}
        # Read only now that none of those can commit any more.
        if ended and (in_use := _tokens_in_use(path)) is not None:
            _unlink([path / name for name, token in files.items() if token in ended - in_use])


def _end(path: AnyPath, token: str | None) -> bool:
    """Take away a save's claim, unless it is running. Returns whether it can no longer become the checkpoint."""
    draft = Draft(path, token or "", False)
    claim = draft.claim if token else path / f"{METADATA}.apir-partial"
    try:
        with contextlib.suppress(FileNotFoundError), _unless_running(claim):
            claim.unlink()
        if draft.spare.exists():
            serial, current = serial_in(draft.spare), serial_in(path / METADATA)
            has_committed = serial == current and token in (_tokens_in_use(path) or ())
            if serial is not None and not has_committed and (current or 0) < serial + GRACE_NANOSECONDS:
                return False
            draft.spare.unlink()
    except OSError:
        return False
    return True


def delete_unfinished(parent: AnyPath, is_wanted: Callable[[str], object]) -> None:
    """The hidden folders that killed saves have left, for the checkpoints whose names are wanted."""
    if not isinstance(parent, Path):
        return
    for name in names_in(parent):
        if (hidden := _PARTIAL.fullmatch(name)) and is_wanted(hidden[1]) and not (parent / name).is_symlink():
            taken = Draft(parent / hidden[1], secrets.token_hex(8), True).folder
            with contextlib.suppress(OSError):
                with _unless_running(parent / name / METADATA):
                    os.rename(parent / name, str(taken))
                _unlink([taken / each for each in names_in(taken) if _is_ours(each)])
                taken.rmdir()


def delete(path: AnyPath) -> None:
    """The folder stays if the user has put something of their own into it."""
    if not path.is_symlink():
        _unlink([*(path / name for name in names_in(path) if SPARE_INDEX.fullmatch(name)), path / METADATA])
        sweep(path)
        with contextlib.suppress(OSError):
            path.rmdir()


def is_checkpoint(path: AnyPath) -> bool:
    """Intact or not. The files of a first save that still has its claim are none."""
    names = names_in(path)
    tokens = {match[1] for match in map(DATA_FILE.fullmatch, names) if match}
    is_first = METADATA not in names and any(map(_PARTIAL.fullmatch, names))
    if not is_first and any(Draft(path, token, False).claim.name not in names for token in tokens):
        return True
    try:
        return bool(read_index(path))
    except StoreError:
        raise
    except Error:
        return False


@contextlib.contextmanager
def _claimed(draft: Draft) -> Iterator[None]:
    draft.folder.mkdir(parents=True, exist_ok=True)
    draft.claim.touch(exist_ok=False)
    with _locked(draft.claim, waits=True) if draft.renames else contextlib.nullcontext():
        draft.claim.stat()
        yield


@contextlib.contextmanager
def _unless_running(claim: AnyPath) -> Iterator[None]:
    """Raises `BlockingIOError` if the claim's save is running."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            stack.enter_context(_locked(claim, waits=False))
        yield


@contextlib.contextmanager
def _locked(file: AnyPath, waits: bool) -> Iterator[None]:
    """Where there are no locks, the later of two saves makes the earlier fail."""
    if sys.platform == "win32" or not isinstance(file, Path):
        yield
        return
    with open(file, "r+b") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            pass
        try:
            yield
        finally:
            # Closing would leave it locked in a data worker that was forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(stream, fcntl.LOCK_UN)


def _tokens_in_use(path: AnyPath) -> set[str] | None:
    """None if the index cannot be read."""
    try:
        if not any(map(SPARE_INDEX.fullmatch, names_in(path))):
            (path / METADATA).stat()
        return {match[1] for name in read_index(path).files if (match := DATA_FILE.fullmatch(name))}
    except FileNotFoundError:
        return set()
    except (Error, OSError):
        return None


def _is_ours(name: str) -> bool:
    return name == METADATA or any(pattern.fullmatch(name) for pattern in (DATA_FILE, _PARTIAL, SPARE_INDEX))


def _unlink(files: list[AnyPath]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()


def _sync(folder: AnyPath) -> None:
    """Some file systems cannot do this for a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(str(folder), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Numbered(NamedTuple):
    serial: int
    number: int
    path: AnyPath


def next_serial(path: AnyPath) -> int:
    """The time, unless a machine whose clock is ahead has saved beside this path."""
    others = _numbered_in(path.parent) if _NUMBERED.fullmatch(path.name) else []
    return max([time.time_ns(), *(each.serial + 1 for each in others)])


def lineage(folder: AnyPath) -> list[Numbered]:
    """The one that was saved last and those that led to it, newest first."""
    return _not_abandoned(_numbered_in(folder))


def prune(newest: AnyPath, keep: int | None) -> None:
    """An abandoned checkpoint stays until the run has passed its number, in case going back was a mistake."""
    delete_unfinished(newest.parent, _NUMBERED.fullmatch)
    found = _numbered_in(newest.parent)
    if keep is not None and (own := next((each for each in found if each.path == newest), None)):
        earlier = [each for each in found if each <= own]
        kept = _not_abandoned(earlier)[:keep]
        for each in earlier:
            if each.number < own.number and each not in kept:
                delete(each.path)


def _not_abandoned(found: list[Numbered]) -> list[Numbered]:
    chain: list[Numbered] = []
    for each in sorted(found, reverse=True):
        if not chain or each.number < chain[-1].number:
            chain.append(each)
    return chain


def _numbered_in(folder: AnyPath) -> list[Numbered]:
    listed, found = None, list[Numbered]()
    # Another job may add one and prune the rest while they are looked at.
    while listed != (listed := sorted((int(m[1]), m[0]) for m in map(_NUMBERED.fullmatch, names_in(folder)) if m)):
        found, latest = [], 0
        for number, name in listed:
            if is_checkpoint(path := folder / name):
                # One whose index is damaged is taken to follow those with lower numbers.
                serial = latest if (stored := read_serial(path)) is None else stored
                found.append(Numbered(serial, number, path))
                latest = max(latest, serial)
    return found
