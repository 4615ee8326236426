"""Line up the ops that can share an Inductor kernel.

%s = aten.silu %gate                           %u = aten.mm %x, %up
%u = aten.mm %x, %up                 =>        %s = aten.silu %gate
%h = aten.mul %s, %u                           %h = aten.mul %s, %u

`outline-kernels` makes the kernels later, once backward has lost the ops of absent gradients.
"""

from __future__ import annotations

from apir.analysis.fusion import is_fusible, is_view
from apir.dialect.aten import AtenOp
from apir.dialect.inplace import same_type
from apir.dialect.rng import Draw
from apir.ir import facts
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.passes.lowering import late

MAX_OVERTAKING = 2
"""How many ops a run lets pass while it waits for more. Its operands stay in memory meanwhile."""


class Fuse(Pass):
    """Run each rank's ops between matmuls and collectives as kernels that Inductor compiles."""

    name = "fuse"
    needs = (facts.LOWERED,)
    guarantees = (late.FUSED,)
    precedes = (late.FUSED, late.KERNELS_OUTLINED, late.BUFFERS_REUSED)

    def run(self, module: Module) -> None:
        for function in (each for outer in module.functions[1:] for each in outer.nested()):
            for op in _Order(function).placed:
                function.move(op, function.terminator)


class _Order:
    """A run of fusible ops waits only for ops that compute, so nothing that it feeds is sent later than before."""

    def __init__(self, function: Function) -> None:
        self.placed: dict[Op, None] = {}
        self._run: list[Op] = []
        self._overtaken = 0
        for op in function.ops:
            if op not in self.placed:
                self._add(op)
        self._close_run()

    def _add(self, op: Op) -> None:
        needs_run = not all(map(self._is_ready, op.operands))
        if is_fusible(op) or (is_view(op) and needs_run):
            self._run.append(op)
            return
        self._overtaken += bool(self._run) and not is_view(op)
        if needs_run or self._overtaken > MAX_OVERTAKING or not isinstance(op.definition, AtenOp | Draw):
            self._close_run()
        self.placed[op] = None

    def _close_run(self) -> None:
        """A later op joins if it alone reads one of the run's values, and gives one like it in its place."""
        self.placed.update(dict.fromkeys(self._run))
        for op in self._run:
            for value in op.results:
                user, *others = dict.fromkeys(value.uses or [op])
                if others or user in self.placed or not all(map(self._is_ready, user.operands)):
                    continue
                if is_view(user) or (
                    is_fusible(user) and len(user.results) == 1 and same_type(user.result.type, value.type)
                ):
                    self.placed[user] = None
                    self._run.append(user)
        self._run, self._overtaken = [], 0

    def _is_ready(self, value: Value) -> bool:
        return value.producer is None or value.producer in self.placed
