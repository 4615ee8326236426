"""The pieces that a gather brings, and the tensor that they make."""

from __future__ import annotations

import math
from functools import lru_cache

from torch import Tensor

from apir.comm.tensors import unflatten
from apir.ir.dims import Dim
from apir.ir.mesh import Axis
from apir.ir.shards import join, points


class Assembly:
    """`counts` are the elements of each member's piece."""

    def __init__(self, shape: tuple[int, ...], axis: Axis, index: int, dim: Dim) -> None:
        self._places, self._index, self._dim = points([axis]), index, dim
        self.shapes = [(*shape[:index], dim.local_size(at), *shape[index + 1 :]) for at in self._places]
        self.counts = tuple(map(math.prod, self.shapes))
        self._shape = (*shape[:index], dim.size, *shape[index + 1 :])
        self._is_in_order = math.prod(shape[:index]) == 1 and len(dim.segments) == 1 and bool(dim.segments[0][0].axes)

    def whole(self, flat: Tensor) -> Tensor:
        """From the pieces, end to end. Where it can, it is a view of them."""
        if self._is_in_order:
            return flat.view(self._shape)
        return join(list(zip(self._places, unflatten(flat, self.shapes))), self._index, self._dim)


assembly_for = lru_cache(4096)(Assembly)
