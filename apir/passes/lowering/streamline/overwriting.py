"""Write a result over an operand that is spare: the function made it, and nothing will read its memory again.

%a = aten.mm %x, %w                             %a = aten.mm %x, %w
%b = aten.mul %a, %s                     =>     %b = torch.mul(%a, %s, out=%a)
%c = dist.all_reduce %b {axis = tp}             %c = dist.all_reduce %b {axis = tp, is_spare = true}

Only the ops listed here are trusted to give new memory and to let go of their operands. What any other op touches is
never overwritten.
"""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

from apir.dialect.aten import AtenOp
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import MICROBATCH_AXIS
from apir.passes.lowering.streamline.calls import PythonCall, are_alike

_WITH_OUT = {
    **{
        f"aten.{name}.{overload}": PythonCall(f"torch.{name}", (0, 1))
        for name in ("add", "sub", "mul", "div")
        for overload in ("Tensor", "Scalar")
    },
    **{f"aten.{name}": PythonCall(f"torch.{name}", (0,)) for name in ("neg", "exp", "tanh", "sigmoid")},
    **{f"aten.{name}": PythonCall(f"torch.ops.aten.{name}.out", (0,)) for name in ("silu", "gelu")},
    **{
        f"aten.{name}_backward": PythonCall(f"torch.ops.aten.{name}_backward.grad_input", (0, 1), "grad_input")
        for name in ("silu", "tanh", "sigmoid", "threshold")
    },
    "aten.addcmul": PythonCall("torch.addcmul", (0, 1, 2)),
    "aten._log_softmax": PythonCall("sums.log_softmax", (0,)),
}
_FRESH = frozenset((
    "aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "aten.convolution", "aten.convolution_backward",
    "aten.cat", "aten.clone", "aten._to_copy", "aten.where", "aten.masked_fill", "aten.pow", "aten.rsqrt", "aten.relu",
    "aten.sum", "aten.mean", "aten.amax", "aten.gather", "aten.embedding", "aten.embedding_dense_backward",
    "aten._softmax", "aten._log_softmax", "aten._softmax_backward_data", "aten._log_softmax_backward_data",
    "aten.native_layer_norm", "aten.native_layer_norm_backward", "aten.native_dropout_backward",
    "aten._scaled_dot_product_flash_attention_for_cpu", "aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "apir.lookup", "apir.lookup_backward", "apir.pick", "apir.place", "fused",
    "dist.all_reduce", "dist.reduce_scatter", "dist.all_gather", "pipe.recv",
))  # fmt: skip
# Other views would keep more memory than they show, or show one element twice.
_WHOLE_VIEWS = frozenset(("aten.view", "aten._unsafe_view", "aten.t", "aten.transpose.int", "aten.permute"))


def overwrite_spare_values(function: Function) -> None:
    memory = _Memory(function)
    for op in function.ops:
        if not (spare := memory.spare_operands(op)):
            continue
        name = op.definition.full_name
        call = op.definition if isinstance(op.definition, PythonCall) else _WITH_OUT.get(name)
        if call is not None and "self" not in op.attrs:
            fitting = (i for i in spare if i in call.writable and are_alike(op.operands[i].type, op.result.type))
            if (target := next(fitting, None)) is not None:
                op.definition = replace(call, target=target)
        elif name == "dist.all_reduce_start":
            op.attrs = MappingProxyType({**op.attrs, "spare": tuple(spare)})
        elif name == "dist.all_reduce":
            op.attrs = MappingProxyType({**op.attrs, "is_spare": True})


def _keeps_operands(op: Op) -> bool:
    if isinstance(op.definition, PythonCall):
        return op.definition.keeps_operands
    return "axis" in op.attrs and op.attrs["axis"].name == MICROBATCH_AXIS


class _Memory:
    """Which values may lie in the same memory, and the last op to need each memory."""

    def __init__(self, function: Function) -> None:
        self._owner: dict[Value, Value] = {}
        self._whole: set[Value] = set()
        self._last: dict[Value, Op] = {}
        kept, travelling = set(function.results), set[Value | None]()
        for op in function.ops:
            self._last.update((self._owner[operand], op) for operand in op.operands if operand in self._owner)
            kept.update(operand for operand in op.operands if self._owner.get(operand) in travelling)
            if isinstance(op.definition, AtenOp) and op.definition.may_alias and len(op.operands) == 1:
                self._note_view(op)
                continue
            is_fresh = op.name in _FRESH or op.definition.full_name in _WITH_OUT or op.name == PythonCall.name
            if is_fresh:
                self._owner.update(zip(op.results, op.results))
                self._whole.update(op.results)
            if op.name == "dist.all_reduce_start":
                # A bucket is read until it is waited for, so no later op may overwrite it.
                travelling.update(map(self._owner.get, op.operands))
            elif not is_fresh or _keeps_operands(op):
                kept.update(op.operands)
        self._last.update((self._owner[value], function.terminator) for value in kept if value in self._owner)

    def spare_operands(self, op: Op) -> list[int]:
        """By number. None of them shares its memory with another operand."""
        owners = [self._owner.get(operand) for operand in op.operands]
        return [
            index
            for index, (operand, owner) in enumerate(zip(op.operands, owners))
            if owner is not None and operand in self._whole and self._last[owner] is op and owners.count(owner) == 1
        ]

    def _note_view(self, op: Op) -> None:
        (base,) = op.operands
        if base in self._owner:
            self._owner.update(dict.fromkeys(op.results, self._owner[base]))
        if base in self._whole and op.definition.full_name in _WHOLE_VIEWS:
            self._whole.update(op.results)
