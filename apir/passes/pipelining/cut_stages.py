"""Give each op its pipeline stage, and each parameter the stages that read it.

%h = aten.mm %x, %a : f32[8, 16]       =>      %h = aten.mm %x, %a : f32[8, 16] on(0)
%y = aten.mm %h, %b : f32[8, 16]               %y = aten.mm %h, %b : f32[8, 16] on(1)

Ops on activations are cut into a sequence of stages, and a backward op goes with its forward op. An op that reads only
the batch, or only weights, runs on every stage that needs it.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from apir.analysis.dependence import args_with, from_weights_alone, parameter_dependent
from apir.analysis.layers import candidate_cuts, crossing_bytes
from apir.cost.collectives import PER_BYTE_SENT
from apir.cost.ops import PER_WEIGHT, relative_cost
from apir.errors import Error
from apir.ir import facts
from apir.ir.builder import Rebuild
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.sizes import hint
from apir.ir.types import Stages, covers, stage_set
from apir.passes.options import option
from apir.schedule.balance import balance_stages
from apir.schedule.builtin import placement

MOST_SENDING = 0.1
"""What a typical cut may cost, as a share of one stage's work."""


@dataclass
class CutStages(Pass):
    """Give each op its pipeline stage, balancing the stages by cost."""

    name = "cut-stages"
    needs = (facts.CANONICAL,)
    guarantees = (facts.STAGES_ASSIGNED,)
    precedes = (facts.STAGES_ASSIGNED, facts.LAYOUTS_MATCH)

    stages: tuple[str, ...] | None = None
    schedule: str | None = None
    virtual_stages: int | None = None

    def run(self, module: Module) -> None:
        names, _, _ = (option(self, module, name) for name in ("stages", "schedule", "virtual_stages"))
        ranks = placement(module)
        if len(ranks) == 1 and not names:
            return
        staging = _Staging(module.entry, ranks, names)

        def ranks_of(stages: set[int]) -> Stages:
            return stage_set((ranks[stage] for stage in stages), module.stage_count)

        types = {
            arg: arg.type.on(ranks_of(held))
            for arg in args_with(module.entry, Role.PARAMETER)
            if not arg.attrs.get("placed")
            and arg.type.stages is None
            and (held := staging.of_users([arg], staging.stages))
        }
        rebuild = Rebuild(module.entry, types)
        if len(ranks) > module.stage_count:
            rebuild.new.attrs["cuts"] = staging.first_origins
        for op in module.entry.ops:
            rebuild.builder.like(op).stages = ranks_of(staging.stages[op])
            rebuild.builder.copy(op, rebuild.values)
        module.entry = rebuild.finish()
        module.entry.erase_dead_ops()


class _Staging:
    """The virtual stages of each op. `ranks` gives the pipeline rank of each stage."""

    def __init__(self, function: Function, ranks: tuple[int, ...], names: tuple[str, ...] | None) -> None:
        self.function, self.count = function, len(ranks)
        self.dependent, self.weights = parameter_dependent(function), from_weights_alone(function)
        active = [op for op in function.ops if any(r in self.dependent and r not in self.weights for r in op.results)]
        forward = [op for op in active if not op.is_backward]
        if names is None:
            cuts = _balanced_cuts(forward, self._weights_read(), ranks)
        else:
            cuts = named_cuts(forward, names, self.count)
        origins = [op.origin or 0 for op in forward]
        self.first_origins = tuple(max(origins[:cut], default=-1) + 1 for cut in cuts)
        self.stages = {op: {bisect.bisect_right(cuts, index)} for index, op in enumerate(forward)}
        self._anchor_reductions_of_weights()
        self._place_backward([op for op in active if op.is_backward], self._with_followers(self.stages))
        self.stages = self._with_followers(self.stages)

    def of_users(self, values: Iterable[Value], stages: Mapping[Op, set[int]]) -> set[int]:
        return {stage for value in values for user in value.uses for stage in stages.get(user, ())}

    def _weights_read(self) -> dict[Op, set[Value]]:
        behind = {arg: {arg} for arg in args_with(self.function, Role.PARAMETER)}
        read: dict[Op, set[Value]] = {}
        for op in self.function.ops:
            read[op] = set[Value]().union(*(behind.get(operand, ()) for operand in op.operands))
            behind.update((each, read[op]) for each in op.results if each in self.weights and each.type.numel > 1)
        return read

    def _with_followers(self, anchored: Mapping[Op, set[int]]) -> dict[Op, set[int]]:
        """Every other op runs where its users do. What the batch alone gives the caller, every stage computes."""
        stages = dict(anchored)
        for op in reversed(self.function.ops):
            if op not in stages:
                stages[op] = self.of_users(op.results, stages)
                if any(self.function.terminator in result.uses for result in op.results):
                    stages[op] |= {self.count - 1} if op.results[0] in self.dependent else set(range(self.count))
                if not stages[op] and not op.is_backward:
                    stages[op] = {self.count - 1}
        return {op: held or {0} for op, held in stages.items()}

    def _anchor_reductions_of_weights(self) -> None:
        """A penalty on the weights is computed where they live, rather than drawing them all to the last stage."""
        homes = dict(self.stages)
        for op in reversed(self.function.ops):
            if op not in homes and not _shrinks(op):
                homes[op] = self.of_users(op.results, homes)
        home = {arg: self.of_users([arg], homes) for arg in args_with(self.function, Role.PARAMETER)}
        for op in (op for op in self.function.ops if not op.is_backward and self.weights.issuperset(op.results)):
            found = set[int]().union(*(home.get(operand, ()) for operand in op.operands))
            if found and _shrinks(op):
                self.stages[op] = {min(found)}
            else:
                home.update(dict.fromkeys(op.results, found))

    def _place_backward(self, ops: list[Op], forward: Mapping[Op, set[int]]) -> None:
        by_origin: dict[int | None, set[int]] = {}
        for op, stages in forward.items():
            if not op.is_backward and op.origin is not None and not self.dependent.isdisjoint(op.results):
                by_origin.setdefault(op.origin, set()).update(stages)
        for op in ops:
            producers = [each.producer for each in op.operands if each.producer in self.stages]
            later = [min(self.stages[each]) for each in producers if each and each.is_backward]
            earlier = [min(self.stages[each]) for each in producers if each and not each.is_backward]
            own = by_origin.get(op.origin, set())
            self.stages[op] = own if len(own) == 1 else {max(earlier, default=min(later, default=self.count - 1))}


def _shrinks(op: Op) -> bool:
    taken, given = ([hint(value.type.numel) for value in values] for values in (op.operands, op.results))
    return bool(taken) and sum(given) < max(taken)


def named_cuts(ops: Sequence[Op], names: Sequence[str], count: int) -> list[int]:
    if len(names) != count - 1:
        raise Error(f"stages={list(names)} names {len(names)} modules, but {count} stages need {count - 1}")
    cuts = []
    for name in names:
        if (cut := next((index for index, op in enumerate(ops) if _runs_in(op, name)), None)) is None:
            raise Error(f"stages={list(names)}: the module {name!r} does not run in this call")
        cuts.append(cut)
    if cuts != sorted(set(cuts)):
        raise Error(f"stages={list(names)} must name modules in the order in which they run")
    return cuts


def _runs_in(op: Op, name: str) -> bool:
    """A branch or a loop is not cut, so a stage that begins inside one takes all of it."""
    ops = (op, *(inner for region in op.regions for inner in region.walk_all()))
    return any(f"{each.location.module}.".startswith(f"{name}.") for each in ops)


def _balanced_cuts(ops: Sequence[Op], weights: Mapping[Op, set[Value]], ranks: Sequence[int]) -> list[int]:
    """The cuts that even out work and send little. `weights` gives the parameters that each op reads."""
    crossing = crossing_bytes(ops)
    places = np.array(candidate_cuts(ops, crossing))

    def by_segment(by_op: Iterable[int]) -> np.ndarray:
        return np.diff(np.cumsum([0, *by_op], dtype=float)[places])

    loads = by_segment(relative_cost(op) + PER_WEIGHT * sum(hint(w.type.numel) for w in weights[op]) for op in ops)
    # However small the model, the user asked for stages: sending chooses among cuts, but is no reason to make none.
    bearable = MOST_SENDING * loads.sum() / len(ranks) / max(float(np.median(crossing[places])), 1)
    tolls = min(PER_BYTE_SENT, bearable) * crossing[places]
    # A parameter that an earlier call placed stays where it is.
    placed = [[w.type.stages for w in weights[op] if w.attrs.get("placed")] for op in ops]
    misplaced = [by_segment(sum(not covers(held, (rank,)) for held in each) for each in placed) for rank in ranks]
    return [int(places[bound]) for bound in balance_stages(loads, tolls, ranks, misplaced=misplaced)[1:-1]]
