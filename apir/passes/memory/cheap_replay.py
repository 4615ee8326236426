"""The forward ops that backward can compute again for little: item by item, from what it keeps anyway.

%s = aten.silu %gate                                  %0 = aten.silu %gate backward
%d = aten.mul %dh, %s backward               =>       %d = aten.mul %dh, %0 backward
%e = aten.silu_backward %ds, %gate backward           %e = aten.silu_backward %ds, %gate backward
"""

from __future__ import annotations

from collections.abc import Iterable

from apir.analysis.fusable import is_fusable, is_itemwise, is_view, viewed
from apir.ir.graph import Function, Op, Value
from apir.ir.types import Stages


def cheap_ops(function: Function, candidates: Iterable[Op], only_if_fused: bool) -> list[Op]:
    """With their views. `only_if_fused` leaves out those whose results backward would have to write to memory."""
    kept: set[tuple[Value, Stages]] = set()
    in_memory = set(map(viewed, function.results))
    for op in function.ops:
        if op.is_backward and not is_view(op):
            kept.update((viewed(operand), op.stages) for operand in op.operands)
            in_memory.update(map(viewed, op.operands) if only_if_fused and not is_fusable(op) else ())
    cheap: dict[Op, None] = {}
    for op in candidates:
        sources = [viewed(operand) for operand in op.operands]
        if is_view(op):
            is_cheap = sources[0].producer in cheap
        else:
            is_at_hand = all(source.producer in cheap or (source, op.stages) in kept for source in sources)
            is_cheap = is_at_hand and is_itemwise(op) and in_memory.isdisjoint(op.results)
        if is_cheap:
            cheap[op] = None
    return list(cheap)
