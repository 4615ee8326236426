"""Putting weights back when a load fails half-way. They wait in a file, since memory may not hold them twice."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import torch
from torch import Tensor

from apir.errors import Error
from apir.weights.reading import BUFFER_BYTES
from apir.weights.slots import own_shards, written

IN_MEMORY_BYTES = 16 * 2**20


@contextlib.contextmanager
def restored_on_failure(tensors: Iterable[Tensor]) -> Iterator[None]:
    """It does not communicate. Tensors on the meta device have nothing to keep."""
    kept = list({id(each): each for each in tensors if not each.is_meta}.values())
    with contextlib.ExitStack() as stack:
        file = _written_down(kept, stack)
        try:
            yield
        except BaseException:
            file.seek(0)
            with torch.inference_mode(False), torch.no_grad():
                for part in _parts(kept):
                    data = torch.frombuffer(bytearray(file.read(part.nbytes)), dtype=part.dtype)
                    part.copy_(data.view(part.shape))
                for tensor in kept:
                    written(tensor)
            raise


def _written_down(tensors: list[Tensor], stack: contextlib.ExitStack) -> IO[bytes]:
    size = sum(piece.nbytes for tensor in tensors for _, piece in own_shards(tensor))
    # The machine's other ranks need as much, and other programs some too.
    needed = 2 * size * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    for folder in (None, "/var/tmp", os.curdir):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            if size > IN_MEMORY_BYTES and shutil.disk_usage(folder or tempfile.gettempdir()).free < needed:
                continue
            file = opened.enter_context(tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=folder))
            for part in _parts(tensors):
                flat = torch.empty(part.numel(), dtype=part.dtype, device="cpu")
                flat.view(part.shape).copy_(part)
                file.write(flat.view(torch.uint8).numpy().data)
            file.flush()
            stack.push(opened.pop_all())
            return file
    raise Error(
        "there is no room to keep the old weights until the new ones are whole. Set TMPDIR to a folder with "
        f"{needed:,} bytes free, or build the model on the meta device"
    )


def _parts(tensors: list[Tensor]) -> Iterator[Tensor]:
    return (part for tensor in tensors for _, piece in own_shards(tensor) if piece.numel() for part in _cut(piece))


def _cut(piece: Tensor) -> Iterator[Tensor]:
    if piece.nbytes <= BUFFER_BYTES:
        yield piece
    else:
        for half in piece.chunk(2, next(dim for dim, size in enumerate(piece.shape) if size > 1)):
            yield from _cut(half)
