"""Cut the entry function into functions for each stage and phase, with sends, receives and a schedule.

%h = aten.mm %x, %a : f32[8@mb, 16] on(0)          func @stage0.forward(%x {slot = ...}, %a {slot = "arg1"}) {
%t = dist.transfer %h : f32[8@mb, 16] on(1)   =>     %h = aten.mm %x, %a : f32[8@mb, 16]
                                                     pipe.send %h {to = 1}

The functions of a stage hand values on by name. A `slot` lasts for the whole call, and `arg0` and `result0` are the
entry function's own. What is `saved` belongs to one micro-batch, and its backward pass takes it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from apir.dialect.aten import AtenOp
from apir.dialect.collectives import Collective, Transfer
from apir.dialect.pipe import Join
from apir.errors import Error, warn
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module, Role
from apir.ir.pipeline import Pass
from apir.ir.types import Stages
from apir.passes import facts
from apir.passes.dependence import args_with, tangents_behind
from apir.passes.options import option
from apir.passes.phases import Phases
from apir.passes.routes import sender
from apir.passes.schedules import DEFAULT_SCHEDULE, PHASES, SCHEDULES, Event, check_for_deadlock, check_schedule_name
from apir.passes.versions import varies


@dataclass
class SplitPipeline(Pass):
    """Cut the program into functions for each stage, with sends, receives and a schedule."""

    name = "split-pipeline"
    needs = (facts.GRADIENTS_SYNCED,)
    guarantees = (facts.PIPELINE_SPLIT,)
    precedes = (facts.PIPELINE_SPLIT,)

    schedule: str | None = None

    def run(self, module: Module) -> None:
        name = option(self, module, "schedule", DEFAULT_SCHEDULE)
        check_schedule_name(name)
        module.entry.erase_dead_ops()
        cutter = _Cutter(module)
        loss = _loss_tangent(module, cutter.phases) if name != "gpipe" and module.microbatches > 1 else None
        name = "gpipe" if loss is None else name
        rows = tuple(
            SCHEDULES[name](stage, module.stage_count, module.microbatches) for stage in range(module.stage_count)
        )
        for directions in (["forward"], ["backward"], *([["forward", "backward"]] if loss is not None else [])):
            check_for_deadlock(rows, directions, cutter.events)
        attrs = {"schedule": rows} if loss is None else {"schedule": rows, "name": name, "loss": loss}
        functions = sorted(cutter.builders.items(), key=lambda item: (item[0][0], PHASES.index(item[0][1])))
        module.functions = [
            _entry(module.entry, attrs, cutter.tangents),
            *(builder.function for _, builder in functions),
        ]


def _loss_tangent(module: Module, phases: Phases) -> int | None:
    """The argument that brings the gradient of the loss, if backward can run inside the call by assuming it."""
    tangents = args_with(module.entry, Role.TANGENT)
    scalars = [arg for arg in tangents if arg.type.numel == 1]
    if len(scalars) == 1 and not phases.backward_needs_totals:
        return module.entry.args.index(scalars[0])
    if tangents:
        cause = "its backward pass needs the whole batch's loss" if len(scalars) == 1 else "it does not return one loss"
        warn(
            f"the model runs all forward passes before any backward pass, which costs memory, because {cause}; "
            "for 1f1b compute the loss inside the model, as a sum or a mean. schedule='gpipe' silences this"
        )
    return None


def _entry(old: Function, attrs: dict[str, Any], tangents: dict[Value, frozenset[int]]) -> Function:
    entry = Function(old.name, old.attrs, old.device)
    read = {_aliased(operand) for op in old.ops if op.is_backward for operand in op.operands}
    for arg in old.args:
        entry.add_arg(arg.type, arg.name, arg.attrs | _if_read(arg, read))
    run = Builder(entry).create("pipe.run", entry.args, attrs | {"types": tuple(r.type for r in old.results)})
    for value, result, result_attrs in zip(run.results, old.results, old.result_attrs):
        needed = _if_read(result, read) if result_attrs.get("role", Role.OUTPUT) == Role.OUTPUT else {}
        entry.add_result(value, result_attrs | needed | _tangents_attr(tangents.get(result)))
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


def _tangents_attr(tangents: frozenset[int] | None) -> dict[str, tuple[int, ...]]:
    return {"tangents": tuple(sorted(tangents))} if tangents else {}


class _Cutter:
    def __init__(self, module: Module) -> None:
        self.module, self.entry = module, module.entry
        self.phases = Phases(self.entry, module.microbatches)
        self.tangents = tangents_behind(self.entry)
        self.builders: dict[tuple[int, str], Builder] = {}
        self.events: dict[tuple[int, str], list[Event]] = {}
        self._copies: dict[tuple[int, str, Value], Value] = {}
        self._handed_on: dict[tuple[int, Value], dict[str, str]] = {}
        for op in self.entry.ops:
            self._cut(op)
        for index, (result, attrs) in enumerate(zip(self.entry.results, self.entry.result_attrs)):
            self._return(index, result, "backward" if attrs.get("role") == Role.GRADIENT else "forward")

    def _each(self, stages: Stages) -> tuple[int, ...]:
        return tuple(range(self.module.stage_count)) if stages is None else stages

    def _builder(self, stage: int, phase: str) -> Builder:
        if (stage, phase) not in self.builders:
            function = Function(f"stage{stage}.{phase}", {"stage": stage, "phase": phase}, self.entry.device)
            self.builders[stage, phase] = Builder(function)
        return self.builders[stage, phase]

    def _emit(self, stage: int, op: Op, definition: Any, operands: tuple[Value, ...], attrs: Any) -> None:
        phase = self.phases.of[op]
        builder = self._builder(stage, phase).like(op)
        builder.stages = None
        made = builder.create(definition, [self._read(stage, phase, operand) for operand in operands], attrs)
        for old, new in zip(op.results, made.results):
            self._copies[stage, phase, old], new.name = new, old.name

    def _read(self, stage: int, phase: str, value: Value) -> Value:
        if (stage, phase, value) not in self._copies:
            attrs = self._hand_on(stage, value) | _tangents_attr(self.tangents.get(value))
            function = self._builder(stage, phase).function
            self._copies[stage, phase, value] = function.add_arg(value.type.on(None), value.name, attrs)
        return self._copies[stage, phase, value]

    def _hand_on(self, stage: int, value: Value) -> dict[str, Any]:
        if value.producer is None:
            return {"slot": f"arg{self.entry.args.index(value)}"}
        if (stage, value) not in self._handed_on:
            phase = self.phases.of[value.producer]
            is_saved = varies(value.type) or self.module.microbatches == 1
            self._handed_on[stage, value] = attrs = {"saved" if is_saved else "slot": f"v{len(self._handed_on)}"}
            self._builder(stage, phase).function.add_result(self._copies[stage, phase, value], attrs)
        return self._handed_on[stage, value]

    def _return(self, index: int, value: Value, direction: str) -> None:
        phase = direction if self.module.microbatches == 1 else f"{direction}_finish"
        if value.producer is not None and self.phases.of[value.producer].startswith(direction):
            phase = self.phases.of[value.producer]
        for stage in self._each(value.type.stages):
            self._builder(stage, phase).function.add_result(self._read(stage, phase, value), {"slot": f"result{index}"})

    def _cut(self, op: Op) -> None:
        stages, phase = self._each(op.stages), self.phases.of[op]
        if op.name == "dist.reshard":
            raise Error(
                f"the dist.reshard at {op.location} must be expanded first; run insert-collectives after it is made"
            )
        if isinstance(op.definition, Transfer):
            self._transfer(op)
        elif isinstance(op.definition, Join):
            for operand in op.operands:
                attrs = {**op.attrs, **_tangents_attr(self.tangents.get(op.result))}
                self._emit(self._each(operand.type.stages)[0], op, "pipe.share", (operand,), attrs)
        else:
            attrs = dict(op.attrs)
            if isinstance(op.definition, Collective) and op.attrs["axis"].name == STAGE_AXIS:
                attrs["stages"] = stages
                for stage in stages:
                    self.events.setdefault((stage, phase), []).append(Event("meet", stages, _describe(op)))
            for stage in stages:
                self._emit(stage, op, op.definition, op.operands, attrs)

    def _transfer(self, op: Op) -> None:
        value, phase = op.operands[0], self.phases.of[op]
        holders = self._each(value.type.stages)
        for stage in self._each(op.stages):
            if stage in holders:
                self._copies[stage, phase, op.result] = self._read(stage, phase, value)
                continue
            source = sender(holders, stage)
            self._emit(source, op, "pipe.send", (value,), {"to": stage})
            attrs = {"source": source, "type": value.type.on(None), **_tangents_attr(self.tangents.get(value))}
            self._emit(stage, op, "pipe.recv", (), attrs)
            self.events.setdefault((source, phase), []).append(Event("send", (stage,), _describe(op)))
            self.events.setdefault((stage, phase), []).append(Event("recv", (source,), _describe(op)))


def _describe(op: Op) -> str:
    return f"{op.result.type.plain} at {op.location}"
