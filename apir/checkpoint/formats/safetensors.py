"""Safetensors files. The `safetensors` library parses and checks each header."""

from __future__ import annotations

import contextlib
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from apir.checkpoint.formats.arrays import ArrayReader, CheckedFile, array_at
from apir.errors import Error
from apir.storage.paths import AnyPath
from apir.storage.safetensors import DTYPES, check_byte_order

_MAX_HEADER_BYTES = 100_000_000
"""The library's limit."""
OTHER_FORMATS = {
    b"PK\x03\x04": "it is a zip archive, as torch.save writes; give it a name that ends in .bin",
    b"version ": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
}


class SafetensorsReader(ArrayReader):
    def __init__(self, path: AnyPath) -> None:
        (header, metadata), tensors = _read_header(file := CheckedFile.at(path)), {}
        self._foreign = {name: dtype for name, (dtype, _) in header.items() if dtype not in DTYPES}
        # The library has checked that the tensors follow each other without gaps, up to the end of the file.
        start = file.size
        for name, (dtype, shape) in reversed(header.items()):
            bits = 8 * DTYPES[dtype].itemsize if dtype in DTYPES else int(re.findall(r"\d+", dtype)[0])
            start -= math.prod(shape) * bits // 8
            tensors[name] = array_at(start, DTYPES.get(dtype, torch.uint8), shape)
        super().__init__(file, {name: tensors[name] for name in header})
        self.metadata = metadata

    def check_readable(self, key: str) -> None:
        if dtype := self._foreign.get(key):
            raise Error(f"{self.path} stores {key!r} as {dtype!r}; the supported types are {', '.join(DTYPES)}")


def _read_header(file: CheckedFile) -> tuple[dict[str, tuple[str, tuple[int, ...]]], dict[str, str]]:
    """Each tensor's dtype and shape, in the order of the file, and the metadata."""
    check_byte_order()
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise Error(f"reading {file.path} needs the package safetensors: pip install 'apir[safetensors]'") from None
    with file.open() as stream, _with_same_header(file, stream) as local:
        try:
            # For PyTorch it would map the file writable, which the system may refuse if it is larger than memory.
            with safe_open(local, framework="numpy") as opened:
                slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
                tensors = {name: (each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()}
                return tensors, opened.metadata() or {}
        except SafetensorError as error:
            stream.seek(0)
            opening = stream.read(8)
            problem = next((why for magic, why in OTHER_FORMATS.items() if opening.startswith(magic)), None)
            problem = problem or f"it is truncated or damaged ({error})"
            raise Error(f"{file.path} is not a valid safetensors file: {problem}") from None


@contextlib.contextmanager
def _with_same_header(file: CheckedFile, stream: Any) -> Iterator[Path]:
    """The library opens only local files. For another, it gets one that is a hole after the header."""
    if isinstance(file.path, Path):
        yield file.path
        return
    with tempfile.TemporaryDirectory() as folder:
        with open(local := Path(folder, "header"), "wb") as copy:
            copy.write(opening := stream.read(8))
            copy.write(stream.read(min(int.from_bytes(opening, "little"), _MAX_HEADER_BYTES)))
            copy.truncate(file.size)
        yield local
