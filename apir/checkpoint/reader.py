"""The one reader of shards.

To it, a stored tensor is a list of chunks, each a box of the global tensor. It finds the parts of them that this
rank's shards need, on any mesh, and a format's subclass supplies their values.
"""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apir.errors import Error
from apir.materialize.slots import Slot, listed, local_shards, written
from apir.storage.boxes import Box, boxes_of, overlap
from apir.storage.paths import AnyPath
from apir.storage.progress import showing_progress
from apir.tensor import type_of

_PACKED = (torch.int8, torch.uint8, torch.int32, torch.uint32)


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    location: Any
    """Where its bytes are, in the format's own terms. It is the same on every machine."""


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    device_type: str
    chunks: Sequence[Chunk]


class Reader(ABC):
    """A format lists its `tensors`, in the order in which they are best read, and implements `read`."""

    has_published_layout = True
    """Otherwise the tensors are as the model had them, and no library's conversions apply."""

    def __init__(self, path: AnyPath, tensors: dict[str, StoredTensor]) -> None:
        self.path, self.tensors = path, tensors
        self.metadata: dict[str, str] = {}

    @abstractmethod
    def read(self, key: str, chunk: Chunk, boxes: list[Box]) -> None:
        """Copy into each box its part of the chunk, in bounded memory. Its offsets count from the chunk's."""

    def file_of(self, key: str) -> AnyPath:
        return self.path

    def check_readable(self, key: str) -> None:  # noqa: B027
        """Raise if the tensor has a dtype that PyTorch lacks. A file may hold one, as long as it is not needed."""

    def chunks_near(self, key: str, boxes: list[Box]) -> Sequence[Chunk]:
        """At least those that overlap the boxes."""
        return self.tensors[key].chunks

    def fill(self, key: str, tensor: Tensor) -> Tensor:
        """Overwrite this process's shards of the tensor."""
        for chunk, boxes in self.overlaps(key, tensor):
            self.read(key, chunk, boxes)
        written(tensor)
        return tensor

    def overlaps(self, key: str, tensor: Tensor) -> Iterator[tuple[Chunk, list[Box]]]:
        """The chunks that this process needs, each with the parts of its shards that it fills."""
        boxes = [box for at, shard in local_shards(tensor) for box in boxes_of(type_of(tensor), at, shard)]
        for chunk in self.chunks_near(key, boxes) if boxes else ():
            if parts := [part for box in boxes if (part := overlap(box, chunk.offsets, chunk.sizes))]:
                yield chunk, parts


class LoadRequest:
    """A `FillRequest` that gives each slot the stored tensor of its key."""

    def __init__(self, reader: Reader, keys: dict[Slot, str], what: str) -> None:
        self._reader, self._keys = reader, keys
        self.slots = self.overwrites = list(keys)
        contents = [(slot.name, (each := reader.tensors[key]).dtype, each.chunks[:1]) for slot, key in keys.items()]
        self.identity = f"{what} of {len(keys)} tensors ({zlib.crc32(repr(contents).encode()):08x})"

    def check_shapes(self) -> None:
        for slot in self._keys:
            self._check_shape(slot)

    def run(self, blank: set[int], needless: Set[int]) -> list[Slot]:
        order = {key: index for index, key in enumerate(self._reader.tensors)}
        slots = [slot for slot in self._keys if id(slot.tensor) not in needless and not slot.tensor.is_meta]
        sizes = {slot: sum(shard.nbytes for _, shard in local_shards(slot.tensor)) for slot in slots}
        with showing_progress(f"loading weights from {self._reader.path}", sum(sizes.values())) as progress:
            for slot in sorted(slots, key=lambda slot: order[self._keys[slot]]):
                self._check_shape(slot)
                self._reader.fill(self._keys[slot], slot.tensor)
                blank.discard(id(slot.tensor))
                progress.advance(sizes[slot])
        return []

    def _check_shape(self, slot: Slot) -> None:
        if (shape := self._reader.tensors[self._keys[slot]].shape) != slot.tensor.shape:
            raise Error(
                f"{slot.name} has the shape {list(slot.tensor.shape)} in the model, "
                f"but {list(shape)} in {self._reader.file_of(self._keys[slot])}"
            )


def check_scales(
    matched: Mapping[str, tuple[torch.dtype, Tensor]],
    unused: Mapping[str, torch.dtype],
    missing: Collection[str],
    is_declared: bool = False,
    where: str = "",
) -> None:
    """Refuse quantized weights that would be loaded without their scales.

    `matched` has each stored dtype and the tensor that it is for. `is_declared`: the files say they are quantized.
    Libraries agree neither on the names of scales nor on their meaning, so any tensor that is left over may be one.
    """
    refusal = partial(_refusal, where)
    for name, (stored, tensor) in matched.items():
        if isinstance(tensor, nn.Parameter) and _is_integer(stored) != _is_integer(tensor.dtype):
            raise refusal(f"{name} is stored as {stored}, and is {tensor.dtype} in the model")
        others = _beside(name, missing) if _is_narrow(tensor.dtype) else []
        if _is_narrow(stored):
            is_widened = stored.is_floating_point and stored != tensor.dtype
            if is_widened and is_declared:
                raise refusal(f"{name} is stored as {stored}, beside a config.json with a quantization_config")
            others += list(unused) if is_widened else _beside(name, unused)
        if others:
            raise refusal(f"{name}, stored as {stored}, would be loaded without {listed(others)}")
    for name, stored in unused.items():
        if stored in _PACKED and (others := list(missing) if is_declared else _beside(name, missing)):
            raise refusal(f"it has {name}, of {stored}, in place of {listed(others)}")


def module_of(name: str) -> str:
    return name[: name.rfind(".") + 1]


def _beside(name: str, others: Collection[str]) -> list[str]:
    return [each for each in others if each.startswith(f"{name}.") or module_of(each) == module_of(name)]


def is_packed(dtype: torch.dtype) -> bool:
    """Whether quantized weights may be stored in it."""
    return dtype in _PACKED or _is_narrow(dtype)


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype != torch.bool


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _refusal(where: str, problem: str) -> Error:
    return Error(
        f"quantized weights mean nothing without their scales, and{where} {problem}. A model of transformers needs "
        "the config.json that names their format beside them. Otherwise dequantize the checkpoint first, or build "
        "the model with the layers that it was saved from"
    )
