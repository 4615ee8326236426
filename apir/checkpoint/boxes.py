"""A piece as boxes of the whole tensor, which is how a checkpoint can forget the mesh.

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
from apir.weights.reading import runs_along

MAX_CHUNK_BYTES = 16 * 2**20
"""Chunks are written and read one at a time, so this bounds the memory that either takes."""


class Box(NamedTuple):
    offsets: tuple[int, ...]
    """Where it starts in the whole tensor."""
    values: Tensor
    """A view of the piece."""


def boxes_of(type: TensorType, at: Coordinates, piece: Tensor) -> Iterator[Box]:
    """None is empty."""
    for runs in itertools.product(*(_runs(dim, at) for dim in type.dims)) if piece.numel() else ():
        view = piece[tuple(slice(place, place + length) for _, place, length in runs)]
        yield Box(tuple(start for start, _, _ in runs), view)


def _runs(dim: Dim, at: Coordinates) -> list[tuple[int, int, int]]:
    """Each run's start in the whole, its start in the piece, and its length."""
    runs: list[tuple[int, int, int]] = []
    place = 0
    for start, length in runs_along(dim, at):
        if runs and runs[-1][0] + runs[-1][2] == start:
            runs[-1] = (*runs[-1][:2], runs[-1][2] + length)
        elif length:
            runs.append((start, place, length))
        place += length
    return runs


def chunks_of(box: Box) -> Iterator[Box]:
    shape = box.values.shape
    if math.prod(shape) * box.values.itemsize <= MAX_CHUNK_BYTES:
        yield box
        return
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    step = max(1, MAX_CHUNK_BYTES // (math.prod(shape[dim + 1 :]) * box.values.itemsize))
    for start in range(0, shape[dim], step):
        offsets = (*box.offsets[:dim], box.offsets[dim] + start, *box.offsets[dim + 1 :])
        yield from chunks_of(Box(offsets, box.values.narrow(dim, start, min(step, shape[dim] - start))))


def overlap(box: Box, offsets: Sequence[int], sizes: Sequence[int]) -> tuple[Tensor, tuple[slice, ...]] | None:
    """The part of the box that a chunk fills, and where that lies in the chunk."""
    in_box, in_chunk = [], []
    for start, size, other, other_size in zip(box.offsets, box.values.shape, offsets, sizes):
        first, end = max(start, other), min(start + size, other + other_size)
        if first >= end:
            return None
        in_box.append(slice(first - start, end - start))
        in_chunk.append(slice(first - other, end - other))
    return box.values[tuple(in_box)], tuple(in_chunk)
