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
from apir.materialize.slots import local_shards, written

BUFFER_BYTES = 4 * 2**20
IN_MEMORY_BYTES = 16 * 2**20


@contextlib.contextmanager
def restored_on_failure(tensors: Iterable[Tensor]) -> Iterator[None]:
    """It does not communicate. Tensors on the meta device have nothing to keep."""
    kept = list({id(each): each for each in tensors if not each.is_meta}.values())
    with contextlib.ExitStack() as stack:
        file = _backed_up(kept, stack)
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


def _backed_up(tensors: list[Tensor], stack: contextlib.ExitStack) -> IO[bytes]:
    size = sum(shard.nbytes for tensor in tensors for _, shard in local_shards(tensor))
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
        "there is no room to keep the old weights until the new ones are loaded. Set TMPDIR to a folder with "
        f"{needed:,} bytes free, or build the model on the meta device"
    )


def _parts(tensors: list[Tensor]) -> Iterator[Tensor]:
    return (part for tensor in tensors for _, shard in local_shards(tensor) if shard.numel() for part in _cut(shard))


def _cut(shard: Tensor) -> Iterator[Tensor]:
    if shard.nbytes <= BUFFER_BYTES:
        yield shard
    else:
        for half in shard.chunk(2, next(dim for dim, size in enumerate(shard.shape) if size > 1)):
            yield from _cut(half)
