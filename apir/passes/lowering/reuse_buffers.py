"""Write a result over an operand that the function allocated, and that nothing reads again.

%a = aten.mm %x, %w                             %a = aten.mm %x, %w
%b = aten.mul %a, %s                     =>     %b = kernel.inplace %a, %s {op = "aten.mul.Tensor", overwrites = [0]}
%c = dist.all_reduce %b {axis = tp}             %c = dist.all_reduce %b {axis = tp, overwrites = [0]}
"""

from __future__ import annotations

from apir.dialect.collectives import AllReduce, AllReduceStart
from apir.dialect.inplace import same_type, why_not_overwrite, writable_operands
from apir.dialect.kernels import Blocked, Fused
from apir.ir.builder import replace_op
from apir.ir.graph import Function, Op
from apir.ir.module import Module
from apir.ir.traits import Trait
from apir.passes.lowering import late


class ReuseBuffers(late.LatePass):
    """Write results over operands that nothing reads again."""

    name = "reuse-buffers"
    guarantees = (late.BUFFERS_REUSED,)

    def rewrite(self, module: Module) -> None:
        for function in module.functions[1:]:
            _reuse_in(function)


def _reuse_in(function: Function) -> None:
    for op in function.ops:
        if isinstance(op.definition, AllReduce | AllReduceStart):
            if dead := tuple(index for index in range(len(op.operands)) if not why_not_overwrite(op, index)):
                replace_op(op, op.definition, {**op.attrs, "overwrites": dead})
        elif op.definition.regions:
            # Inductor plans the memory of its own kernels.
            for region in () if isinstance(op.definition, Fused) else op.regions:
                _reuse_in(region)
            if isinstance(op.definition, Blocked) and (dead := _spare_rows(op)):
                replace_op(op, op.definition, {**op.attrs, "overwrites": dead})
        elif len(op.results) == 1:
            writable = writable_operands(op.definition, op.operand_types, op.attrs, op.result.type)
            if dead := tuple(index for index in writable if not why_not_overwrite(op, index)):
                replace_op(op, "kernel.inplace", {"op": op.definition.full_name, **op.attrs, "overwrites": dead[:1]})


def _spare_rows(op: Op) -> tuple[int, ...]:
    """A body that returns a view of its operand would read rows that another result has been written over."""
    if any(result.producer is None or result.producer_with(Trait.VIEW) for result in op.attrs["body"].results):
        return ()
    split = enumerate(op.operand_types[: op.attrs["split"]])
    fitting = (index for index, held in split if any(same_type(held, result) for result in op.result_types))
    return tuple(index for index in fitting if not why_not_overwrite(op, index))
