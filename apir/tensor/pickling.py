"""`torch.save` of sharded tensors, which writes them in full.

It pickles a placeholder for each, and gathers one tensor at a time as its bytes are written. Of the ranks that name
one file, only the first writes it. With nothing sharded the ranks do not meet, so each replaces the file as a whole.
"""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from apir.comm import World
from apir.comm.moving import Placed, Transfer, move
from apir.errors import Error
from apir.formats.drafts import draft_for, replacing
from apir.launchers import launched
from apir.tensor import torch_internals
from apir.tensor.shards import Shards

_WHAT = "torch.save"
_FIX = (
    "Call torch.save on every rank, outside any `if` on the rank; a file that several name is written once. Or gather "
    "on every rank, and save on one:\n"
    "    state = apir.full(model.state_dict())\n"
    "    if mesh.rank == 0:\n"
    "        torch.save(state, path)"
)


def pickled_form(tensor: Tensor, held: Shards) -> Tensor:
    """The ordinary tensor that goes into a pickle in the place of a sharded one."""
    archive = torch_internals.archive_being_pickled_for()
    if isinstance(archive, Archive) and not held.is_ordinary:
        return archive.placeholder(held)
    if held.is_ordinary or held.layout.world.is_embedded:
        full_tensor = held.gather("pickling").detach()
        return full_tensor if held.is_ordinary else held.blank_like(held.device).copy_(full_tensor)
    raise Error(f"cannot pickle {tensor!r}, since a rank has only its own shard. {_FIX}")


@contextlib.contextmanager
def opened(open_file: Callable[[Any], Any], file: Any) -> Iterator[Any]:
    """`open_file(file)`. In a job, other ranks may be writing or reading that path."""
    with contextlib.ExitStack() as stack:
        if isinstance(file, str) and (launched() or (0, 1))[1] > 1 and (draft := _draft_for(file)):
            stack.enter_context(replacing(Path(os.path.realpath(file)), draft))
            # Given the path, PyTorch would put the draft's name into the file, and the ranks' bytes would differ.
            file = stack.enter_context(open(draft, "wb"))
        yield stack.enter_context(open_file(file))


def _draft_for(file: str) -> Path | None:
    """None for a device, a pipe, a file with several names, and a path for which PyTorch has an error of its own."""
    with contextlib.suppress(OSError):
        is_new = os.path.basename(file) and not os.path.exists(file)
        is_ordinary = os.path.isfile(file) and os.access(file, os.W_OK) and os.stat(file).st_nlink == 1
        if is_new or (is_ordinary and not _is_being_written(file)):
            return draft_for(Path(os.path.realpath(file)))
    return None


def _is_being_written(file: str) -> bool:
    """By this process, as a `NamedTemporaryFile` is. Its handle would go on seeing the old file."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), os.stat(file)):
                os.write(descriptor, b"")
                return True
    return False


class Archive:
    """What `torch.save` writes to. It opens the file at the first record, when the object has been pickled."""

    def __init__(self, open_archive: Callable[[Any], Any], file: Any) -> None:
        self._open_archive, self._file = open_archive, file
        self._placeholders: dict[Shards, Tensor] = {}
        """Tied weights have one."""
        self._writers: tuple[int, ...] = ()
        self._archive: Any = None
        self._has_begun = False
        self._closing = contextlib.ExitStack()
        self._failure: Exception | None = None

    def placeholder(self, held: Shards) -> Tensor:
        if held not in self._placeholders:
            self._placeholders[held] = torch_internals.placeholder(held.blank_like("meta"), held.device, held)
        return self._placeholders[held].detach()

    def __enter__(self) -> Archive:
        return self

    def __getattr__(self, name: str) -> Any:
        self._begin()
        return getattr(self._archive, name) if self._archive else lambda *args: None

    def write_record(self, name: str, data: Any, size: int) -> None:
        self._begin()
        if (held := torch_internals.behind_placeholder(data)) is not None:
            data = self._gathered(held)
        if self._archive is not None:
            self._attempt(self._archive.write_record, name, data, size)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        world = self._world if self._placeholders else None
        failure = error or self._failure
        self._attempt(self._closing.__exit__, failure and type(failure), failure, traceback)
        self._placeholders.clear()
        if world is not None and error is None:
            # So the file is whole when any rank goes on.
            failures = world.gather_objects(self._failure and repr(self._failure), f"the end of {_WHAT}")
            if self._failure is not None:
                raise self._failure
            for rank, failure in enumerate(failures):
                if failure is not None:
                    raise Error(f"{_WHAT} failed on rank {rank}: {failure}")

    @property
    def _world(self) -> World:
        return next(iter(self._placeholders)).layout.world

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if self._placeholders:
            self._meet()
            self._writers = _writers(self._world, _path_of(self._file))
        if not self._placeholders or self._world.ranks[0] in self._writers:
            self._archive = self._attempt(lambda: self._closing.enter_context(opened(self._open_archive, self._file)))

    def _meet(self) -> None:
        def refuse(cause: str) -> NoReturn:
            raise Error(f"{_WHAT} of sharded tensors needs every rank, but {cause}. {_FIX}") from None

        if (absence := self._world.roll_call()) is not None:
            refuse(absence)
        try:
            self._world.handshake(_WHAT, ", ".join(str(held.type) for held in self._placeholders))
        except Error as error:
            refuse(str(error))

    def _gathered(self, held: Shards) -> torch.UntypedStorage | None:
        outs = {rank: held.blank_like("cpu") for rank in held.layout.world.ranks if rank in self._writers}
        target = Placed(held.layout.world, held.type.replicated, self._writers)
        move([Transfer(*held.placed(_WHAT), target, outs)], held.device, _WHAT, held.base.history)
        return next((out.untyped_storage() for out in outs.values()), None)

    def _attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """A rank that cannot write must still send its shards, so it raises only at the end."""
        try:
            return action(*args)
        except Exception as error:
            if not self._placeholders:
                raise
            self._failure, self._archive = self._failure or error, None


def _path_of(file: Any) -> str | None:
    name = file.name if isinstance(file, io.BufferedWriter | io.BufferedRandom | io.FileIO) else file
    return os.fsdecode(os.path.realpath(name)) if isinstance(name, str | bytes | os.PathLike) else None


def _writers(world: World, path: str | None) -> tuple[int, ...]:
    """The first rank for each file, and every rank that writes to something else."""
    told = world.gather_objects((socket.gethostname(), path, secrets.token_hex(8)), _WHAT)
    firsts = {(host, name or rank): rank for rank, (host, name, _) in reversed(list(enumerate(told)))}
    writers, rank = sorted(firsts.values()), world.ranks[0]
    if len({host for host, name, _ in told if name}) < 2:
        return tuple(writers)
    # Hosts may or may not share a folder. Whoever can make a new file in it is the first, and rank 0 tries first.
    marker, is_writer = f"{path}.{told[0][2]}", rank in writers
    with contextlib.ExitStack() as removing:
        for has_turn in (rank == 0, rank != 0):
            if has_turn and is_writer and path:
                try:
                    open(marker, "x").close()
                    removing.callback(os.remove, marker)
                except OSError as error:
                    is_writer = not isinstance(error, FileExistsError)
            answers = world.gather_objects(is_writer, _WHAT)
    return tuple(rank for rank, answer in enumerate(answers) if answer)
