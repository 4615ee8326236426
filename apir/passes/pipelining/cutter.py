"""Dealing the entry function's ops out to a function for each rank, phase and virtual stage."""

from __future__ import annotations

import itertools
from typing import Any

from apir.analysis.dependence import tangents_behind
from apir.analysis.routes import sender
from apir.dialect.collectives import Collective, Transfer
from apir.dialect.pipe import Join
from apir.errors import Error
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module, Role
from apir.passes.pipelining.phases import Phases
from apir.passes.sharding.resharding_cache import varies
from apir.schedule.deadlock import Event
from apir.schedule.steps import BACKWARD, FORWARD, PHASES, REPEATED, WEIGHTS, Part


def tangents_attr(tangents: frozenset[int] | None) -> dict[str, tuple[int, ...]]:
    return {"tangents": tuple(sorted(tangents))} if tangents else {}


class Cutter:
    def __init__(self, module: Module, phases: Phases) -> None:
        self._module, self._entry, self._phases = module, module.entry, phases
        self.tangents = tangents_behind(self._entry)
        self.events: dict[Part, list[Event]] = {}
        self._builders: dict[Part, Builder] = {}
        self._copies: dict[tuple[Part, Value], Value] = {}
        self._handed_on: dict[tuple[int, Value], dict[str, str]] = {}
        self._readers: dict[tuple[int, Value], list[Part]] = {}
        self._numbers = itertools.count()
        for op in self._entry.ops:
            self._cut(op)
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
            attrs = self._hand_on(part.rank, value) | tangents_attr(self.tangents.get(value))
            self._copies[part, value] = self._builder(part).function.add_arg(value.type.on(None), value.name, attrs)
            self._readers.setdefault((part.rank, value), []).append(part)
        return self._copies[part, value]

    def _hand_on(self, rank: int, value: Value) -> dict[str, Any]:
        if value.producer is None:
            return {"slot": f"arg{self._entry.args.index(value)}"}
        if (rank, value) not in self._handed_on:
            part = self._phases.part(value.producer, rank)
            is_saved = varies(value.type) or self._module.microbatches == 1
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

    def _cut(self, op: Op) -> None:
        ranks = self._phases.ranks(op.stages)
        if op.name == "dist.reshard":
            raise Error(
                f"the dist.reshard at {op.location} must be expanded first; run insert-collectives after it is made"
            )
        if isinstance(op.definition, Transfer):
            self._transfer(op)
        elif isinstance(op.definition, Join):
            for operand in op.operands:
                attrs = {**op.attrs, **tangents_attr(self.tangents.get(op.result))}
                self._emit(self._phases.ranks(operand.type.stages)[0], op, "pipe.share", (operand,), attrs)
        else:
            attrs = dict(op.attrs)
            if isinstance(op.definition, Collective) and op.attrs["axis"].name == STAGE_AXIS:
                attrs["stages"], event = ranks, Event("meet", next(self._numbers), ranks, _describe(op))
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
            attrs = {"source": source, "type": value.type.on(None), **tangents_attr(self.tangents.get(value))}
            if self._phases.placement != self._phases.ranks(None) and self._phases.of[op] in REPEATED:
                attrs |= {"sent_in": self._phases.part(op, source).stage, "order": number}
            self._emit(source, op, "pipe.send", (value,), {"to": rank})
            self._emit(rank, op, "pipe.recv", (), attrs)
            self._note(op, source, Event("send", number, (rank,), _describe(op)))
            self._note(op, rank, Event("recv", number, (source,), _describe(op)))

    def _note(self, op: Op, rank: int, event: Event) -> None:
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
