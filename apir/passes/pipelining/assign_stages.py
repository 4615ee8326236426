"""Give each op its pipeline stage, and each parameter the stages that read it.

%h = aten.mm %x, %a : f32[8, 16]       =>      %h = aten.mm %x, %a : f32[8, 16] on(0)
%y = aten.mm %h, %b : f32[8, 16]               %y = aten.mm %h, %b : f32[8, 16] on(1)

Ops on activations are cut into a sequence of stages, and a backward op goes with its forward op. An op that reads only
the batch, or only weights, runs on every stage that needs it. The gradient of a tied weight becomes a `pipe.join`.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from apir.analysis.dependence import args_with, from_weights_alone, gradients, learned, terms_of
from apir.ir import facts
from apir.ir.builder import Builder, Rebuild
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module, Role
from apir.ir.pipeline import Pass
from apir.ir.sizes import hint
from apir.ir.types import Stages, stage_set
from apir.passes.options import option
from apir.passes.pipelining.stage_cuts import balanced_cuts, named_cuts
from apir.schedule.virtual_stages import placement


@dataclass
class AssignStages(Pass):
    """Give each op its pipeline stage, balancing the stages by cost."""

    name = "assign-stages"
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
        for index in gradients(module.entry):
            gradient = module.entry.results[index]
            rebuild.values[gradient] = _join_across_stages(module, rebuild.builder, rebuild.values[gradient])
        module.entry = rebuild.finish()
        module.entry.erase_dead_ops()


class _Staging:
    """The virtual stages of each op. `ranks` gives the pipeline rank of each stage."""

    def __init__(self, function: Function, ranks: tuple[int, ...], names: tuple[str, ...] | None) -> None:
        self.function, self.count = function, len(ranks)
        self.learned, self.weights = learned(function), from_weights_alone(function)
        active = [op for op in function.ops if any(r in self.learned and r not in self.weights for r in op.results)]
        forward = [op for op in active if not op.is_backward]
        cuts = (
            named_cuts(forward, names, self.count)
            if names is not None
            else balanced_cuts(forward, self._weights_read(forward), ranks)
        )
        origins = [op.location.origin or 0 for op in forward]
        self.first_origins = tuple(max(origins[:cut], default=-1) + 1 for cut in cuts)
        self.stages = {op: {bisect.bisect_right(cuts, index)} for index, op in enumerate(forward)}
        self._anchor_reductions_of_weights()
        self._place_backward([op for op in active if op.is_backward], self._with_followers(self.stages))
        self.stages = self._with_followers(self.stages)

    def of_users(self, values: Iterable[Value], stages: Mapping[Op, set[int]]) -> set[int]:
        return {stage for value in values for user in value.uses for stage in stages.get(user, ())}

    def _weights_read(self, ops: list[Op]) -> dict[Op, set[Value]]:
        behind = {arg: {arg} for arg in args_with(self.function, Role.PARAMETER)}
        read: dict[Op, set[Value]] = {}
        for op in self.function.ops:
            read[op] = set[Value]().union(*(behind.get(operand, ()) for operand in op.operands))
            behind.update(
                (result, read[op]) for result in op.results if result in self.weights and result.type.numel > 1
            )
        return {op: read[op] for op in ops}

    def _with_followers(self, anchored: Mapping[Op, set[int]]) -> dict[Op, set[int]]:
        """Every other op runs where its users do. What the batch alone gives the caller, every stage computes."""
        stages = dict(anchored)
        for op in reversed(self.function.ops):
            if op not in stages:
                stages[op] = self.of_users(op.results, stages)
                if any(self.function.terminator in result.uses for result in op.results):
                    stages[op] |= {self.count - 1} if op.results[0] in self.learned else set(range(self.count))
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
            if not op.is_backward and op.location.origin is not None and not self.learned.isdisjoint(op.results):
                by_origin.setdefault(op.location.origin, set()).update(stages)
        for op in ops:
            producers = [each.producer for each in op.operands if each.producer in self.stages]
            later = [min(self.stages[each]) for each in producers if each and each.is_backward]
            earlier = [min(self.stages[each]) for each in producers if each and not each.is_backward]
            own = by_origin.get(op.location.origin, set())
            self.stages[op] = own if len(own) == 1 else {max(earlier, default=min(later, default=self.count - 1))}


def _shrinks(op: Op) -> bool:
    taken, given = ([hint(value.type.numel) for value in values] for values in (op.operands, op.results))
    return bool(taken) and sum(given) < max(taken)


def _join_across_stages(module: Module, builder: Builder, gradient: Value) -> Value:
    """Add up each stage's terms on that stage, so that a large gradient crosses once and not for each micro-batch."""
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
