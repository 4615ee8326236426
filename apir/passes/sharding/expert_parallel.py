"""Find the weights that hold one slice for each expert, and split them over `ep`.

func @step(%w: f32[4, 16, 48]) {                       func @step(%w: f32[4@ep, 16, 48]) {
  %y = apir.grouped_mm %x, %w, %ids, %held      =>       %y = experts.call %x, %w, %ids, %held {axis = ep, ...}

Where every expert computes on rows of its own, with no grouped op, splitting the weights is all that it takes.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from apir.analysis.dependence import args_with, from_weights_alone
from apir.analysis.indexing import is_arange, same_elements
from apir.analysis.propagation import Propagation, SignatureGraph
from apir.cost import flops
from apir.dialect.experts import CALL
from apir.dialect.placement import Layout, layouts_of
from apir.dialect.rules.grouped import GROUPED
from apir.ir.builder import Rebuild
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import EXPERT_AXIS, Axis
from apir.ir.module import Module, Role
from apir.passes.sharding.input_layouts import named_layouts

_CHOOSING = ("aten._softmax", "aten._log_softmax", "aten.topk", "aten.sort", "aten.argmax", "aten.scatter")


def divide_experts(module: Module) -> None:
    function, axis = module.entry, Axis(EXPERT_AXIS, module.mesh.get(EXPERT_AXIS, 1))
    if axis.size == 1:
        return
    finder, named = _Finder(function, axis), named_layouts(module, "shard", Role.PARAMETER)
    free = {arg for arg in finder.parameters if arg not in named and not arg.attrs.get("placed")}
    free -= {arg for arg in free if axis in arg.type.axes}
    layouts: dict[Value, Layout] = {}
    routed: set[Value] = set()
    grouped = [op for op in function.ops if op.name in GROUPED and is_arange(op.operands[-1])]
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


class _Finder:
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
                for value, layout in self._spread(self.on_weights, table).layouts.items():
                    if value.producer is None and value in self.weights:
                        index = next(index for index, dim in enumerate(layout) if dim.axes)
                        if layout[index].size == table.type.shape[0]:
                            yield value, index

    def stacked(self, free: Container[Value]) -> Iterator[Value]:
        """Stacks of matrices among which something chooses along dimension 0, and their biases."""
        candidates = [arg for arg in self.parameters if arg in free and len(arg.type.shape) == 3]
        graph, seen = SignatureGraph(op for op in self.forward if candidates and op.name not in _CHOOSING), set[Value]()
        for arg in (arg for arg in candidates if arg not in seen and arg.type.shape[0] > 1):
            flow = self._spread(graph, arg)
            seen.update(flow.layouts)
            products = [op for op, splits in flow.splits.items() if splits and op.name in ("aten.mm", "aten.bmm")]
            stack = [each for each in self.parameters if each in free and flow.layout(each)[:1] == flow.layout(arg)[:1]]
            if any(not self.weights.isdisjoint(op.operands) for op in products) and self._is_chosen(flow):
                yield from (each for each in stack if len(each.type.shape) == 3 or self._is_bias(each))

    def _is_chosen(self, flow: Propagation) -> bool:
        """Whether the split reaches the dimension of a softmax, a top-k or a one-hot code."""
        for value, layout in flow.layouts.items():
            if (op := value.producer) is not None and op.name in _CHOOSING:
                if layout[op.attrs.get("dim", -1)].axes:
                    return True
            elif op is not None and op.name == "aten.eq" and op in flow.splits:
                needed = zip(op.operands, layouts_of(flow.graph.signatures[op], flow.splits[op]) or ())
                if any(is_arange(same_elements(each)) and any(dim.axes for dim in dims) for each, dims in needed):
                    return True
        return False

    def _is_bias(self, arg: Value) -> bool:
        """The router's weight has a row for each expert too, but every token needs all of it."""
        derived = self._spread(self.on_weights, arg).layouts
        return len(arg.type.shape) == 2 and not any(flops.is_product(user) for each in derived for user in each.uses)

    def _spread(self, graph: SignatureGraph, value: Value) -> Propagation:
        split = value.type.replicated.with_dim(0, Dim.split(value.type.shape[0], self.axis))
        return Propagation(graph).seed({value: split.dims}).run()
