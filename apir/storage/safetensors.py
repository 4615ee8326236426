"""Writing a safetensors file block by block. The library's own writer needs all of a file's tensors in memory."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from apir.errors import Error
from apir.formats.drafts import draft_for, replacing
from apir.frontend.inner_tensors import is_wrapper
from apir.storage.boxes import Box, split
from apir.storage.gathering import BLOCK_BYTES
from apir.storage.lazy import as_lazy, blank, keeping_last_computed
from apir.storage.paths import AnyPath, durable
from apir.storage.progress import Progress

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
RANK_FILE = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
"""One of the files in which each rank of a job saved its own shards. Loaders prefer them to any others."""
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def check_byte_order() -> None:
    if sys.byteorder != "little":
        raise Error("files of weights can be read and written only on little-endian machines")


def write_safetensors(
    file: AnyPath, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None, progress: Progress
) -> None:
    check_byte_order()
    # The widest come first, so that each is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    # One for all blocks, since the C library keeps much of what is freed.
    size = min(BLOCK_BYTES, max((each.nbytes for each in tensors.values()), default=0))
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    with _replacing(file) as stream, keeping_last_computed():
        stream.write(_header(tensors, metadata))
        for tensor in map(as_lazy, (each for each in tensors.values() if each.numel())):
            for offsets, like in split(Box((0,) * tensor.dim(), blank(tensor)), BLOCK_BYTES // tensor.itemsize):
                block = buffer[: like.nbytes]
                tensor.read([Box(offsets, block.view(like.dtype).view(like.shape))])
                stream.write(block.numpy().data)
                progress.advance(like.nbytes)


def _header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> bytes:
    if not all(isinstance(each, str) for item in (metadata or {}).items() for each in item):
        raise Error(f"the metadata of a safetensors file can hold only strings, and is {metadata!r:.200}")
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name, tensor in tensors.items():
        if is_wrapper(tensor) or tensor.dtype not in _NAMES:
            kind = f"a {type(tensor).__name__}" if is_wrapper(tensor) else tensor.dtype
            raise Error(f"{name} is {kind}, which safetensors cannot hold; use apir.save")
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@contextlib.contextmanager
def _replacing(file: AnyPath) -> Iterator[BinaryIO]:
    """By a rename where there is one, so that the old file stays until then. A model may have it mapped."""
    with contextlib.ExitStack() as stack:
        if isinstance(file, Path) and (draft := draft_for(file)):
            stack.enter_context(replacing(file, draft))
            file = draft
        yield stack.enter_context(durable(file))
