"""Ops that work item by item, casts and copies."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apir.dialect.decompose import decomposition
from apir.dialect.rule import Call, add_traits, each, rule
from apir.dialect.rules.specs import aten, pointwise
from apir.dialect.rules.torch_internals import aten_ops
from apir.dialect.torch_internals import OpOverload, schema_of
from apir.ir.traits import Trait

_UNTAGGED = [
    aten.complex, aten.polar, aten.floor_divide, aten.rsub.Tensor, aten.masked_fill.Tensor, aten.hardswish,
    aten._prelu_kernel, aten._prelu_kernel_backward,
]  # fmt: skip


def _is_pointwise(op: OpOverload) -> bool:
    if torch.Tag.pointwise not in op.tags or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return not schema_of(op).is_mutable and all(str(result.type) == "Tensor" for result in schema_of(op).returns)


def _with_buffer(call: Call) -> str | None:
    """Off the CPU, the buffer of `log_sigmoid` is empty."""
    return pointwise(call) if len({*call.shapes, *call.results}) == 1 else None


def _linear(ops: Any, linear: str) -> None:
    rule(ops, pointwise, linear=linear, strides="any", traits=Trait.POINTWISE)


_TAGGED = list(filter(_is_pointwise, aten_ops()))
rule([*_TAGGED, *_UNTAGGED], pointwise, strides="any", traits=Trait.POINTWISE)
rule([aten.log_sigmoid_forward.default, aten.log_sigmoid_backward.default], _with_buffer)
rule(aten.rrelu_with_noise_functional.default, lambda call: None if call["training"] else pointwise(call))

_linear([aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor, aten.where.self], "self+other")
_linear([aten.mul.Tensor, aten.mul.Scalar], each)
_linear([aten.div.Tensor, aten.div.Scalar, aten.neg.default], "self")
_linear([aten.clone.default, aten._to_copy.default, aten.detach.default, aten.alias.default], "self")
_linear(aten.copy.default, "self+src")
_linear(
    [
        aten.tanh_backward.default, aten.sigmoid_backward.default, aten.gelu_backward.default,
        aten.silu_backward.default, aten.threshold_backward.default, aten.native_dropout_backward.default,
        aten.elu_backward.default, aten.leaky_relu_backward.default, aten.hardtanh_backward.default,
        aten.hardswish_backward.default, aten.hardsigmoid_backward.default, aten.softplus_backward.default,
        aten.mish_backward.default, aten.softshrink_backward.default,
    ],
    "grad_output",
)  # fmt: skip
_linear(aten.hardshrink_backward.default, "grad_out")

add_traits(_TAGGED, Trait.FUSIBLE)
add_traits(
    [aten.clone, aten.masked_fill, aten.rsub, aten.hardswish, aten.hardswish_backward, aten.hardsigmoid_backward],
    Trait.FUSIBLE,
)
add_traits([aten.hardtanh_backward, aten.elu_backward, aten.leaky_relu_backward, aten.softplus_backward], Trait.FUSIBLE)
add_traits(aten.mish_backward, Trait.FUSIBLE)
add_traits([aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.addcmul], Trait.FRESH)
add_traits([aten.exp, aten.tanh, aten.sigmoid, aten.silu, aten.gelu], Trait.FRESH)
add_traits([aten.silu_backward, aten.tanh_backward, aten.sigmoid_backward, aten.threshold_backward], Trait.FRESH)
add_traits(aten._to_copy, Trait.CAST, Trait.FUSIBLE, Trait.FRESH)
add_traits(
    [aten.clone, aten.where, aten.masked_fill, aten.pow, aten.rsqrt, aten.relu, aten.native_dropout_backward],
    Trait.FRESH,
)


@decomposition(aten.detach.default, aten.alias.default, aten.lift_fresh.default, aten.lift_fresh_copy.default)
@decomposition(aten.detach_copy.default, aten.alias_copy.default)
def _same(x: Tensor) -> Tensor:
    return x


@decomposition(aten._conj.default)
def _conjugate(x: Tensor) -> Any:
    # This is a view with a flag, and values of the IR have none. A tensor with data keeps its view.
    return aten._conj_physical.default(x) if x.is_meta else NotImplemented


@decomposition(aten.clone.default)
def _clone(x: Tensor, memory_format: torch.memory_format | None = None) -> Any:
    # The model asked for this copy so that what follows reads contiguous memory.
    return NotImplemented if memory_format == torch.contiguous_format else x


@decomposition(aten._to_copy.default)
def _cast(x: Tensor, dtype: torch.dtype | None = None, **others: Any) -> Any:
    if dtype in (None, x.dtype):
        return x
    return aten._to_copy.default(x, dtype=dtype) if others else NotImplemented


@decomposition(aten.copy.default, aten.fill.Tensor)
def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return torch.full_like(x, source)
    return source.to(x.dtype).expand(x.shape)
