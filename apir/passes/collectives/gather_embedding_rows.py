"""Send the gradient of an embedding as the rows that the batch used, where those are far fewer than the table's.

                                                        %0 = dist.all_gather %g {axis = dp} : f32[8, 16, 64]
%d = aten.embedding_dense_backward %g, %ids     =>      %1 = dist.all_gather %ids {axis = dp} : i64[8, 16]
  : f32[50000, 64] partial(dp)                          %d = aten.embedding_dense_backward %0, %1 : f32[50000, 64]
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from apir.analysis.dependence import gradients
from apir.analysis.routes import route, shard_bytes
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.mesh import MICROBATCH_AXIS, Axis
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait
from apir.ir.types import TensorType
from apir.passes.collectives.insert_collectives import emit_route
from apir.passes.options import option

LEAST_SAVED = 2**20
"""Bytes. Two more messages would cost more than a smaller saving."""
MOST_SHARE = 0.25
"""Of the table, as every rank adds up all the rows."""


@dataclass
class GatherEmbeddingRows(Pass):
    """Send a large embedding's gradient as the rows that the batch used."""

    name = "gather-embedding-rows"
    needs = (facts.COLLECTIVES_EXPLICIT,)
    precedes = (facts.PIPELINE_SPLIT,)

    reduce_dtype: torch.dtype | None = None

    def run(self, module: Module) -> None:
        if option(self, module, "reduce_dtype") is not None or module.options.get("defer"):
            return
        for index, table in gradients(module.entry).items():
            gradient = module.entry.results[index]
            if (op := gradient.producer_with(Trait.EMBEDDING_BACKWARD)) is not None and len(gradient.uses) == 1:
                _gather_rows(op, table)


def _gather_rows(op: Op, table: Value) -> None:
    """Not over micro-batches, and not if the table is sharded over an axis of the batch."""
    axes = {axis for axis, _ in op.result.type.partials}
    if not axes or any(axis.name == MICROBATCH_AXIS or axis in table.type.split_axes for axis in axes):
        return
    gathered, size = _gathered_types(op, axes), shard_bytes(op.result.type)
    if gathered is None or shard_bytes(gathered[0]) > min(MOST_SHARE * size, size - LEAST_SAVED):
        return
    builder = Builder.before(op)
    operands = [
        emit_route(builder, operand, route(operand.type, target), target.stages)
        for operand, target in zip(op.operands, gathered)
    ]
    builder.stages = op.stages
    op.result.replace_uses_with(builder.create(op.definition, operands, op.attrs).result)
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
