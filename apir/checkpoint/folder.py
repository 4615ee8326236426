"""A checkpoint's folder, which at every moment holds the old checkpoint or the new one, whole.

Each save gives its data files new names. Over an old checkpoint, replacing `.metadata` switches to them. A new folder
is filled under a hidden name, and then renamed. Only files with apir's own kind of name are ever deleted.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from apir.checkpoint.index import DATA_FILE, METADATA, read_index
from apir.errors import Error

NUMBERED = re.compile(r"step-(\d+)")
_NEXT_METADATA = ".metadata.apir-partial"
_HIDDEN_FOLDER = re.compile(r"\.(.*)\.apir-partial", re.DOTALL)


@dataclass(frozen=True)
class Draft:
    """A save that is under way."""

    path: Path
    token: str
    is_new: bool

    @property
    def folder(self) -> Path:
        return self.path.with_name(f".{self.path.name}.apir-partial") if self.is_new else self.path

    def data_file(self, rank: int) -> Path:
        return self.folder / f"__{rank}_{self.token}.distcp"

    def commit(self, metadata: bytes) -> None:
        """If it raises, the old checkpoint stands."""
        with durable(self.folder / _NEXT_METADATA) as stream:
            stream.write(metadata)
        _sync(self.folder)
        os.replace(self.folder / _NEXT_METADATA, self.folder / METADATA)
        if self.is_new:
            _sync(self.folder)
            os.rename(self.folder, self.path)
        _sync(self.path.parent if self.is_new else self.path)
        _delete_files(self.path, lambda name: self.token not in name)

    def discard(self) -> None:
        if self.is_new:
            delete(self.folder)
        else:
            _delete_files(self.folder, lambda name: self.token in name or name == _NEXT_METADATA)


def start_draft(path: Path) -> Draft:
    """It also clears away what a save that was killed has left, which may be what fills the disk."""
    draft = Draft(path, secrets.token_hex(8), not path.exists())
    if draft.is_new:
        delete(draft.folder)
    elif not path.is_dir():
        raise Error("a file is in its place, and a checkpoint is a folder")
    elif set(os.listdir(path)) - {_NEXT_METADATA} and not is_checkpoint(path):
        raise Error("the folder holds other files, and is not one of apir's checkpoints; choose a new or empty one")
    else:
        with contextlib.suppress(Error):
            in_use = read_index(path).files if (path / METADATA).exists() else {}
            _delete_files(path, lambda name: name not in in_use)
    return draft


def is_checkpoint(path: Path) -> bool:
    """Whole or not."""
    if any(map(DATA_FILE.fullmatch, _names(path))):
        return True
    with contextlib.suppress(Error):
        return bool(read_index(path))
    return False


def numbered_in(folder: Path) -> dict[int, Path]:
    """Oldest first."""
    found = {int(match[1]): folder / name for name in _names(folder) if (match := NUMBERED.fullmatch(name))}
    return {number: path for number, path in sorted(found.items()) if is_checkpoint(path)}


def delete_unfinished(folder: Path) -> None:
    """What killed saves and deletions of numbered checkpoints have left."""
    for name in _names(folder):
        if (hidden := _HIDDEN_FOLDER.fullmatch(name)) and NUMBERED.fullmatch(hidden[1]):
            delete(folder / name)


def delete(path: Path) -> None:
    """The folder stays if the user has put something of their own into it."""
    if path.is_symlink():
        return
    with contextlib.suppress(OSError):
        (path / METADATA).unlink()
    _delete_files(path, lambda name: True)
    with contextlib.suppress(OSError):
        path.rmdir()


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    with open(path, "wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def _delete_files(folder: Path, is_spare: Callable[[str], bool]) -> None:
    for name in _names(folder):
        if (DATA_FILE.fullmatch(name) or name == _NEXT_METADATA) and is_spare(name):
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _sync(folder: Path) -> None:
    """Some file systems cannot do this for a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
