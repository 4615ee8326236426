"""Expert parallelism: find the weights that hold one slice for each expert, and shard them over `ep`.

func @step(%w: f32[4, 16, 48]) {                       func @step(%w: f32[4@ep, 16, 48]) {
  %y = apir.grouped_mm %x, %w, %ids, %held      =>       %y = experts.call %x, %w, %ids, %held {axis = ep, ...}

Where every expert computes on tokens of its own, with no grouped op, sharding the weights is all that it takes.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from apir.analysis.dependence import args_with, from_weights_alone
from apir.analysis.indexing import is_arange, same_elements
from apir.analysis.propagation import Propagation, SignatureGraph
from apir.dialect.experts import CALL, computes
from apir.dialect.placement import Layout, layouts_of
from apir.ir.builder import Rebuild
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.mesh import EXPERT_AXIS, Axis
from apir.ir.module import Module
from apir.ir.traits import Trait
from apir.passes.sharding.annotations import PlanningPass, mesh_axis, named_layouts

_ROUTING_OPS = ("aten.topk", "aten.sort", "aten.argmax", "aten.scatter")


class PlanExpertParallel(PlanningPass):
    """Shard the experts' weights over ep, and mark the grouped ops whose tokens must travel to them."""

    name = "plan-expert-parallel"

    def run(self, module: Module) -> None:
        if (axis := mesh_axis(module, EXPERT_AXIS)).size > 1:
            _shard_experts(module, axis)


def _shard_experts(module: Module, axis: Axis) -> None:
    function = module.entry
    finder, named = _ExpertFinder(function, axis), named_layouts(module, "shard", Role.PARAMETER)
    free = {arg for arg in finder.parameters if not (arg in named or arg.attrs.get("placed") or axis in arg.type.axes)}
    layouts: dict[Value, Layout] = {}
    routed: set[Value] = set()
    grouped = [op for op in function.ops if op.has_trait(Trait.GROUPED) and is_arange(op.operands[-1])]
    for op in grouped:
        for arg, index in finder.behind_table(op):
            if arg in free:
                layouts.setdefault(arg, arg.type.with_dim(index, Dim.split(arg.type.shape[index], axis)).dims)
            if axis in layouts.get(arg, arg.type.dims)[index].axes:
                routed.add(op.operands[-2])
    for arg in finder.stacked(free - layouts.keys()):
        for finer in arg.type.dims[0].refinements(axis)[:1]:
            layouts[arg] = arg.type.with_dim(0, finer).dims
    if not layouts and not routed:
        return
    calls = {op for op in grouped if op.operands[-2] in routed}
    rebuild = Rebuild(function, {arg: arg.type.with_dims(layout) for arg, layout in layouts.items()})
    for op in function.ops:
        if op in calls:
            operands = [rebuild.values[operand] for operand in op.operands]
            made = rebuild.builder.like(op).create(CALL, operands, {"op": op.definition.full_name, "axis": axis})
            rebuild.values[op.result] = made.result
        else:
            rebuild.copy(op)
    module.entry = rebuild.finish()


def _is_routing(op: Op) -> bool:
    """Whether a router may choose among experts with this op."""
    return op.has_trait(Trait.SOFTMAX) or op.name in _ROUTING_OPS


class _ExpertFinder:
    def __init__(self, function: Function, axis: Axis) -> None:
        self.axis, self.parameters = axis, args_with(function, Role.PARAMETER)
        self.weights = from_weights_alone(function)
        self.forward = [op for op in function.ops if not op.is_backward]
        self.on_weights = SignatureGraph(op for op in self.forward if self.weights.issuperset(op.results))

    def behind_table(self, op: Op) -> Iterator[tuple[Value, int]]:
        """The parameters that the matrices or vectors of a grouped op come from, and their dimension of experts."""
        if op.name in ("apir.grouped_mm", "apir.grouped_lookup") and not op.is_backward:
            table = op.operands[-3]
            if table in self.weights and table.type.shape[0] > 1:
                for value, layout in self._propagate_experts(self.on_weights, table).layouts.items():
                    if value.producer is None and value in self.weights:
                        index = next(index for index, dim in enumerate(layout) if dim.axes)
                        if layout[index].size == table.type.shape[0]:
                            yield value, index

    def stacked(self, free: Container[Value]) -> Iterator[Value]:
        """Stacks of matrices among which something chooses along dimension 0, and their biases."""
        candidates = [arg for arg in self.parameters if arg in free and len(arg.type.shape) == 3]
        graph, seen = SignatureGraph(op for op in self.forward if candidates and not _is_routing(op)), set[Value]()
        for arg in (arg for arg in candidates if arg not in seen and arg.type.shape[0] > 1):
            reach = self._propagate_experts(graph, arg)
            seen.update(reach.layouts)
            matmuls = [op for op, splits in reach.splits.items() if splits and op.has_trait(Trait.MATMUL)]
            unbiased = [op for op in matmuls if len(op.operands) == 2]
            experts = reach.layout(arg)[:1]
            stack = [each for each in self.parameters if each in free and reach.layout(each)[:1] == experts]
            if any(not self.weights.isdisjoint(op.operands) for op in unbiased) and self._reaches_router(reach):
                yield from (each for each in stack if len(each.type.shape) == 3 or self._is_bias(each))

    def _reaches_router(self, reach: Propagation) -> bool:
        """Whether the sharding reaches the dimension of a softmax, a top-k or a one-hot code."""
        for value, layout in reach.layouts.items():
            if (op := value.producer) is not None and _is_routing(op):
                if layout[op.attrs.get("dim", -1)].axes:
                    return True
            elif op is not None and op.name == "aten.eq" and op in reach.splits:
                needed = zip(op.operands, layouts_of(reach.graph.signatures[op], reach.splits[op]) or ())
                if any(is_arange(same_elements(each)) and any(dim.axes for dim in dims) for each, dims in needed):
                    return True
        return False

    def _is_bias(self, arg: Value) -> bool:
        """The router's weight has a row for each expert too, but every token needs all of it."""
        derived = self._propagate_experts(self.on_weights, arg).layouts
        users = (user for each in derived for user in each.uses)
        return len(arg.type.shape) == 2 and not any(computes(user, Trait.CONTRACTION) for user in users)

    def _propagate_experts(self, graph: SignatureGraph, value: Value) -> Propagation:
        split = value.type.replicated.with_dim(0, Dim.split(value.type.shape[0], self.axis))
        return Propagation(graph).seed({value: split.dims}).run()
