"""Within one backward step, hand the gradient to the stage before as soon as it can be had.

%dw = aten.mm %g, %x                          %dx = aten.mm %g, %w
%dx = aten.mm %g, %w                  =>      pipe.send %dx {to = 0}
pipe.send %dx {to = 0}                        %dw = aten.mm %g, %x

The stage holds its activations' gradients a little longer. Under 1F1B it has room, as the first stage holds more.
"""

from __future__ import annotations

from apir.dialect.experts import computes
from apir.dialect.pipe import Receive, Run, Send
from apir.ir import facts
from apir.ir.graph import Function, Op
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait
from apir.schedule.schedule import parse_schedule
from apir.schedule.steps import BACKWARD


class SendEarly(Pass):
    """Compute the gradients of weights after that of a stage's input has been sent."""

    name = "send-early"
    needs = (facts.PIPELINE_SPLIT,)
    precedes = (facts.LOWERED,)

    def run(self, module: Module) -> None:
        run = next(op.attrs for op in module.entry.ops if isinstance(op.definition, Run))
        # GPipe has no memory to spare, recomputed values would pile up, and W steps do this already.
        recomputes = module.options.get("recompute") or module.entry.attrs.get("checkpoints")
        if "loss" not in run or recomputes or parse_schedule(run["schedule"]).splits_backward:
            return
        for function in module.functions[1:]:
            if function.attrs["phase"] == BACKWARD:
                _defer_weight_gradients(function)


def _defer_weight_gradients(function: Function) -> None:
    """Matmuls that no other stage waits for move behind the last send, with all that follows from them."""
    ops = function.ops
    last = max((index for index, op in enumerate(ops) if isinstance(op.definition, Send)), default=0)
    awaited: set[Op | None] = set()
    for op in reversed(ops[: last + 1]):
        if op in awaited or isinstance(op.definition, Send | Receive) or "stages" in op.attrs:
            awaited.update((op, *(operand.producer for operand in op.operands)))
    late: set[Op | None] = set()
    for op in ops[:last]:
        follows_late = any(operand.producer in late for operand in op.operands)
        if op not in awaited and (computes(op, Trait.CONTRACTION) or follows_late):
            late.add(op)
            function.move(op, before=ops[last + 1] if last + 1 < len(ops) else function.terminator)
