"""`apir.save`: every rank writes one file, and then rank 0 makes them the checkpoint."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from apir.checkpoint.folder import Draft, drafting, next_serial, sweep
from apir.checkpoint.formats.dcp_metadata import import_dcp, pickled_metadata
from apir.checkpoint.formats.native import Index, check_index, encode_index
from apir.checkpoint.parts import StatePart, generators_part, parts_of, path_and_state
from apir.checkpoint.ranks import Channel, Ranks, describe
from apir.checkpoint.writer import Writer, check_contents
from apir.errors import Error
from apir.signals import signals_held
from apir.storage.paths import AnyPath, RemotePath, StoreError, size_of
from apir.tune.job.settings import current_order

_WHAT = "apir.save"
_LAST = -1000


class Saving:
    """A save, which may still be writing."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        # Not `Thread.join`, which takes the thread for ended once Ctrl-C has interrupted it.
        self._ended = threading.Event()
        self._ended.set()
        self._error: BaseException | None = None

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is complete on disk, or raise why it is not."""
        self._ended.wait()
        with contextlib.suppress(ValueError):
            _unseen.remove(self)
        if self._error is not None:
            raise self._error

    def _start(self, finish: Callable[[], None]) -> None:
        def run() -> None:
            try:
                finish()
            except BaseException as error:
                self._error = error
            finally:
                self._ended.set()

        _check_at_exit(os.getpid())
        if isinstance(self.path, RemotePath):
            _end_before_thread_pools(os.getpid())
        self._ended.clear()
        # Not a daemon, so that the interpreter waits for it before it exits.
        threading.Thread(target=run, name="apir.save", daemon=False).start()
        _unseen.append(self)


_unseen: list[Saving] = []
"""Background saves whose outcome nobody has asked for."""


def save(*path_and_things: Any, background: bool = False, weights_only: bool = False, **named: Any) -> Saving:
    """Write models, optimizers, anything else with a `state_dict`, tensors and values, given by name, to a folder.

    Every rank calls it. The random generators are saved too, unless `weights_only`, which keeps the models alone.
    With `background`, it returns once it has copied the state; call the result's `wait()` to learn the outcome.
    """
    path, state = path_and_state(path_and_things, _WHAT)
    return save_parts(path, parts_of(state, named, _WHAT, weights_only), background, weights_only)


def save_parts(
    path: AnyPath,
    parts: list[StatePart],
    background: bool,
    weights_only: bool,
    afterwards: Callable[[], None] = lambda: None,
) -> Saving:
    """Rank 0 calls `afterwards` once the checkpoint is complete."""
    if not parts:
        raise Error(f"{_WHAT} was given nothing to save; name each thing, as in {_WHAT}(path, model=model)")
    if current_order() is not None:
        # A search's trial must not replace or prune what real training has saved.
        return Saving(path)
    wait_for_saves()
    ranks, doing = Ranks(parts, _WHAT), f"save the checkpoint {path}"
    for forward in ranks.forwards:
        world, device = forward.home()
        forward.placing.give_values({}, world, device)
        forward.agreement.compare_state(world, _WHAT)
    writer = Writer(parts if weights_only else [*parts, generators_part(ranks.device)], ranks, path)
    # Nothing waits for a thread that starts while the interpreter exits.
    background = background and threading.main_thread().is_alive()
    # A handler may raise, or save to this very path.
    with signals_held(), contextlib.ExitStack() as claim, torch.no_grad():
        outlines = ranks.agree(writer.outline, doing)
        if len({each.contents for each in outlines}) > 1:
            check_contents(ranks.agree(lambda: writer.contents, doing), path)

        def prepare() -> Draft | None:
            writer.take_share(outlines, copy=background)
            if ranks.rank:
                return None
            import_dcp()
            return claim.enter_context(drafting(path))

        draft = ranks.agree(prepare, doing)[0]
        assert draft is not None
        # Machines may have the same folder under different paths.
        draft, saving = replace(draft, path=path), Saving(path)
        finish = partial(_finish, writer, draft, Channel(ranks), ranks.rank, afterwards, claim.pop_all())
        if background:
            saving._start(finish)
        else:
            finish()
    return saving


def wait_for_saves() -> None:
    """Wait for the background save, if there is one, and raise its error unless that has been raised already."""
    for saving in list(_unseen):
        saving.wait()


def let_saves_end() -> None:
    """As `wait_for_saves`, but an error is kept for later."""
    for saving in list(_unseen):
        saving._ended.wait()


def _finish(
    writer: Writer,
    draft: Draft,
    channel: Channel,
    rank: int,
    afterwards: Callable[[], None],
    claim: contextlib.ExitStack,
) -> None:
    """Closing the `claim` deletes the files of the old checkpoint or of this save, whichever is not in use."""
    doing = f"save the checkpoint {draft.path}"

    def write() -> Index | str:
        try:
            return writer.write(draft.data_file(rank))
        except Exception as error:
            return describe(error, doing) + (f" (on rank {rank})" if rank else "")

    def commit(report: Index | str) -> str | None:
        with claim:
            if isinstance(report, str):
                return report
            try:
                draft.commit(_metadata(report, draft))
            except Exception as error:
                return describe(error, doing)
        with contextlib.suppress(StoreError):
            afterwards()
        return None

    with claim:
        failure = channel.decide(write, _joined, commit)
    if failure:
        if rank:
            sweep(draft.path)
        raise Error(f"{failure}. Whatever was at that path is unchanged")


def _joined(first: Index | str, second: Index | str) -> Index | str:
    """A text is a failure."""
    if isinstance(first, str) or isinstance(second, str):
        return first if isinstance(first, str) else second
    first.add(second)
    return first


def _metadata(index: Index, draft: Draft) -> bytes:
    # One that would not open must not replace one that does.
    check_index(index, draft.path)
    index.serial = next_serial(draft.path)
    for rank, (name, size) in enumerate(index.files.items()):
        if rank and _size_of(draft.folder / name) != size:
            raise Error(
                f"rank 0 cannot see the file that rank {rank} wrote. Every rank must pass the same folder, "
                "on a file system that all share"
            )
    return encode_index(index, pickled_metadata(index))


def _size_of(path: AnyPath) -> int | None:
    try:
        return size_of(path)
    except FileNotFoundError:
        return None


@cache
def _end_before_thread_pools(process: int) -> None:
    """A store's client looks up hosts in a pool, and pools refuse work once Python begins to wait for its threads."""
    import concurrent.futures.thread  # noqa: F401  It must have registered first, to be called later.

    threading._register_atexit(let_saves_end)  # type: ignore[attr-defined]


@cache
def _check_at_exit(process: int) -> None:
    """Exit with 1 if a save has failed unseen, which raising in `atexit` cannot do. Other exit handlers still run."""

    def check(is_last: bool) -> None:
        if os.getpid() != process:
            return
        let_saves_end()
        if not (errors := [saving._error for saving in _unseen if saving._error is not None]):
            return
        for error in errors:
            print(f"apir: a background save failed: {error}", file=sys.stderr)
        if is_last or sys.platform == "win32":
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
        # The C library calls `_exit(1)` once the interpreter has shut down.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    if multiprocessing.parent_process() is not None and multiprocessing.get_start_method(True) != "spawn":
        # A forked worker leaves by `os._exit`, past `atexit`.
        multiprocessing.util.Finalize(None, check, (True,), exitpriority=_LAST)
    else:
        atexit.register(check, False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unseen.clear)
