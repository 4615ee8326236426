"""Softmax. Along a split dimension, ranks exchange only a maximum and a sum for each row."""

from __future__ import annotations

import torch
from torch import Tensor

from apir.dialect.rule import add_traits, rule
from apir.dialect.rules.specs import along, aten, widened
from apir.ir.traits import Trait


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
