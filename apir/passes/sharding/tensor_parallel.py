"""Finds, from the graph alone, which factor of each weight to split over an axis.

The regions that divide the most work for each byte they send are taken first, and a region that meets one already
taken is dropped. In a transformer that leaves heads, hidden units and the vocabulary, which is Megatron's plan.

The solver for free axes reads the same regions, but cannot stand in: its cheapest plan depends on the batch, and may
leave weights whole, whereas `tp` promises to split them the same way for any batch.
"""

from __future__ import annotations

from apir.analysis.dependence import args_with, computed_from, from_weights_alone
from apir.analysis.propagation import Propagation, SignatureGraph, sharding_regions
from apir.cost import flops
from apir.dialect.placement import Layout, layouts_of
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import Axis
from apir.ir.module import Role
from apir.ir.sizes import hint


def plan_weights(function: Function, axis: Axis, annotated: dict[Value, Layout]) -> dict[Value, Layout]:
    """Layouts over `axis` for the parameters. The regions around `annotated` values are taken as they are."""
    planner = _Planner(function)
    found = sharding_regions(planner.graph, planner.graph.ops, planner.learned, axis)
    scored = [(score, region) for region in found if (score := planner.score(region))]
    ranked = [region for _, region in sorted(scored, key=lambda pair: -pair[0])]
    taken: set[Op | Value] = set()
    layouts: dict[Value, Layout] = {}
    for region in [Propagation(planner.graph).seed(annotated).run(), *ranked]:
        members = {op for op, splits in region.splits.items() if splits} | (region.layouts.keys() & planner.weights)
        if taken.isdisjoint(members):
            taken |= members
            layouts |= region.layouts
    return {arg: layouts[arg] for arg in planner.parameters if arg in layouts}


class _Planner:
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
        if weights and flops.is_product(op):
            return flops.work(op)
        is_lookup = split.isdisjoint(op.results) and not self.from_inputs.isdisjoint(op.operands)
        return sum(weight.type.numel for weight in weights) if is_lookup else 0
