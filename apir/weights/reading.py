"""Reading one rank's piece of a stored tensor, and no other byte."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from io import FileIO

import torch
from torch import Tensor

from apir.errors import Error
from apir.ir.dims import Dim
from apir.ir.mesh import Coordinates
from apir.ir.types import TensorType
from apir.weights.header import Stored

BUFFER_BYTES = 4 * 2**20

Run = tuple[int, int]
"""The start and the length of a row of neighbouring elements."""


def read_piece(stored: Stored, type: TensorType, at: Coordinates, piece: Tensor) -> None:
    """Overwrite `piece`. Bytes pass through a small buffer, on their way to its dtype and device."""
    if not piece.numel():
        return
    dense = piece if piece.is_contiguous() else torch.empty_like(piece, memory_format=torch.contiguous_format)
    size = stored.dtype.itemsize
    buffer = torch.empty(min(piece.numel(), BUFFER_BYTES // size), dtype=stored.dtype, device="cpu")
    raw = buffer.view(torch.uint8).numpy().data
    flat, done, held = dense.view(-1), 0, 0
    with stored.file.open() as stream:
        for start, length in _runs(type, at):
            stream.seek(stored.start + start * size)
            while length:
                count = min(length, len(buffer) - held)
                _read_exactly(stream, raw[held * size : (held + count) * size])
                length, held = length - count, held + count
                if held == len(buffer) or done + held == len(flat):
                    flat[done : done + held].copy_(buffer[:held])
                    done, held = done + held, 0
    if dense is not piece:
        piece.copy_(dense)


def _runs(type: TensorType, at: Coordinates) -> Iterator[Run]:
    """Where the piece's elements lie in the flattened whole, in the piece's own order."""
    last = max((index for index, dim in enumerate(type.dims) if dim.axes), default=None)
    if last is None:
        yield 0, type.numel
        return
    strides = [math.prod(type.shape[index + 1 :]) for index in range(last + 1)]
    outer = [
        [index * stride for start, length in runs_along(dim, at) for index in range(start, start + length)]
        for dim, stride in zip(type.dims[:last], strides)
    ]
    inner = [(start * strides[last], length * strides[last]) for start, length in runs_along(type.dims[last], at)]
    for offset in map(sum, itertools.product(*outer)):
        for start, length in inner:
            yield offset + start, length


def runs_along(dim: Dim, at: Coordinates) -> Iterator[Run]:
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


def _read_exactly(stream: FileIO, into: memoryview) -> None:
    while into:
        if not (count := stream.readinto(into)):
            raise Error(f"{stream.name} was cut short while it was being read")
        into = into[count:]
