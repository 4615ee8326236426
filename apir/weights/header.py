"""The header of a safetensors file: eight bytes of length, then JSON that gives each tensor's byte range."""

from __future__ import annotations

import contextlib
import json
import math
import os
import stat
import sys
import time
from collections.abc import Iterator
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import torch

from apir.errors import Error
from apir.formats.documents import without_repeats

MAX_JSON_BYTES = 100_000_000
MAX_DIMENSIONS = 64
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


class File(NamedTuple):
    """A file as it was when its header was read."""

    path: Path
    size: int
    stamp: tuple[int, ...]

    @staticmethod
    def at(path: Path) -> File:
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"cannot read {path}: it is not an ordinary file")
        if abs(time.time() - status.st_ctime) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS)
        return File(path, status.st_size, _stamp(status))

    @contextlib.contextmanager
    def open(self) -> Iterator[FileIO]:
        """Unbuffered, so that no more is read than is asked for."""
        try:
            with FileIO(self.path) as stream:
                self._check(stream)
                yield stream
                self._check(stream)
        except OSError as error:
            raise Error(f"cannot read {self.path}: {error.strerror}") from None

    def _check(self, stream: FileIO) -> None:
        if _stamp(os.fstat(stream.fileno())) != self.stamp:
            raise Error(f"{self.path} has changed since apir.load_weights checked it; call that again")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """A copy can keep the time of the last write, but not that of the last change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Stored(NamedTuple):
    """A tensor in a file, in row-major order from the byte `start`."""

    file: File
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def read_header(path: Path) -> dict[str, Stored]:
    if sys.byteorder != "little":
        raise Error("safetensors files can be read only on little-endian machines")
    file = File.at(path)
    with file.open() as stream:
        opening = stream.read(8)
        length = int.from_bytes(opening, "little")
        if length > MAX_JSON_BYTES:
            too_long = f"its header claims {length} bytes, and the limit is {MAX_JSON_BYTES}"
            raise _damaged(
                path, next((why for key, why in _OTHER_FORMATS.items() if opening.startswith(key)), too_long)
            )
        if 8 + length > file.size:
            raise _damaged(path, f"it is truncated, and ends inside its header after {file.size} bytes")
        entries = parse_object(stream.read(length), f"the header of {path}")
    entries.pop("__metadata__", None)
    tensors = {name: _stored(file, 8 + length, name, entry) for name, entry in entries.items()}

    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if tensor.start != end:
            raise _damaged(
                path, f"{name!r} {'overlaps' if tensor.start < end else 'does not follow'} what is before it"
            )
        end = tensor.end
    if end != file.size:
        problem = "it is truncated" if end > file.size else "it goes on after its last tensor"
        raise _damaged(path, f"{problem}: the header describes {end} bytes, and there are {file.size}")
    return tensors


def parse_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, object_pairs_hook=partial(without_repeats, what))
    except (ValueError, RecursionError) as error:
        raise Error(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise Error(f"{what} is not a JSON object")
    return parsed


def _stored(file: File, data_start: int, name: str, entry: Any) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [first, last]} if len(
            shape
        ) <= MAX_DIMENSIONS and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, first, last)):
            if dtype not in DTYPES:
                raise Error(f"{file.path} stores {name!r} as {dtype!r}; the supported types are {', '.join(DTYPES)}")
            tensor = Stored(file, data_start + first, DTYPES[dtype], tuple(shape))
            if tensor.end != data_start + last:
                raise _damaged(file.path, f"{name!r} has {last - first} bytes, which does not fit {dtype} {shape}")
            return tensor
    raise _damaged(file.path, f"{name!r} has no valid dtype, shape and data_offsets")


def _damaged(path: Path, problem: str) -> Error:
    return Error(f"{path} is not a valid safetensors file: {problem}")
