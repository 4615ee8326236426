"""Sums, extremes, moments, vector norms and softmax.

For a softmax along a sharded dimension, ranks exchange only a maximum and a sum for each row.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.dialect.rule import RuleCall, add_traits, rule
from apir.dialect.rules.helpers import along, aten, dims_of, pointwise, reduce, summable, widened
from apir.ir.traits import Trait

Dims = list[int] | tuple[int, ...] | None
_reduction = partial(rule, strides="any", traits=Trait.REDUCTION)


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[index] for index in dims_of(dim, x.ndim))


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    return (summable(x.to(dtype)).sum(dim, keepdim) / _count(x, dim)).to(dtype)


def _var_mean(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    wide, count = widened(x), _count(x, dim)
    mean = wide.sum(dim, keepdim=True) / count
    var = _squares(wide - mean).sum(dim, keepdim) / max(count - (1 if correction is None else correction), 0)
    return var, mean.view(var.shape)


def _squares(x: Tensor) -> Tensor:
    return (x.abs() if x.is_complex() else x).square()


def _register_moments(op: Any, root: bool, with_mean: bool) -> None:
    def expansion(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        var, mean = _var_mean(x, *args, **kwargs)
        spread = (var.sqrt() if root else var).to(x.dtype.to_real())
        return (spread, mean.to(x.dtype)) if with_mean else spread

    _reduction(op, reduce(), when_split={"r": expansion})


def _vector_norm(x: Tensor, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    dtype = dtype or x.dtype
    wide, dim = widened(x.to(dtype)), dims_of(dim, x.ndim)
    if ord == 2:
        norm = _squares(wide).sum(dim, keepdim).sqrt()
    elif math.isinf(ord):
        norm = (torch.amax if ord > 0 else torch.amin)(wide.abs(), dim, keepdim)
    elif ord == 0:
        norm = (wide != 0).sum(dim, keepdim)
    else:
        norm = wide.abs().pow(ord).sum(dim, keepdim).pow(1 / ord)
    return norm.to(dtype.to_real())


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    wide = widened(x.to(dtype))
    largest = wide.amax(dim, keepdim=True)
    largest = largest.masked_fill(largest.isinf(), 0)
    total = (wide - largest).exp().sum(dim, keepdim)
    return (total.log() + largest.view(total.shape)).to(dtype)


def _if_real(call: RuleCall) -> str:
    return reduce(unsharded=call["self"].dtype.is_complex)(call)


def _any_or_all(call: RuleCall) -> str:
    # Unlike the other reductions, these reduce nothing when given no dimensions.
    return pointwise(call) if call.arguments.get("dim") in ((), []) else reduce()(call)


_reduction([aten.sum.default, aten.sum.dim_IntList], reduce(), linear="self")
_reduction([aten.mean.default, aten.mean.dim], reduce(), linear="self", when_split={"r": _mean})
_reduction([aten.nansum.default, aten.count_nonzero.default, aten.count_nonzero.dim_IntList], reduce())
_reduction([aten.amax.default, aten.max.default], reduce(), reduction="max")
_reduction([aten.amin.default, aten.min.default], reduce(), reduction="min")
_reduction([aten.any.default, aten.any.dim, aten.any.dims], _any_or_all, reduction="max")
_reduction([aten.all.default, aten.all.dim, aten.all.dims], _any_or_all, reduction="min")
_reduction(aten.linalg_vector_norm.default, reduce(), when_split={"r": _vector_norm})
_reduction(aten.logsumexp.default, _if_real, when_split={"r": _logsumexp})
_reduction(
    [
        aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.aminmax.default, aten.prod.default,
        aten.prod.dim_int, aten.median.dim, aten.nanmedian.dim, aten.kthvalue.default, aten.mode.default,
    ],
    reduce(unsharded=True),
)  # fmt: skip
_register_moments(aten.var.correction, root=False, with_mean=False)
_register_moments(aten.std.correction, root=True, with_mean=False)
_register_moments(aten.var_mean.correction, root=False, with_mean=True)
_register_moments(aten.std_mean.correction, root=True, with_mean=True)


add_traits(
    [aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.var_mean, aten.linalg_vector_norm, aten.logsumexp],
    Trait.FUSIBLE,
)
add_traits([aten.sum, aten.mean, aten.amax], Trait.FRESH)


def _shifted(x: Tensor, dim: int) -> Tensor:
    return widened(x) - widened(x.amax(dim, keepdim=True))


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = _shifted(x, dim).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(torch.float32 if half_to_float else x.dtype)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(torch.float32 if half_to_float else x.dtype)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    return _softmax(x, dim, False).masked_fill(x.amax(dim, keepdim=True).isneginf(), 0)


def _softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    product = widened(grad) * widened(output)
    return torch.addcmul(product, widened(output), product.sum(dim, keepdim=True), value=-1).to(input_dtype)


def _log_softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad = widened(grad)
    return torch.addcmul(grad, widened(output).exp(), grad.sum(dim, keepdim=True), value=-1).to(input_dtype)


_ROWS = along("dim", "v")
rule(aten._softmax.default, _ROWS, when_split={"v": _softmax})
rule(aten._log_softmax.default, _ROWS, when_split={"v": _log_softmax})
rule(aten._safe_softmax.default, _ROWS, when_split={"v": _safe_softmax})
rule(aten._softmax_backward_data.default, _ROWS, linear="grad_output", when_split={"v": _softmax_backward})
rule(aten._log_softmax_backward_data.default, _ROWS, linear="grad_output", when_split={"v": _log_softmax_backward})


add_traits([aten._softmax, aten._log_softmax, aten._safe_softmax], Trait.SOFTMAX, Trait.FUSIBLE)
add_traits([aten._softmax, aten._log_softmax], Trait.FRESH)
add_traits([aten._softmax_backward_data, aten._log_softmax_backward_data], Trait.FUSIBLE, Trait.FRESH)
