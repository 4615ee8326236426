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

from apir.runtime.weights.reading import BUFFER_BYTES
from apir.runtime.weights.slots import own_pieces, written

IN_MEMORY_BYTES = 16 * 2**20


@contextlib.contextmanager
def restored_on_failure(tensors: Iterable[Tensor]) -> Iterator[None]:
    """It does not communicate. Tensors on the meta device have nothing to keep."""
    kept = list({id(each): each for each in tensors if not each.is_meta}.values())
    with contextlib.ExitStack() as stack:
        file = _written_down(kept, stack)
        try:
            yield
        except BaseException as error:
            if file is None:
                error.add_note("Weights may be half loaded: the temporary folder (TMPDIR) had no room for the old ones")
                raise
            file.seek(0)
            with torch.inference_mode(False), torch.no_grad():
                for part in _parts(kept):
                    data = torch.frombuffer(bytearray(file.read(part.nbytes)), dtype=part.dtype)
                    part.copy_(data.view(part.shape))
                for tensor in kept:
                    written(tensor)
            raise


def _written_down(tensors: list[Tensor], stack: contextlib.ExitStack) -> IO[bytes] | None:
    size = sum(piece.nbytes for tensor in tensors for _, piece in own_pieces(tensor))
    try:
        # The machine's other ranks need as much, and other programs some too.
        needed = 2 * size * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if size > IN_MEMORY_BYTES and shutil.disk_usage(tempfile.gettempdir()).free < needed:
            return None
        with contextlib.ExitStack() as opened:
            file = opened.enter_context(tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES))
            for part in _parts(tensors):
                flat = torch.empty(part.numel(), dtype=part.dtype, device="cpu")
                flat.view(part.shape).copy_(part)
                file.write(flat.view(torch.uint8).numpy().data)
            file.flush()
            stack.push(opened.pop_all())
            return file
    except OSError:
        return None


def _parts(tensors: list[Tensor]) -> Iterator[Tensor]:
    return (part for tensor in tensors for _, piece in own_pieces(tensor) if piece.numel() for part in _cut(piece))


def _cut(piece: Tensor) -> Iterator[Tensor]:
    if piece.nbytes <= BUFFER_BYTES:
        yield piece
    else:
        for half in piece.chunk(2, next(dim for dim, size in enumerate(piece.shape) if size > 1)):
            yield from _cut(half)
