"""Line up the ops that can share a kernel, and mark each rank's functions for Inductor.

%s = aten.silu %gate                           %u = aten.mm %x, %up
%u = aten.mm %x, %up                 =>        %s = aten.silu %gate
%h = aten.mul %s, %u                           %h = aten.mul %s, %u

In a function with the attribute `kernels`, each row of fusable ops runs as one kernel. The rows are cut out only when
code is generated, since by then backward has lost the ops of absent gradients.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from apir.dialect.aten import AtenOp
from apir.dialect.draws import Draw
from apir.ir.builder import Rebuild
from apir.ir.graph import Function, Op
from apir.ir.module import Module
from apir.ir.pipeline import Pass, Pipeline
from apir.passes import facts
from apir.passes.fusable import is_fusable, is_view

FUSED = "fused"
STATIC, DYNAMIC = "static", "dynamic"
"""The attribute `kernels`: whether each is for one set of sizes."""
MAX_OVERTAKING = 2
"""How many ops a row lets pass while it waits for more. Its operands stay in memory meanwhile."""


@dataclass
class Fuse(Pass):
    """Run each rank's ops between matrix products and collectives as kernels that Inductor compiles."""

    name = "fuse"
    needs = (facts.LOWERED,)
    guarantees = (FUSED,)
    precedes = (FUSED,)

    def run(self, module: Module) -> None:
        is_static = all(isinstance(size, int) for arg in module.entry.args for size in arg.type.shape)

        def marked(function: Function) -> Function:
            rebuild = Rebuild(function)
            rebuild.new.attrs["kernels"] = STATIC if is_static else DYNAMIC
            for op in _in_rows(function):
                rebuild.builder.like(op).copy(op, rebuild.values, op.attrs_with(marked))
            return rebuild.finish()

        module.functions[1:] = map(marked, module.functions[1:])


def for_backend(pipeline: Pipeline, backend: str) -> Pipeline:
    if backend == "eager" or any(isinstance(each, Fuse) for each in pipeline):
        return pipeline
    return Pipeline([*pipeline, Fuse()])


def _in_rows(function: Function) -> Iterator[Op]:
    """No op moves across one that communicates."""
    row: dict[Op, None] = {}
    overtaken = 0
    for op in function.ops:
        needs_row = any(operand.producer in row for operand in op.operands)
        if is_fusable(op) or (is_view(op) and needs_row):
            row[op] = None
            continue
        overtaken += bool(row) and not is_view(op)
        if needs_row or overtaken > MAX_OVERTAKING or not isinstance(op.definition, AtenOp | Draw):
            yield from row
            row, overtaken = {}, 0
        yield op
    yield from row
