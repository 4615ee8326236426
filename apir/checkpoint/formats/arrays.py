"""Files in which each tensor is a strided array of raw bytes. Only the wanted bytes are read.

The libraries' own slices either read the full tensor or map the file. Mapped pages count as resident memory, and a
mapped file that is cut short kills the process.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from io import FileIO
from typing import Any, NamedTuple

import torch

from apir.checkpoint.reader import Chunk, Reader, StoredTensor
from apir.errors import Error
from apir.storage.boxes import Box, split
from apir.storage.paths import AnyPath, RemotePath

BUFFER_BYTES = 4 * 2**20
_TICK_SECONDS = 0.02
"""Two writes that are closer than this may leave a file with the same times."""


class CheckedFile(NamedTuple):
    """A file as it was when its header was read."""

    path: AnyPath
    size: int
    signature: object

    @staticmethod
    def at(path: AnyPath) -> CheckedFile:
        try:
            if isinstance(path, RemotePath):
                return CheckedFile(path, path.stat().st_size, path.version())
            status = path.stat()
        except (OSError, ValueError) as error:
            raise Error(f"cannot read {path}: {getattr(error, 'strerror', error) or 'no such file'}") from None
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"cannot read {path}: it is not an ordinary file")
        if abs(time.time() - status.st_ctime) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS)
        return CheckedFile(path, status.st_size, _signature(status))

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """A local file is unbuffered, so that no more is read than is asked for."""
        try:
            with self.path.open("rb") if isinstance(self.path, RemotePath) else FileIO(self.path) as stream:
                self._check(stream)
                yield stream
                self._check(stream)
        except OSError as error:
            raise Error(f"cannot read {self.path}: {error.strerror or error}") from None

    def _check(self, stream: Any) -> None:
        now = self.path.version() if isinstance(self.path, RemotePath) else _signature(os.fstat(stream.fileno()))
        if now != self.signature:
            raise Error(f"{self.path} has changed since apir.load_weights checked it; call that again")


def _signature(status: os.stat_result) -> tuple[int, ...]:
    """A copy can keep the time of the last write, but not that of the last change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def array_at(
    start: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None
) -> StoredTensor:
    """One chunk, whose location is its first byte and its strides. Without them it is in row-major order."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))] if strides is None else strides
    return StoredTensor(dtype, tuple(shape), "cpu", [Chunk((0,) * len(shape), tuple(shape), (start, tuple(strides)))])


class ArrayReader(Reader):
    def __init__(self, file: CheckedFile, tensors: dict[str, StoredTensor]) -> None:
        self._file = file
        super().__init__(file.path, tensors)

    def read(self, key: str, chunk: Chunk, boxes: list[Box]) -> None:
        dtype, (first, strides) = self.tensors[key].dtype, chunk.location
        # The dimensions in the order in which they lie in the file.
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        boxes = [Box(tuple(offsets[dim] for dim in order), values.permute(order)) for offsets, values in boxes]
        steps = [strides[dim] * dtype.itemsize for dim in order]
        size = min(max(box.values.numel() for box in boxes), BUFFER_BYTES // dtype.itemsize)
        buffer = torch.empty(size, dtype=dtype, device="cpu")
        raw = buffer.view(torch.uint8).numpy().data
        with self._file.open() as stream:
            for offsets, target in (part for box in boxes for part in split(box, size)):
                starts, length = _byte_ranges(offsets, target.shape, steps, dtype.itemsize)
                for index, start in enumerate(starts):
                    stream.seek(first + start)
                    if not _read_exactly(stream, raw[index * length : (index + 1) * length]):
                        raise Error(f"{self.path} was cut short while it was being read")
                target.copy_(buffer[: target.numel()].view(target.shape))


def _byte_ranges(
    offsets: Sequence[int], sizes: Sequence[int], steps: Sequence[int], itemsize: int
) -> tuple[Iterable[int], int]:
    """Where a box lies: the start of each contiguous range, and their common length."""
    outer, length = len(sizes), itemsize
    while outer and (sizes[outer - 1] == 1 or steps[outer - 1] == length):
        outer, length = outer - 1, length * sizes[outer - 1]
    first = sum(offset * step for offset, step in zip(offsets, steps))
    distances = [[index * step for index in range(size)] for size, step in zip(sizes[:outer], steps)]
    return map(sum, itertools.product([first], *distances)), length


def _read_exactly(stream: Any, into: memoryview) -> bool:
    while into and (count := stream.readinto(into)):
        into = into[count:]
    return not into
