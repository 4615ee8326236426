"""Send the gradient of an embedding as the rows that the batch used, where those are far fewer than the table's.

                                                        %0 = dist.all_gather %g {axis = dp} : f32[8, 16, 64]
%d = aten.embedding_dense_backward %g, %ids     =>      %1 = dist.all_gather %ids {axis = dp} : i64[8, 16]
  : f32[50000, 64] partial(dp)                          %d = aten.embedding_dense_backward %0, %1 : f32[50000, 64]
"""

from __future__ import annotations

from apir.analysis.dependence import gradients
from apir.analysis.routes import follow, route, shard_bytes
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import MICROBATCH_AXIS, Axis
from apir.ir.types import TensorType

LEAST_SAVED = 2**20
"""Bytes. Two more messages would cost more than a smaller saving."""
MOST_SHARE = 0.25
"""Of the table, as every rank adds up all the rows."""
_BACKWARDS = ("aten.embedding_dense_backward", "apir.lookup_backward")


def gather_used_rows(function: Function) -> None:
    """Only for a table that nothing else adds to, that is not in pieces over the batch's axes, and in one go."""
    for index, arg in gradients(function).items():
        gradient = function.results[index]
        if (op := gradient.producer) is None or op.name not in _BACKWARDS or len(gradient.uses) > 1:
            continue
        axes = {axis for axis, _ in gradient.type.partials}
        if not axes or any(axis.name == MICROBATCH_AXIS or axis in arg.type.split_axes for axis in axes):
            continue
        if (wholes := _gathered_types(op, axes)) is not None and _pays(wholes[0], gradient.type):
            builder = Builder.before(op).like(op)
            operands = [_gathered(builder, operand, whole) for operand, whole in zip(op.operands, wholes)]
            builder.stages = op.stages
            gradient.replace_uses_with(builder.create(op.definition, operands, op.attrs).result)
            op.erase()


def _gathered_types(op: Op, axes: set[Axis]) -> list[TensorType] | None:
    types = []
    for held in op.operand_types:
        for index in range(len(held.dims)):
            for axis in reversed(held.dims[index].axes):
                if axis in axes:
                    if (rest := held.dims[index].without(axis)) is None:
                        return None
                    held = held.with_dim(index, rest)
        types.append(held)
    return None if any(held.partials for held in types) else types


def _pays(rows: TensorType, table: TensorType) -> bool:
    return shard_bytes(rows) <= min(MOST_SHARE * shard_bytes(table), shard_bytes(table) - LEAST_SAVED)


def _gathered(builder: Builder, value: Value, whole: TensorType) -> Value:
    return follow(builder, value, route(value.type, whole), whole.stages)
