"""Cut the entry function into functions for each stage and phase, with sends, receives and a schedule.

%h = aten.mm %x, %a : f32[8@mb, 16] on(0)          func @stage0.forward(%x {slot = ...}, %a {slot = "arg1"}) {
%t = dist.transfer %h : f32[8@mb, 16] on(1)   =>     %h = aten.mm %x, %a : f32[8@mb, 16]
                                                     pipe.send %h {to = 1}

The functions of a stage hand values on by name. A `slot` lasts for the whole call, and `arg0` and `result0` are the
entry function's own. What is `saved` belongs to one micro-batch, and the last function to read it takes it;
others see it as `shared`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from apir.analysis.dependence import args_with
from apir.dialect.aten import AtenOp
from apir.errors import Error, warn
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Function, Value
from apir.ir.module import Module, Role
from apir.ir.pipeline import Pass
from apir.passes.options import option
from apir.passes.pipelining.cutter import Cutter, tangents_attr
from apir.passes.pipelining.early_sends import send_early
from apir.passes.pipelining.phases import Phases
from apir.schedule.deadlock import Deadlock, check_for_deadlock
from apir.schedule.steps import BACKWARD, FORWARD, rows_of
from apir.schedule.virtual_stages import DEFAULT_SCHEDULE, placement, schedule_of
from apir.schedule.work import Schedule


@dataclass
class SplitPipeline(Pass):
    """Cut the program into functions for each stage, with sends, receives and a schedule."""

    name = "split-pipeline"
    needs = (facts.GRADIENTS_SYNCED,)
    guarantees = (facts.PIPELINE_SPLIT,)
    precedes = (facts.PIPELINE_SPLIT,)

    schedule: str | None = None

    def run(self, module: Module) -> None:
        assigned, chosen = placement(module), option(self, module, "schedule", DEFAULT_SCHEDULE)
        if placement(module) != assigned and module.stage_count > 1:
            raise Error(f"schedule={chosen!r} has other virtual stages; give it to assign-stages, which places them")
        module.entry.erase_dead_ops()
        schedule = schedule_of(module)
        mixes = chosen != "gpipe" and module.microbatches > 1 and schedule != schedule.one_way()
        loss = _loss_tangent(module, Phases(module)) if mixes else None
        try:
            schedule, cutter = _cut(module, schedule, mixed=loss is not None)
        except Deadlock:
            if loss is None or not isinstance(chosen, str):
                raise
            loss, (schedule, cutter) = None, _cut(module, schedule, mixed=False)
            _warn_of_one_way("values flow back to an earlier stage, where an earlier call placed the weights")
        attrs: dict[str, Any] = {"schedule": schedule.text()}
        if loss is not None:
            attrs |= {"name": chosen if isinstance(chosen, str) else "custom", "loss": loss}
        if loss is not None and not schedule.splits_backward and not _recomputes(module):
            for function in cutter.functions():
                if function.attrs["phase"] == BACKWARD:
                    send_early(function)
        module.functions = [_entry(module.entry, attrs, cutter.tangents), *cutter.functions()]


def _recomputes(module: Module) -> bool:
    """What is computed again must not pile up."""
    return bool(module.options.get("recompute") or module.entry.attrs.get("checkpoints"))


def _cut(module: Module, schedule: Schedule, mixed: bool) -> tuple[Schedule, Cutter]:
    """`mixed` says that backward runs inside the call."""
    schedule, phases = schedule if mixed else schedule.one_way(), Phases(module)
    phases.settle(schedule.splits_backward)
    cutter = Cutter(module, phases)
    for directions in ((FORWARD,), (BACKWARD,), *([(FORWARD, BACKWARD)] if mixed else [])):
        check_for_deadlock(rows_of(schedule, directions), cutter.events)
    return schedule, cutter


def _loss_tangent(module: Module, phases: Phases) -> int | None:
    """The argument that brings the gradient of the loss, if backward can run inside the call by assuming it."""
    tangents = args_with(module.entry, Role.TANGENT)
    scalars = [arg for arg in tangents if arg.type.numel == 1]
    if len(scalars) == 1 and not phases.backward_needs_totals:
        return module.entry.args.index(scalars[0])
    if tangents:
        cause = "its backward pass needs the whole batch's loss" if len(scalars) == 1 else "it does not return one loss"
        _warn_of_one_way(f"{cause}; for 1f1b compute the loss inside the model, as a sum or a mean")
    return None


def _warn_of_one_way(cause: str) -> None:
    warn(
        f"the model runs all forward passes before any backward pass, which costs memory, because {cause}. "
        "schedule='gpipe' silences this"
    )


def _entry(old: Function, attrs: dict[str, Any], tangents: dict[Value, frozenset[int]]) -> Function:
    entry = Function(old.name, old.attrs, old.device)
    read = {_aliased(operand) for op in old.ops if op.is_backward for operand in op.operands}
    for arg in old.args:
        entry.add_arg(arg.type, arg.name, arg.attrs | _if_read(arg, read))
    run = Builder(entry).create("pipe.run", entry.args, attrs | {"types": tuple(r.type for r in old.results)})
    for value, result, result_attrs in zip(run.results, old.results, old.result_attrs):
        needed = _if_read(result, read) if result_attrs.get("role", Role.OUTPUT) == Role.OUTPUT else {}
        entry.add_result(value, result_attrs | needed | tangents_attr(tangents.get(result)))
    return entry


def _if_read(value: Value, read: set[Value]) -> dict[str, bool]:
    return {"read_by_backward": True} if _aliased(value) in read and value.attrs.get("role") != Role.TANGENT else {}


def _aliased(value: Value) -> Value:
    """The value whose memory this one may share."""
    while (op := value.producer) is not None and (
        op.name in ("dist.slice", "dist.transfer") or (isinstance(op.definition, AtenOp) and op.definition.may_alias)
    ):
        value = op.operands[0]
    return value
