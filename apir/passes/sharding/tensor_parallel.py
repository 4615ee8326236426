"""Tensor parallelism: find, from the graph alone, which factor of each weight to shard over `tp`.

func @step(%up: f32[16, 64], %down: f32[64, 16])      =>      func @step(%up: f32[16, 64@tp], %down: f32[64@tp, 16])

The regions that divide the most work for each byte they send are taken first, and a region that meets one already
taken is dropped. In a transformer that leaves heads, hidden units and the vocabulary, which is Megatron's plan.

The solver for free axes reads the same regions, but cannot stand in: its cheapest plan depends on the batch, and may
leave weights replicated, whereas `tp` promises to shard them the same way for any batch.
"""

from __future__ import annotations

from apir.analysis.dependence import args_with, computed_from, from_weights_alone
from apir.analysis.propagation import Propagation, SignatureGraph, only_axes, sharding_regions
from apir.cost.ops import relative_cost
from apir.dialect.experts import computes
from apir.dialect.placement import Layout, layouts_of
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.mesh import Axis
from apir.ir.module import Module
from apir.ir.sizes import hint
from apir.ir.traits import Trait
from apir.passes.sharding.annotations import PlanningPass, annotated_values, is_pinned, mesh_axis, set_layouts


class PlanTensorParallel(PlanningPass):
    """Shard the weights over tp, around those that are pinned."""

    name = "plan-tensor-parallel"

    def run(self, module: Module) -> None:
        axis, parameters = mesh_axis(module, "tp"), args_with(module.entry, Role.PARAMETER)
        pinned = {arg: arg.type.dims for arg in parameters if is_pinned(arg) or arg.type.split_axes}
        if axis.size > 1 and len(pinned) < len(parameters):
            seeds = {value: only_axes(layout, {axis}) for value, layout in (pinned | annotated_values(module)).items()}
            set_layouts(module, _plan_weights(module.entry, axis, seeds) | pinned)


def _plan_weights(function: Function, axis: Axis, annotated: dict[Value, Layout]) -> dict[Value, Layout]:
    """Layouts over `axis` for the parameters. The regions around `annotated` values are taken as they are."""
    scorer = _RegionScorer(function)
    found = sharding_regions(scorer.graph, scorer.graph.ops, scorer.learned, axis)
    scored = [(score, region) for region in found if (score := scorer.score(region))]
    ranked = [region for _, region in sorted(scored, key=lambda pair: -pair[0])]
    taken: set[Op | Value] = set()
    layouts: dict[Value, Layout] = {}
    for region in [Propagation(scorer.graph).seed(annotated).run(), *ranked]:
        members = {op for op, splits in region.splits.items() if splits} | (region.layouts.keys() & scorer.weights)
        if taken.isdisjoint(members):
            taken |= members
            layouts |= region.layouts
    return {arg: layouts[arg] for arg in scorer.parameters if arg in layouts}


class _RegionScorer:
    def __init__(self, function: Function) -> None:
        # Backward is left out, so that a model gets one plan whether it trains or not.
        self.graph = SignatureGraph(op for op in function.ops if not op.is_backward)
        self.parameters = args_with(function, Role.PARAMETER)
        self.weights = from_weights_alone(function)
        self.learned = computed_from(function, self.parameters)
        self.from_inputs = computed_from(function, args_with(function, Role.INPUT))

    def score(self, region: Propagation) -> float:
        """The work on weights that the region divides, for each element that it sends forward or backward."""
        divided = 0
        sent: set[Value] = set()
        for op, splits in region.splits.items():
            values = (*op.operands, *op.results)
            needed = dict(zip(values, layouts_of(self.graph.signatures[op], splits) or ()))
            split = {value for value in values if any(dim.axes for dim in needed[value])}
            sent.update(value for value in values if needed[value] != region.layout(value))
            if splits:
                sent.update(value for value in values if value not in split)
                divided += self._work_on_weights(op, split)
        return divided / (1 + sum(hint(value.type.numel) for value in sent & self.learned))

    def _work_on_weights(self, op: Op, split: set[Value]) -> int:
        weights = [operand for operand in op.operands if operand in split and operand in self.weights]
        if weights and computes(op, Trait.CONTRACTION):
            return relative_cost(op)
        is_lookup = split.isdisjoint(op.results) and not self.from_inputs.isdisjoint(op.operands)
        return sum(weight.type.numel for weight in weights) if is_lookup else 0
