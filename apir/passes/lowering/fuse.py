"""Line up the ops that can share a kernel, and mark each rank's functions for Inductor.

%s = aten.silu %gate                           %u = aten.mm %x, %up
%u = aten.mm %x, %up                 =>        %s = aten.silu %gate
%h = aten.mul %s, %u                           %h = aten.mul %s, %u

In a function with the attribute `kernels`, each row of fusable ops runs as one kernel. The rows are cut out only when
code is generated, since by then backward has lost the ops of absent gradients.
"""

from __future__ import annotations

from dataclasses import dataclass

from apir.analysis.fusable import is_fusable, is_view
from apir.dialect.aten import AtenOp
from apir.dialect.draws import Draw
from apir.ir import facts
from apir.ir.builder import Rebuild
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module
from apir.ir.pipeline import Pass, Pipeline
from apir.passes.lowering.streamline.calls import are_alike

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
        kernels = STATIC if module.sizes is None else DYNAMIC
        module.functions[1:] = [_fused(each, kernels) for each in module.functions[1:]]


def for_backend(pipeline: Pipeline, backend: str) -> Pipeline:
    if backend == "eager" or any(isinstance(each, Fuse) for each in pipeline):
        return pipeline
    return Pipeline([*pipeline, Fuse()])


def _fused(function: Function, kernels: str) -> Function:
    rebuild = Rebuild(function)
    rebuild.new.attrs["kernels"] = kernels
    for op in _Rows(function).done:
        rebuild.builder.like(op).copy(op, rebuild.values, op.attrs_with(lambda region: _fused(region, kernels)))
    return rebuild.finish()


class _Rows:
    """A row waits only for ops that compute, so nothing that it feeds is sent later than before."""

    def __init__(self, function: Function) -> None:
        self.done: dict[Op, None] = {}
        self._row: list[Op] = []
        self._overtaken = 0
        for op in function.ops:
            if op not in self.done:
                self._add(op)
        self._close_row()

    def _add(self, op: Op) -> None:
        needs_row = not all(map(self._is_ready, op.operands))
        if is_fusable(op) or (is_view(op) and needs_row):
            self._row.append(op)
            return
        self._overtaken += bool(self._row) and not is_view(op)
        if needs_row or self._overtaken > MAX_OVERTAKING or not isinstance(op.definition, AtenOp | Draw):
            self._close_row()
        self.done[op] = None

    def _close_row(self) -> None:
        """A later op joins if it alone reads one of the row's values, and gives one like it in its place."""
        self.done.update(dict.fromkeys(self._row))
        for op in self._row:
            for value in op.results:
                user, *others = dict.fromkeys(value.uses or [op])
                if others or user in self.done or not all(map(self._is_ready, user.operands)):
                    continue
                if is_view(user) or (
                    is_fusable(user) and len(user.results) == 1 and are_alike(user.result.type, value.type)
                ):
                    self.done[user] = None
                    self._row.append(user)
        self._row, self._overtaken = [], 0

    def _is_ready(self, value: Value) -> bool:
        return value.producer is None or value.producer in self.done
