"""A state dict that `torch.save` wrote, as in `pytorch_model.bin`: a zip archive, or the format before PyTorch 1.6.

`torch.load` would read all of it, or map it. Here its pickle only tells where each tensor's bytes are.
"""

from __future__ import annotations

import struct
import zipfile
from typing import Any

import torch

from apir.checkpoint.formats.arrays import ArrayReader, CheckedFile, array_at
from apir.checkpoint.formats.pickles import Inert, name_of, unpickled
from apir.checkpoint.formats.safetensors import OTHER_FORMATS
from apir.checkpoint.reader import StoredTensor
from apir.errors import Error
from apir.storage.paths import AnyPath
from apir.storage.safetensors import check_byte_order

_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_OTHER_SPELLINGS = {
    "char": "int8",
    "byte": "uint8",
    "untyped": "uint8",
    "complexfloat": "cfloat",
    "complexdouble": "cdouble",
}
_Places = dict[str, tuple[int, int]]
"""Each storage's first byte and length."""


class TorchSaveReader(ArrayReader):
    def __init__(self, path: AnyPath) -> None:
        check_byte_order()
        with (file := CheckedFile.at(path)).open() as stream:
            opening = stream.read(8)
            stream.seek(0)
            try:
                calls, places = _in_archive(stream) if opening.startswith(b"PK") else _in_sequence(stream)
                if any(start + length > file.size for start, length in places.values()):
                    raise EOFError("it ends inside a tensor")
                tensors = {name: _stored(call, places) for name, call in calls.items()}
            except _NotWeights as error:
                raise Error(f"{path} holds something other than named tensors: {error}") from None
            except Error:
                raise
            except Exception as error:
                problem = OTHER_FORMATS.get(opening) or f"it is truncated or damaged ({type(error).__name__}: {error})"
                raise Error(f"{path} is not a valid file of torch.save: {problem}") from None
        super().__init__(file, dict(sorted(tensors.items(), key=lambda item: item[1].chunks[0].location)))


class _NotWeights(Exception):
    pass


def _in_archive(stream: Any) -> tuple[dict[str, Inert], _Places]:
    with zipfile.ZipFile(stream) as archive:
        records = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if any(each.compress_type != zipfile.ZIP_STORED for each in records.values()):
            raise ValueError("it has been compressed")
        if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        with archive.open(records["data.pkl"]) as pickled:
            calls, places = _tensors_in(unpickled(pickled)), {}
            pickled.read()  # Its checksum is compared at its end.
    for key in {call.args[0][2] for call in calls.values()}:
        record = records[f"data/{key}"]
        # The lengths of a name and of padding end the 30 bytes of a record's own header.
        stream.seek(record.header_offset + 26)
        places[key] = record.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4))), record.file_size
    return calls, places


def _in_sequence(stream: Any) -> tuple[dict[str, Inert], _Places]:
    """Five pickles, and then each storage after the count of its elements."""
    _magic, _version, _machine, state, keys = (unpickled(stream) for _ in range(5))
    calls, places, start = _tensors_in(state), {}, stream.tell()
    storages = {call.args[0][2]: call.args[0] for call in calls.values()}
    for key in keys:
        _, kind, _, _, count, view = storages[key]
        if view is not None:
            raise ValueError("it has a view of a storage")
        places[key] = start + 8, count * _dtype_of(kind).itemsize
        start = sum(places[key])
    return calls, places


def _tensors_in(state: Any) -> dict[str, Inert]:
    if not isinstance(state, dict):
        raise _NotWeights(f"a {name_of(state)}")
    calls = {name: each.args[0] if name_of(each) in _PARAMETERS else each for name, each in state.items()}
    for name, call in calls.items():
        if not isinstance(name, str) or name_of(call) not in _TENSORS:
            raise _NotWeights(f"{name!r} is a {name_of(call)}")
    return calls


def _stored(call: Inert, places: _Places) -> StoredTensor:
    (_, kind, key, *_), offset, shape, strides, _, _, *rest = call.args
    dtype, (start, length) = _dtype_of(rest.pop(0) if call.name == _TENSORS[1] else kind), places[key]
    if any(any(flags.values()) for flags in rest if flags):
        raise ValueError("a tensor is a conjugate or negative view")
    if any(type(each) is not int for each in (offset, *shape, *strides)):
        raise ValueError("a tensor's sizes are not integers")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or (all(shape) and (last + 1) * dtype.itemsize > length):
        raise ValueError("a tensor lies outside its storage")
    return array_at(start + offset * dtype.itemsize, dtype, shape, strides)


def _dtype_of(kind: Any) -> torch.dtype:
    """Of a class of storage, or a dtype, that the pickle names."""
    name = name_of(kind).rpartition(".")[2].removesuffix("Storage").lower()
    if not isinstance(dtype := vars(torch).get(_OTHER_SPELLINGS.get(name, name)), torch.dtype):
        raise _NotWeights(f"a {name_of(kind)}")
    return dtype
