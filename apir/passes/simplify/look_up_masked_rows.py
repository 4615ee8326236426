"""Write `masked_scatter` as a look-up, which can be sharded. That is how pictures get into a text.

%y = aten.masked_scatter %x, %mask, %source      =>      %i = aten.cumsum %mask, less 1
                                                         %r = aten.index %source, %i
                                                         %y = aten.where %mask, %r, %x
"""

from __future__ import annotations

import math
from typing import NamedTuple

from apir.analysis.indexing import arguments, produced_by
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.patterns import PatternPass, pattern
from apir.ir.sizes import divides, hint


class _Rows(NamedTuple):
    mask: Value
    places: Value
    """For each row of the result that the mask selects, its row in the source."""
    source_shape: tuple[int, ...]


@pattern("aten.masked_scatter(...)")
def rows_looked_up(builder: Builder, op: Op) -> Value | None:
    x, mask, source = op.operands
    if (rows := _rows(builder, mask, op.result.type.shape, source.type.numel)) is None:
        return None
    table = builder.aten.view(source, rows.source_shape)
    if not hint(source.type.numel):
        table = builder.aten.full((1, *rows.source_shape[1:]), 0, dtype=table.type.dtype)
    picked = builder.call("aten.index.Tensor", table, [rows.places])
    return builder.aten.where(rows.mask, picked, x)


@pattern("aten.masked_scatter_backward(...)")
def rows_accumulated(builder: Builder, op: Op) -> Value | None:
    (gradient, mask), sizes = op.operands, arguments(op)["sizes"]
    if (rows := _rows(builder, mask, gradient.type.shape, math.prod(sizes))) is None:
        return None
    if not hint(math.prod(sizes)):
        return builder.aten.full(sizes, 0, dtype=gradient.type.dtype)
    selected = builder.call("aten.masked_fill.Scalar", gradient, builder.aten.logical_not(rows.mask), 0)
    return builder.aten.view(builder.call("apir.accumulate", [rows.places], selected, rows.source_shape), sizes)


def _rows(builder: Builder, mask: Value, shape: tuple[int, ...], elements: int) -> _Rows | None:
    """A row is the last dimensions, over which the mask is only broadcast."""
    while (expand := produced_by(mask, "aten.expand")) is not None:
        mask = expand.operands[0]
    own = (1,) * (len(shape) - len(mask.type.shape)) + mask.type.shape
    count = max((dim + 1 for dim, size in enumerate(own) if hint(size) != 1), default=0)
    leading, row = shape[:count], shape[count:]
    if not count or not hint(math.prod(shape)) or not divides(math.prod(row), elements):
        return None
    chosen = builder.aten.expand(builder.aten.view(mask, own[:count]), leading)
    counted = builder.aten.cumsum(builder.aten.view(chosen, (math.prod(leading),)), 0)
    # A source that is too short makes an index that is out of range, also past the row that an empty one gets.
    places = builder.aten.clamp_min(builder.call("aten.add.Scalar", counted, -min(hint(elements), 1)), 0)
    return _Rows(builder.aten.view(mask, own), builder.aten.view(places, leading), (elements // math.prod(row), *row))


class LookUpMaskedRows(PatternPass):
    """Write masked_scatter as a look-up of rows."""

    name = "look-up-masked-rows"
    precedes = (facts.LAYOUTS_MATCH,)
    patterns = (rows_looked_up, rows_accumulated)
    changes_layouts = True
