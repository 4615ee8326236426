"""Where the chunks of one tensor lie, as a table of integers. Its rows are regular, and pack to next to nothing."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from apir.checkpoint.reader import Chunk
from apir.storage.boxes import Box

CHECKSUM_BYTES = 4
ITEM = "<i8"
FILE, START, LENGTH = range(3)


class Blob(NamedTuple):
    """The bytes of one `torch.save`, inside a data file."""

    file: str
    start: int
    length: int
    checksum: int | None = None
    """In version 1. Otherwise it follows the bytes."""


class ChunkTable(Sequence[Chunk]):
    """A row has a chunk's offsets and sizes, and then its blob, with the file as a place in `files`.

    While ranks write, that place is the rank, and the names are not yet listed.
    """

    def __init__(self, rows: numpy.ndarray, dims: int, files: Sequence[str] = ()) -> None:
        self.rows, self.dims, self.files = rows, dims, files

    @classmethod
    def of(cls, chunks: Iterable[Chunk], dims: int, places: Mapping[str, int]) -> ChunkTable:
        rows = [
            [*offsets, *sizes, places[file], *(each for each in rest if each is not None)]
            for offsets, sizes, (file, *rest) in chunks
        ]
        return cls(numpy.array(rows, ITEM) if rows else numpy.empty((0, width_for(dims)), ITEM), dims)

    @classmethod
    def unpacked(cls, packed: bytes, count: int, dims: int) -> ChunkTable:
        data = zlib.decompressobj().decompress(packed, 8 * count * width_for(dims) + 1)
        return cls(numpy.frombuffer(data, ITEM).reshape(width_for(dims), count).cumsum(1).T, dims)

    def packed(self) -> bytes:
        """Column by column, each number as the step from the one before."""
        return zlib.compress(numpy.diff(self.rows.T, prepend=0).astype(ITEM).tobytes())

    @property
    def offsets(self) -> numpy.ndarray:
        return self.rows[:, : self.dims]

    @property
    def sizes(self) -> numpy.ndarray:
        return self.rows[:, self.dims : 2 * self.dims]

    def column(self, which: int) -> numpy.ndarray:
        return self.rows[:, 2 * self.dims + which]

    def where(self, wanted: numpy.ndarray) -> ChunkTable:
        return ChunkTable(self.rows[wanted], self.dims, self.files)

    def near(self, boxes: Sequence[Box]) -> ChunkTable:
        """The chunks that overlap the smallest box around these."""
        starts = numpy.array([box.offsets for box in boxes], ITEM)
        ends = starts + numpy.array([box.values.shape for box in boxes], ITEM)
        return self.where(((self.offsets < ends.max(0)) & (self.offsets + self.sizes > starts.min(0))).all(1))

    def covers(self, shape: Sequence[int]) -> bool:
        """Whether the chunks lie inside the tensor, start at different places, and have as many elements."""
        if (self.offsets + self.sizes > numpy.array(shape, ITEM)).any() or self.sizes.prod(1).sum() != math.prod(shape):
            return False
        starts = self.offsets @ numpy.array([math.prod(shape[dim + 1 :]) for dim in range(self.dims)], ITEM)
        return len(numpy.unique(starts)) == len(self)

    def joined(self, other: ChunkTable) -> ChunkTable:
        return ChunkTable(numpy.concatenate([self.rows, other.rows]), self.dims, self.files)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        row, dims = self.rows[index].tolist(), self.dims
        file, *rest = row[2 * dims :]
        return Chunk(tuple(row[:dims]), tuple(row[dims : 2 * dims]), Blob(self.files[file], *rest))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def width_for(dims: int) -> int:
    return 2 * dims + 3
