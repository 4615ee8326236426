"""Cut the entry function into functions for each stage and phase, with sends, receives and a schedule.

%h = aten.mm %x, %a : f32[8@mb, 16] on(0)          func @stage0.forward(%x {slot = ...}, %a {slot = "arg1"}) {
%t = dist.transfer %h : f32[8@mb, 16] on(1)   =>     %h = aten.mm %x, %a : f32[8@mb, 16]
                                                     pipe.send %h {to = 1}

The functions of a stage hand values on by name. A `slot` lasts for the whole call, and `arg0` and `result0` are the
entry function's own. What is `saved` belongs to one micro-batch, and the last function to read it takes it;
others see it as `shared`.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from apir.analysis.dependence import args_with, tangents_behind
from apir.analysis.microbatches import is_per_microbatch
from apir.analysis.routes import sender
from apir.dialect.collectives import Collective, Slice, Transfer
from apir.dialect.pipe import Join
from apir.errors import Error, warn
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait
from apir.passes.options import option
from apir.passes.pipelining.phases import Phases
from apir.schedule.builtin import DEFAULT_SCHEDULE, placement, schedule_of
from apir.schedule.schedule import Schedule
from apir.schedule.simulator import Deadlock
from apir.schedule.steps import (
    BACKWARD,
    FORWARD,
    PHASES,
    REPEATED,
    WEIGHTS,
    Part,
    Rendezvous,
    check_for_deadlock,
    rows_of,
)


@dataclass
class OutlineStages(Pass):
    """Cut the program into functions for each stage, with sends, receives and a schedule."""

    name = "outline-stages"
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
            schedule, outliner = _outline(module, schedule, mixed=loss is not None)
        except Deadlock:
            if loss is None or not isinstance(chosen, str):
                raise
            loss, (schedule, outliner) = None, _outline(module, schedule, mixed=False)
            _warn_of_one_way("values flow back to an earlier stage, where an earlier call placed the weights")
        attrs: dict[str, Any] = {"schedule": schedule.text()}
        if loss is not None:
            attrs |= {"name": chosen if isinstance(chosen, str) else "custom", "loss": loss}
        module.functions = [_entry(module.entry, attrs, outliner.tangents), *outliner.functions()]


def _outline(module: Module, schedule: Schedule, mixed: bool) -> tuple[Schedule, _Outliner]:
    """`mixed` says that backward runs inside the call."""
    schedule, phases = schedule if mixed else schedule.one_way(), Phases(module)
    phases.settle(schedule.splits_backward)
    outliner = _Outliner(module, phases)
    for directions in ((FORWARD,), (BACKWARD,), *([(FORWARD, BACKWARD)] if mixed else [])):
        check_for_deadlock(rows_of(schedule, directions), outliner.events)
    return schedule, outliner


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
        entry.add_result(value, result_attrs | needed | _tangents_attr(tangents.get(result)))
    return entry


def _if_read(value: Value, read: set[Value]) -> dict[str, bool]:
    return {"read_by_backward": True} if _aliased(value) in read and value.attrs.get("role") != Role.TANGENT else {}


def _aliased(value: Value) -> Value:
    """The value whose memory this one may share."""
    while (op := value.producer) and (isinstance(op.definition, Slice | Transfer) or op.has_trait(Trait.VIEW)):
        value = op.operands[0]
    return value


def _tangents_attr(tangents: frozenset[int] | None) -> dict[str, tuple[int, ...]]:
    return {"tangents": tuple(sorted(tangents))} if tangents else {}


class _Outliner:
    """It deals the entry function's ops out to a function for each rank, phase and virtual stage."""

    def __init__(self, module: Module, phases: Phases) -> None:
        self._module, self._entry, self._phases = module, module.entry, phases
        self.tangents = tangents_behind(self._entry)
        self.events: dict[Part, list[Rendezvous]] = {}
        self._builders: dict[Part, Builder] = {}
        self._copies: dict[tuple[Part, Value], Value] = {}
        self._handed_on: dict[tuple[int, Value], dict[str, str]] = {}
        self._readers: dict[tuple[int, Value], list[Part]] = {}
        self._numbers = itertools.count()
        for op in self._entry.ops:
            self._outline(op)
        for index, (result, attrs) in enumerate(zip(self._entry.results, self._entry.result_attrs)):
            self._return(index, result, BACKWARD if attrs.get("role") == Role.GRADIENT else FORWARD)
        for (_, value), parts in self._readers.items():
            for part in (part for part in parts if not all(_surely_follows(part, other) for other in parts)):
                if "saved" in (attrs := self._copies[part, value].attrs):
                    attrs["shared"] = True

    def functions(self) -> list[Function]:
        parts = sorted(self._builders, key=lambda part: (part.rank, PHASES.index(part.phase), part.stage))
        return [self._builders[part].function for part in parts]

    def _builder(self, part: Part) -> Builder:
        if part not in self._builders:
            name, attrs = f"stage{part.rank}.{part.phase}", {"stage": part.rank, "phase": part.phase}
            if part.stage != part.rank:
                name, attrs = f"{name}.v{part.stage}", attrs | {"virtual": part.stage}
            self._builders[part] = Builder(Function(name, attrs, self._entry.device))
        return self._builders[part]

    def _emit(self, rank: int, op: Op, definition: Any, operands: tuple[Value, ...], attrs: Any) -> None:
        part = self._phases.part(op, rank)
        builder = self._builder(part).like(op)
        builder.stages = None
        made = builder.create(definition, [self._read(part, operand) for operand in operands], attrs)
        for old, new in zip(op.results, made.results):
            self._copies[part, old], new.name = new, old.name

    def _read(self, part: Part, value: Value) -> Value:
        if (part, value) not in self._copies:
            attrs = self._hand_on(part.rank, value) | _tangents_attr(self.tangents.get(value))
            self._copies[part, value] = self._builder(part).function.add_arg(value.type.on(None), value.name, attrs)
            self._readers.setdefault((part.rank, value), []).append(part)
        return self._copies[part, value]

    def _hand_on(self, rank: int, value: Value) -> dict[str, Any]:
        if value.producer is None:
            return {"slot": f"arg{self._entry.args.index(value)}"}
        if (rank, value) not in self._handed_on:
            part = self._phases.part(value.producer, rank)
            is_saved = is_per_microbatch(value.type) or self._module.microbatches == 1
            self._handed_on[rank, value] = attrs = {"saved" if is_saved else "slot": f"v{len(self._handed_on)}"}
            self._builder(part).function.add_result(self._copies[part, value], attrs)
        return self._handed_on[rank, value]

    def _return(self, index: int, value: Value, direction: str) -> None:
        for rank in self._phases.ranks(value.type.stages):
            part = Part(rank, f"{direction}_finish", rank)
            if self._module.microbatches == 1:
                own = [stage for stage, owner in enumerate(self._phases.placement) if owner == rank]
                part = Part(rank, direction, own[-1 if direction == FORWARD else 0])
            if value.producer is not None and self._phases.of[value.producer].startswith(direction):
                part = self._phases.part(value.producer, rank)
            self._builder(part).function.add_result(self._read(part, value), {"slot": f"result{index}"})

    def _outline(self, op: Op) -> None:
        ranks = self._phases.ranks(op.stages)
        if op.has_trait(Trait.RESHARD):
            raise Error(
                f"the dist.reshard at {op.location} must be expanded first; run insert-collectives after it is made"
            )
        if isinstance(op.definition, Transfer):
            self._transfer(op)
        elif isinstance(op.definition, Join):
            for operand in op.operands:
                attrs = {**op.attrs, **_tangents_attr(self.tangents.get(op.result))}
                self._emit(self._phases.ranks(operand.type.stages)[0], op, "pipe.share", (operand,), attrs)
        else:
            attrs = dict(op.attrs)
            if isinstance(op.definition, Collective) and op.attrs["axis"].name == STAGE_AXIS:
                attrs["stages"], event = ranks, Rendezvous("collective", next(self._numbers), ranks, _describe(op))
                for rank in ranks:
                    self._note(op, rank, event)
            for rank in ranks:
                self._emit(rank, op, op.definition, op.operands, attrs)

    def _transfer(self, op: Op) -> None:
        value = op.operands[0]
        holders = self._phases.ranks(value.type.stages)
        for rank in self._phases.ranks(op.stages):
            if rank in holders:
                part = self._phases.part(op, rank)
                self._copies[part, op.result] = self._read(part, value)
                continue
            source, number = sender(holders, rank), next(self._numbers)
            attrs = {"source": source, "type": value.type.on(None), **_tangents_attr(self.tangents.get(value))}
            if self._phases.placement != self._phases.ranks(None) and self._phases.of[op] in REPEATED:
                attrs |= {"sent_in": self._phases.part(op, source).stage, "order": number}
            self._emit(source, op, "pipe.send", (value,), {"to": rank})
            self._emit(rank, op, "pipe.recv", (), attrs)
            self._note(op, source, Rendezvous("send", number, (rank,), _describe(op)))
            self._note(op, rank, Rendezvous("recv", number, (source,), _describe(op)))

    def _note(self, op: Op, rank: int, event: Rendezvous) -> None:
        self.events.setdefault(self._phases.part(op, rank), []).append(event)


def _surely_follows(part: Part, other: Part) -> bool:
    """Whether, in any schedule, a micro-batch goes through `other` no later than through `part`."""
    if other.phase == WEIGHTS:
        return part == other

    def position(each: Part) -> tuple[int, int]:
        return (0, each.stage) if each.phase == FORWARD else (1, -each.stage)

    return position(part) >= position(other)


def _describe(op: Op) -> str:
    return f"{op.result.type.replicated} at {op.location}"
