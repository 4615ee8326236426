"""Safetensors files.

The `safetensors` library parses and checks each header. The tensors' bytes are read here, since the library's slices
either read the full tensor or map the file. Mapped pages count as resident memory, and a mapped file that is cut short
kills the process.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import torch

from apir.checkpoint.boxes import Box, split
from apir.checkpoint.reader import Chunk, Reader, StoredTensor
from apir.errors import Error

BUFFER_BYTES = 4 * 2**20
_TICK_SECONDS = 0.02
"""Two writes that are closer than this may leave a file with the same times."""

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
_OTHER_FORMATS = {
    b"PK\x03\x04": "it is a zip archive, as torch.save writes; convert it to safetensors",
    b"version ": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
}


class SafetensorsReader(Reader):
    """Each tensor is one chunk, in row-major order, whose location is its first byte. Only wanted bytes are read."""

    def __init__(self, path: Path) -> None:
        self._file = CheckedFile.at(path)
        super().__init__(path, _tensors_in(self._file))

    def read(self, key: str, chunk: Chunk, boxes: list[Box]) -> None:
        dtype = self.tensors[key].dtype
        size = min(max(box.values.numel() for box in boxes), BUFFER_BYTES // dtype.itemsize)
        buffer = torch.empty(size, dtype=dtype, device="cpu")
        raw = buffer.view(torch.uint8).numpy().data
        with self._file.open() as stream:
            for offsets, target in (part for box in boxes for part in split(box, size)):
                starts, length = _byte_ranges(offsets, target.shape, chunk.sizes, dtype.itemsize)
                for index, start in enumerate(starts):
                    stream.seek(chunk.location + start)
                    _read_exactly(stream, raw[index * length : (index + 1) * length])
                target.copy_(buffer[: target.numel()].view(target.shape))


class CheckedFile(NamedTuple):
    """A file as it was when its header was read."""

    path: Path
    size: int
    signature: tuple[int, ...]

    @staticmethod
    def at(path: Path) -> CheckedFile:
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"cannot read {path}: it is not an ordinary file")
        if abs(time.time() - status.st_ctime) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS)
        return CheckedFile(path, status.st_size, _signature(status))

    @contextlib.contextmanager
    def open(self) -> Iterator[FileIO]:
        """Unbuffered, so that no more is read than is asked for."""
        try:
            with FileIO(self.path) as stream:
                self._check(stream)
                yield stream
                self._check(stream)
        except OSError as error:
            raise Error(f"cannot read {self.path}: {error.strerror or error}") from None

    def _check(self, stream: FileIO) -> None:
        if _signature(os.fstat(stream.fileno())) != self.signature:
            raise Error(f"{self.path} has changed since apir.load_weights checked it; call that again")


def _signature(status: os.stat_result) -> tuple[int, ...]:
    """A copy can keep the time of the last write, but not that of the last change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _tensors_in(file: CheckedFile) -> dict[str, StoredTensor]:
    header, tensors = _read_header(file), {}
    # The library has checked that the tensors follow each other without gaps, up to the end of the file.
    start = file.size
    for name, (dtype, shape) in reversed(header.items()):
        if dtype not in DTYPES:
            raise Error(f"{file.path} stores {name!r} as {dtype!r}; the supported types are {', '.join(DTYPES)}")
        start -= math.prod(shape) * DTYPES[dtype].itemsize
        tensors[name] = StoredTensor(DTYPES[dtype], shape, "cpu", [Chunk((0,) * len(shape), shape, start)])
    return {name: tensors[name] for name in header}


def _read_header(file: CheckedFile) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each tensor's dtype and shape, in the order of the file."""
    if sys.byteorder != "little":
        raise Error("safetensors files can be read only on little-endian machines")
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise Error(f"reading {file.path} needs the package safetensors: pip install 'apir[safetensors]'") from None
    with file.open() as stream:
        try:
            # For PyTorch it would map the file writable, which the system may refuse if it is larger than memory.
            with safe_open(file.path, framework="numpy") as opened:
                slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
                return {name: (each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()}
        except SafetensorError as error:
            opening = stream.read(8)
            problem = next((why for magic, why in _OTHER_FORMATS.items() if opening.startswith(magic)), None)
            problem = problem or f"it is truncated or damaged ({error})"
            raise Error(f"{file.path} is not a valid safetensors file: {problem}") from None


def _byte_ranges(
    offsets: Sequence[int], sizes: Sequence[int], shape: Sequence[int], itemsize: int
) -> tuple[Iterable[int], int]:
    """Where a box lies in a row-major tensor: the start of each contiguous range, and their common length."""
    strides = [itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    last = max((dim for dim, size in enumerate(sizes) if size != shape[dim]), default=0)
    first = sum(offset * stride for offset, stride in zip(offsets, strides))
    steps = [range(0, size * stride, stride) for size, stride in zip(sizes[:last], strides)]
    return map(sum, itertools.product([first], *steps)), itemsize * math.prod(sizes[last:])


def _read_exactly(stream: FileIO, into: memoryview) -> None:
    while into:
        if not (count := stream.readinto(into)):
            raise Error(f"{stream.name} was cut short while it was being read")
        into = into[count:]
