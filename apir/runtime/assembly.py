"""Memory for the result of a gather."""

from __future__ import annotations

import math

from torch import Tensor

from apir.ir.dims import Dim
from apir.ir.mesh import Axis
from apir.ir.pieces import join, points, take


class Assembly:
    """`parts` are to be filled with the members' pieces. Where it can, it makes them views of the whole."""

    def __init__(self, own: Tensor, axis: Axis, index: int, dim: Dim) -> None:
        self._places, self._index, self._dim = points([axis]), index, dim
        self._whole: Tensor | None = None
        if math.prod(own.shape[:index]) == 1 and len(dim.segments) == 1 and dim.segments[0][0].axes:
            self._whole = whole = own.new_empty((*own.shape[:index], dim.size, *own.shape[index + 1 :]))
            self.parts = [take(whole, index, dim, at) for at in self._places]
        else:
            self.parts = [own.new_empty(shape) for shape in shapes_of_pieces(own, axis, index, dim)]

    def whole(self) -> Tensor:
        if self._whole is not None:
            return self._whole
        return join(list(zip(self._places, self.parts)), self._index, self._dim)


def shapes_of_pieces(own: Tensor, axis: Axis, index: int, dim: Dim) -> list[tuple[int, ...]]:
    return [(*own.shape[:index], dim.local_size(at), *own.shape[index + 1 :]) for at in points([axis])]
