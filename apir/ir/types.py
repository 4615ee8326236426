"""The type of a value: dtype, shape, and where on the mesh its shards are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from apir.errors import Error
from apir.ir.dims import Dim
from apir.ir.mesh import STAGE_AXIS, Axis, Coordinates
from apir.ir.sizes import Size, hint

DTYPE_NAMES = {
    torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8e4m3", torch.float8_e5m2: "f8e5m2",
    torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8",
    torch.uint64: "u64", torch.uint32: "u32", torch.uint16: "u16", torch.uint8: "u8",
    torch.bool: "bool", torch.complex32: "c32", torch.complex64: "c64", torch.complex128: "c128",
}  # fmt: skip
REDUCTIONS = ("sum", "max", "min")

Stages = tuple[int, ...] | None
"""The pipeline stages that hold a value, in order; None for all of them."""


class Partial(NamedTuple):
    """The full value is this reduction of what the ranks along the axis hold."""

    axis: Axis
    reduction: str = "sum"

    def __str__(self) -> str:
        return self.axis.name if self.reduction == "sum" else f"{self.axis.name}:{self.reduction}"


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    dims: tuple[Dim, ...]
    partials: frozenset[Partial] = frozenset()
    stages: Stages = None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPE_NAMES:
            raise Error(f"tensors of {self.dtype} are not supported")
        used = [axis.name for axis in self.split_axes] + [partial.axis.name for partial in self.partials]
        if len(set(used)) < len(used):
            raise Error(f"the type {self} uses the axis {max(used, key=used.count)} twice")

    @staticmethod
    def of(dtype: torch.dtype, shape: Iterable[int]) -> TensorType:
        return TensorType(dtype, tuple(map(Dim.unsharded, shape)))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @cached_property
    def is_dynamic(self) -> bool:
        return any(isinstance(size, Size) for size in self.shape)

    @cached_property
    def split_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for dim in self.dims for axis in dim.axes)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The axes along which ranks hold different numbers."""
        return frozenset(self.split_axes) | {partial.axis for partial in self.partials}

    @cached_property
    def is_replicated(self) -> bool:
        """Whether every rank holds the full value."""
        return not self.axes and self.stages is None

    @cached_property
    def replicated(self) -> TensorType:
        return self if self.is_replicated else TensorType.of(self.dtype, self.shape)

    def dim_of(self, axis: Axis) -> int | None:
        return next((index for index, dim in enumerate(self.dims) if axis in dim.axes), None)

    def with_dim(self, index: int, dim: Dim) -> TensorType:
        return replace(self, dims=(*self.dims[:index], dim, *self.dims[index + 1 :]))

    def with_dims(self, dims: Sequence[Dim]) -> TensorType:
        return replace(self, dims=tuple(dims))

    def resized(self, shape: Sequence[int]) -> TensorType:
        """On the same stages, and with each dimension split by the same axes, as far as the new shape allows."""
        if len(shape) != len(self.dims):
            return self.with_dims([*map(Dim.unsharded, shape)])
        pairs = zip(self.dims, shape)
        return self.with_dims([d if d.size == n else Dim.split(n, *(d.axes if n > 1 else ())) for d, n in pairs])

    def with_partials(self, partials: Iterable[Partial]) -> TensorType:
        return replace(self, partials=frozenset(partials))

    def on(self, stages: Stages) -> TensorType:
        return self if stages == self.stages else replace(self, stages=stages)

    def is_held_at(self, coordinates: Coordinates) -> bool:
        return self.stages is None or coordinates.get(STAGE_AXIS, 0) in self.stages

    def local_shape(self, coordinates: Coordinates) -> tuple[int, ...]:
        return tuple(dim.local_size(coordinates) for dim in self.dims)

    def local(self, coordinates: Coordinates) -> TensorType:
        return TensorType.of(self.dtype, self.local_shape(coordinates)) if self.split_axes else self.replicated

    @cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.dims, self.partials, self.stages))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return TensorType, (self.dtype, self.dims, self.partials, self.stages)

    def __repr__(self) -> str:
        text = f"{DTYPE_NAMES[self.dtype]}[{', '.join(map(str, self.dims))}]"
        if self.partials:
            text += f" partial({', '.join(map(str, sorted(self.partials)))})"
        if self.stages is not None:
            text += f" on({', '.join(map(str, self.stages))})"
        return text


def covers(held: Stages, needed: Stages) -> bool:
    return held is None or (needed is not None and set(needed) <= set(held))


def stage_set(stages: Iterable[int], count: int) -> Stages:
    """The canonical form of a set of stages, in a pipeline of `count`."""
    ordered = tuple(sorted(set(stages)))
    return None if len(ordered) == count else ordered


def common_stages(types: Sequence[TensorType]) -> Stages:
    """Where an op on these operands runs best: the stages that hold them all, or else those of the largest."""
    staged = [held for held in types if held.stages is not None]
    if not staged:
        return None
    shared = set.intersection(*(set(held.stages or ()) for held in staged))
    return tuple(sorted(shared)) or max(staged, key=lambda held: hint(held.numel)).stages
