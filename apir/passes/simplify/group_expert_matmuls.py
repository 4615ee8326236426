"""Batched matmuls with a copy of an expert's matrix for each token become grouped ops, which copy nothing.

%m = aten.index %w, %ids : f32[70, 16, 48]
%y = aten.bmm %x, %m : f32[70, 1, 48]          =>       %y = apir.grouped_mm %x, %w, %ids, %held : f32[70, 48]

The gradient of the matrices becomes `apir.grouped_outer`, and the lookup of a bias `apir.grouped_lookup`.
"""

from __future__ import annotations

from apir.analysis.indexing import as_lookup, as_rowwise, as_write, is_below, is_filled_with, produced_by, same_elements
from apir.ir import facts
from apir.ir.builder import Builder, reinfer_types
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait


class GroupExpertMatmuls(Pass):
    """In a mixture of experts, write `bmm(x, weights[ids])` and its gradients as grouped ops."""

    name = "group-expert-matmuls"
    precedes = (facts.LAYOUTS_MATCH,)

    def run(self, module: Module) -> None:
        function, grouper = module.entry, _Grouper(module.entry)
        for op in function.ops:
            if op.name == "aten.bmm":
                grouper.matmul(op)
        for op in function.ops if grouper.groups else ():
            if not op.is_dead and op.name not in ("aten.gather", "aten.scatter_add"):
                grouper.bias(op)
                grouper.gradient(op)
        if grouper.groups:
            function.erase_dead_ops()
        if grouper.has_changed_layouts:
            module.entry = reinfer_types(function)


class _Grouper:
    def __init__(self, function: Function) -> None:
        matmuls = [op for op in function.ops if op.name == "apir.grouped_mm"]
        self.groups = {(same_elements(op.operands[2]), op.operands[3].type.numel): op.operands[2] for op in matmuls}
        """By the ids and the number of experts, the one value that all their grouped ops take."""
        self.has_changed_layouts = False
        self._flat: dict[Value, Value] = {}

    def matmul(self, op: Op) -> None:
        builder, (count, height, width) = Builder.before(op), op.result.type.shape
        for side in (side for side, size in enumerate((width, height)) if size == 1):
            origin, steps = _rearranged(op.operands[side])
            lookup = as_lookup(origin.producer) if not produced_by(origin, "aten.gather") else None
            if lookup is None or lookup.at.type.numel != count:
                continue
            if not is_below(lookup.at, experts := lookup.source.type.shape[0]):
                continue
            if (key := (same_elements(lookup.at), experts)) not in self.groups:
                assert origin.producer is not None
                self.groups[key] = _reshaped(Builder.before(origin.producer), lookup.at, count)
            matrices = _replayed(builder, lookup.source, steps)
            matrices = matrices if side else builder.aten.transpose(matrices, 1, 2)
            rows = self._vectors(builder, op.operands[1 - side])
            made = builder.call("apir.grouped_mm", rows, matrices, self.groups[key], builder.aten.arange(experts))
            self._replace(op, _reshaped(builder, made, count, height, width))
            return

    def bias(self, op: Op) -> None:
        lookup = as_lookup(op)
        if not lookup or len(lookup.source.type.shape) != 2:
            return
        if (groups := self._groups_for(op, lookup.at, lookup.source)) is not None:
            builder = Builder.before(op)
            held = builder.aten.arange(lookup.source.type.shape[0])
            made = builder.call("apir.grouped_lookup", lookup.source, groups, held)
            self._replace(op, _reshaped(builder, made, *op.result.type.shape))

    def gradient(self, op: Op) -> None:
        write = as_write(op)
        if not write or not write.adds or (groups := self._groups_for(op, write.at, write.target)) is None:
            return
        builder, shape, count = Builder.before(op), write.target.type.shape, groups.type.numel
        view = write.rows.producer_with(Trait.RESHAPE) if len(write.at.type.shape) > 1 else None
        origin, steps = _rearranged(view.operands[0] if view else write.rows)
        outer, held = produced_by(origin, "aten.bmm"), builder.aten.arange(shape[0])
        if outer and outer.operands[0].type.shape[::2] == (count, 1):
            left, right = (self._vectors(builder, each) for each in outer.operands)
            made = _replayed(builder, builder.call("apir.grouped_outer", left, right, groups, held), steps)
        elif len(shape) == 2:
            made = builder.call("apir.grouped_sum", _reshaped(builder, write.rows, count, shape[1]), groups, held)
        else:
            return
        made = _reshaped(builder, made, *shape)
        self._replace(op, made if is_filled_with(write.target, 0) else builder.aten.add(write.target, made))

    def _replace(self, op: Op, new: Value) -> None:
        op.result.replace_uses_with(new)
        self.has_changed_layouts |= new.type != op.result.type

    def _vectors(self, builder: Builder, value: Value) -> Value:
        """A stack of single rows or columns as a matrix. Matmuls share it, so that it is sent once."""
        count, length = value.type.shape[0], value.type.shape[1] * value.type.shape[2]
        while (op := value.producer_with(Trait.RESHAPE, Trait.TRANSPOSE)) and (rows := as_rowwise(op, value)):
            source = op.operands[0].type
            if not rows.operands or length not in source.shape[1:] or source.dtype != value.type.dtype:
                break
            value = op.operands[0]
        if value.producer is None:
            return _reshaped(builder, value, count, length)
        if value not in self._flat:
            self._flat[value] = _reshaped(Builder.after(value.producer), value, count, length)
        return self._flat[value]

    def _groups_for(self, op: Op, index: Value, table: Value) -> Value | None:
        experts = table.type.shape[0]
        groups = self.groups.get((same_elements(index), experts))
        if groups is None or not table.type.dtype.is_floating_point or not is_below(index, experts):
            return None
        return groups if groups.producer and groups.producer.order < op.order else None


def _rearranged(value: Value) -> tuple[Value, list[Op]]:
    """The value that this one is made from by ops that only rearrange or cast each row, and those ops in order."""
    steps: list[Op] = []
    while op := value.producer_with(Trait.RESHAPE, Trait.TRANSPOSE, Trait.CAST) or produced_by(value, "aten.clone"):
        rows = as_rowwise(op, value)
        flattens_ids = op.has_trait(Trait.RESHAPE) and as_lookup(op.operands[0].producer) is not None
        is_float = all(held.dtype.is_floating_point for held in (*op.operand_types, value.type))
        if (op.has_trait(Trait.CAST) and not is_float) or not (flattens_ids or (rows and rows.operands)):
            break
        steps.insert(0, op)
        value = op.operands[0]
    return value, steps


def _replayed(builder: Builder, table: Value, steps: list[Op]) -> Value:
    """The same ops on a value with one row for each expert."""
    for op in steps:
        if op.has_trait(Trait.RESHAPE):
            table = _reshaped(builder, table, table.type.shape[0], *op.result.type.shape[1:])
        elif op.name != "aten.clone":
            table = builder.create(op.definition, [table], op.attrs).result
    return table


def _reshaped(builder: Builder, value: Value, *shape: int) -> Value:
    return value if value.type.shape == shape else builder.aten.view(value, shape)
