"""Cutting a tensor into the shards that a type describes, and putting it together again."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

from apir.ir.dims import Dim
from apir.ir.mesh import Axis, Coordinates
from apir.ir.types import TensorType

COMBINE: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def take(tensor: torch.Tensor, index: int, dim: Dim, coordinates: Coordinates) -> torch.Tensor:
    """One rank's shard of dimension `index`. It may be a view."""
    if not dim.axes:
        return tensor
    parts = [box.flatten(index, index + rank - 1) for box, rank in _boxes(tensor, index, dim, coordinates)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, index)


def put(full: torch.Tensor | None, shard: torch.Tensor, index: int, dim: Dim, coordinates: Coordinates) -> torch.Tensor:
    """The inverse of `take`: write a shard into its place in `full`, which the first shard allocates."""
    if full is None:
        full = shard.new_empty((*shard.shape[:index], dim.size, *shard.shape[index + 1 :]))
    offset = 0
    for box, rank in _boxes(full, index, dim, coordinates):
        length = math.prod(box.shape[index : index + rank])
        box.copy_(shard.narrow(index, offset, length).reshape(box.shape))
        offset += length
    return full


def shard_of(full: torch.Tensor, layout: TensorType, coordinates: Coordinates) -> torch.Tensor:
    for index, dim in enumerate(layout.dims):
        full = take(full, index, dim, coordinates)
    return full


def assemble(shards: Iterable[tuple[Coordinates, torch.Tensor]], layout: TensorType) -> torch.Tensor:
    """The full value, from one shard for each point of `layout.axes`."""
    names = [axis.name for axis in sorted(layout.axes)]
    merged = {tuple(at[name] for name in names): shard for at, shard in shards}

    def build(fixed: dict[str, int], partials: list[tuple[Axis, str]], index: int) -> torch.Tensor:
        if partials:
            (axis, reduction), *rest = partials
            terms = (build(fixed | at, rest, index) for at in points([axis]))
            return functools.reduce(COMBINE[reduction], terms)
        if index == len(layout.dims):
            return merged[tuple(fixed[name] for name in names)]
        dim = layout.dims[index]
        parts = [(at, build(fixed | at, [], index + 1)) for at in points(dim.axes)]
        return join(parts, index, dim) if dim.axes else parts[0][1]

    return build({}, sorted(layout.partials), 0)


def join(parts: list[tuple[dict[str, int], torch.Tensor]], index: int, dim: Dim) -> torch.Tensor:
    """All the shards of one dimension, as one tensor."""
    full = None
    for coordinates, part in parts:
        full = put(full, part, index, dim, coordinates)
    assert full is not None
    return full


def points(axes: Iterable[Axis]) -> list[dict[str, int]]:
    """Every choice of one position on each axis."""
    sizes = dict(axes)
    return [dict(zip(sizes, point)) for point in itertools.product(*map(range, sizes.values()))]


def _boxes(tensor: torch.Tensor, index: int, dim: Dim, coordinates: Coordinates) -> Iterator[tuple[torch.Tensor, int]]:
    """For each segment, a view of the rank's part with one dimension for each factor, and their number."""
    offset = 0
    for segment in dim.segments:
        sizes = [factor.size for factor in segment]
        box = tensor.narrow(index, offset, math.prod(sizes)).unflatten(index, sizes)
        for position, factor in enumerate(segment):
            box = box.narrow(index + position, *factor.bounds(coordinates))
        yield box, len(segment)
        offset += math.prod(sizes)


def runs_of(dim: Dim, at: Coordinates) -> list[tuple[int, int, int]]:
    """For each contiguous run that a rank holds: its global start, its start in the shard, and its length."""
    runs: list[tuple[int, int, int]] = []
    place = 0
    for start, length in _spans(dim, at):
        if runs and runs[-1][0] + runs[-1][2] == start:
            runs[-1] = (*runs[-1][:2], runs[-1][2] + length)
        elif length:
            runs.append((start, place, length))
        place += length
    return runs


def _spans(dim: Dim, at: Coordinates) -> Iterator[tuple[int, int]]:
    """The global start and the length of each range of indices that the rank holds."""
    offset = 0
    for segment in dim.segments:
        starts, stride = [offset], math.prod(factor.size for factor in segment)
        offset += stride
        last = max((index for index, factor in enumerate(segment) if factor.axes), default=0)
        for factor in segment[:last]:
            stride //= factor.size
            first, count = factor.bounds(at)
            starts = [start + index * stride for start in starts for index in range(first, first + count)]
        stride //= segment[last].size or 1
        first, count = segment[last].bounds(at)
        yield from ((start + first * stride, count * stride) for start in starts)
