"""Leave the terms of a tied weight's gradient on their stages.

%dw = aten.add %late, %early : f32[4] on(0)      =>      %dw = pipe.join %early, %late : f32[4] partial(pp)

Each stage adds up its own terms, so that a large gradient crosses once, and not for each micro-batch.
"""

from __future__ import annotations

from apir.analysis.dependence import gradients, terms_of
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Value
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.types import stage_set


class JoinTiedGradients(Pass):
    """Sum the gradient of a weight that several stages read once in a step."""

    name = "join-tied-gradients"
    needs = (facts.STAGES_ASSIGNED,)
    precedes = (facts.LAYOUTS_MATCH,)

    def run(self, module: Module) -> None:
        if module.stage_count == 1:
            return
        function = module.entry
        totals = dict.fromkeys(function.results[index] for index in gradients(function))
        joined = {total: _joined(module, Builder(function), total) for total in totals}
        for index, result in enumerate(function.results):
            if joined.get(result, result) is not result:
                function.terminator.set_operand(index, joined[result])
        function.erase_dead_ops()


def _joined(module: Module, builder: Builder, gradient: Value) -> Value:
    by_stage: dict[int, list[Value]] = {}
    for term in terms_of(gradient):
        if term.producer is None or term.type.stages is None or len(term.type.stages) > 1:
            return gradient
        by_stage.setdefault(term.type.stages[0], []).append(term)
    if len(by_stage) == 1 or gradient.producer is None:
        return gradient
    builder.like(gradient.producer)
    shares = []
    for stage, (total, *rest) in sorted(by_stage.items()):
        builder.stages = (stage,)
        for term in rest:
            total = builder.aten.add(total, term)
        shares.append(total)
    builder.stages = stage_set(by_stage, module.stage_count)
    return builder.create("pipe.join", shares, {"axis": module.axis(STAGE_AXIS)}).result
