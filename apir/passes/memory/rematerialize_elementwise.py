"""Make backward compute elementwise ops again, from the values that it keeps anyway.

%s = aten.silu %gate                                  %0 = aten.silu %gate backward
%d = aten.mul %dh, %s backward               =>       %d = aten.mul %dh, %0 backward
%e = aten.silu_backward %ds, %gate backward           %e = aten.silu_backward %ds, %gate backward
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from apir.analysis.fusion import is_elementwise, is_fusible, is_view, viewed
from apir.ir import facts
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.types import Stages
from apir.passes.memory.rematerialization import rematerializable_ops, rematerialize
from apir.schedule.builtin import DEFAULT_SCHEDULE


@dataclass
class RematerializeElementwise(Pass):
    """Make backward compute elementwise ops again: on the first stage of 1F1B, and where Inductor fuses them."""

    name = "rematerialize-elementwise"
    needs = (facts.LAYOUTS_MATCH,)
    precedes = (facts.COLLECTIVES_EXPLICIT,)

    def run(self, module: Module) -> None:
        function = module.entry
        if _first_stage_holds_most(module):
            first_stage = [op for op in rematerializable_ops(module) if op.stages == (0,)]
            rematerialize(function, dict.fromkeys(_cheap_ops(function, first_stage, only_if_fused=False), 0))
        if module.options.get("backend") == "inductor":
            cheap = _cheap_ops(function, rematerializable_ops(module), only_if_fused=True)
            rematerialize(function, dict.fromkeys(cheap, 0))


def _first_stage_holds_most(module: Module) -> bool:
    """Under 1F1B it keeps a micro-batch for each stage, and so sets the peak of the whole job."""
    is_1f1b = module.options.get("schedule", DEFAULT_SCHEDULE) == "1f1b"
    return is_1f1b and module.stage_count > 1 and module.microbatches > 1


def _cheap_ops(function: Function, candidates: Iterable[Op], only_if_fused: bool) -> list[Op]:
    """With their views. `only_if_fused` leaves out those whose results backward would have to write to memory."""
    kept: set[tuple[Value, Stages]] = set()
    in_memory = set(map(viewed, function.results))
    for op in function.ops:
        if op.is_backward and not is_view(op):
            kept.update((viewed(operand), op.stages) for operand in op.operands)
            in_memory.update(map(viewed, op.operands) if only_if_fused and not is_fusible(op) else ())
    cheap: dict[Op, None] = {}
    for op in candidates:
        sources = [viewed(operand) for operand in op.operands]
        if is_view(op):
            is_cheap = sources[0].producer in cheap
        else:
            is_at_hand = all(source.producer in cheap or (source, op.stages) in kept for source in sources)
            is_cheap = is_at_hand and is_elementwise(op) and in_memory.isdisjoint(op.results)
        if is_cheap:
            cheap[op] = None
    return list(cheap)
