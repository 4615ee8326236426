"""A shard as boxes of the global tensor, which makes a checkpoint independent of the mesh.

`f32[768, 3*12@tp*64]` on two ranks is three boxes of 768 by 384 on each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from apir.ir.dims import Dim
from apir.ir.mesh import Coordinates
from apir.ir.types import TensorType


class Box(NamedTuple):
    offsets: tuple[int, ...]
    """Where it starts in the global tensor."""
    values: Tensor
    """A view of the shard."""


def boxes_of(type: TensorType, at: Coordinates, shard: Tensor) -> Iterator[Box]:
    """Empty boxes are left out."""
    for runs in itertools.product(*(_runs(dim, at) for dim in type.dims)) if shard.numel() else ():
        view = shard[tuple(slice(place, place + length) for _, place, length in runs)]
        yield Box(tuple(start for start, _, _ in runs), view)


def split(box: Box, max_elements: int) -> Iterator[Box]:
    shape = box.values.shape
    if math.prod(shape) <= max_elements:
        yield box
        return
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    step = max(1, max_elements // math.prod(shape[dim + 1 :]))
    for start in range(0, shape[dim], step):
        offsets = (*box.offsets[:dim], box.offsets[dim] + start, *box.offsets[dim + 1 :])
        yield from split(Box(offsets, box.values.narrow(dim, start, min(step, shape[dim] - start))), max_elements)


def overlap(box: Box, offsets: Sequence[int], sizes: Sequence[int]) -> Box | None:
    """The part of the box that lies in a chunk, with its offsets counted from the chunk's."""
    in_box, in_chunk = [], []
    for start, size, other, other_size in zip(box.offsets, box.values.shape, offsets, sizes):
        first, end = max(start, other), min(start + size, other + other_size)
        if first >= end:
            return None
        in_box.append(slice(first - start, end - start))
        in_chunk.append(first - other)
    return Box(tuple(in_chunk), box.values[tuple(in_box)])


def _runs(dim: Dim, at: Coordinates) -> list[tuple[int, int, int]]:
    """Each run's global start, its start in the shard, and its length."""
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
