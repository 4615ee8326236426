"""A shard as boxes of the global tensor, which makes a checkpoint independent of the mesh.

`f32[768, 3*12@tp*64]` on two ranks is three boxes of 768 by 384 on each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from apir.ir.mesh import Coordinates
from apir.ir.shards import runs_of
from apir.ir.types import TensorType


class Box(NamedTuple):
    offsets: tuple[int, ...]
    """Where it starts in the global tensor."""
    values: Tensor
    """A view of the shard."""


def boxes_of(type: TensorType, at: Coordinates, shard: Tensor) -> Iterator[Box]:
    """Empty boxes are left out."""
    for runs in itertools.product(*(runs_of(dim, at) for dim in type.dims)) if shard.numel() else ():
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
