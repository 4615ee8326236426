"""Ops that make tensors. Those that fill one with a number all become `aten.full`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apir.dialect.decompose import decomposition
from apir.dialect.rule import Call, add_traits, rule
from apir.dialect.rules.specs import aten, labels, pointwise, text
from apir.dialect.signature import Spec
from apir.ir.traits import Trait


def _full(call: Call) -> Spec:
    result = labels(len(call["size"]))
    return Spec(text([], [result]), local={"size": result})


rule(aten.full.default, _full)
rule([aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default], " -> _")
rule([aten.eye.default, aten.eye.m], " -> _ _")

# Outside a compiled call these keep their operand's layout.
rule([aten.zeros_like.default, aten.zero.default], pointwise, linear="self", strides="any")
rule([aten.ones_like.default, aten.empty_like.default, aten.full_like.default], pointwise, strides="any")
rule([aten.fill.Scalar, aten.fill.Tensor], pointwise, strides="any")


def _filled(size: Sequence[int], value: Any, options: dict[str, Any], like: Tensor | None = None) -> Tensor:
    dtype = options.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    device = options.get("device") or (None if like is None else like.device)
    return torch.full(size, value, dtype=dtype, device=device)


def _register_constant(value: int, fresh: list[Any], like: list[Any], new: list[Any]) -> None:
    decomposition(fresh)(lambda size, *_, **options: _filled(size, value, options))
    decomposition(like)(lambda x, **options: _filled(x.shape, value, options, x))
    decomposition(new)(lambda x, size, *_, **options: _filled(size, value, options, x))


_register_constant(1, [aten.ones.default], [aten.ones_like.default], [aten.new_ones.default])
_register_constant(
    0,
    [aten.zeros.default, aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default],
    [aten.zeros_like.default, aten.empty_like.default, aten.zero.default],
    [aten.new_zeros.default, aten.new_empty.default, aten.new_empty_strided.default],
)


@decomposition(aten.full_like.default, aten.fill.Scalar)
def _full_like(x: Tensor, value: Any, **options: Any) -> Tensor:
    return _filled(x.shape, value, options, x)


@decomposition(aten.new_full.default)
def _new_full(x: Tensor, size: Sequence[int], value: Any, **options: Any) -> Tensor:
    return _filled(size, value, options, x)


@decomposition(aten.scalar_tensor.default)
def _scalar(value: Any, **options: Any) -> Tensor:
    return _filled((), value, options)


add_traits(
    [aten.full, aten.zeros, aten.ones, aten.scalar_tensor, aten.full_like, aten.zeros_like, aten.ones_like],
    Trait.FILL,
    Trait.FUSIBLE,
)
add_traits([aten.new_full, aten.new_zeros, aten.new_ones], Trait.FILL, Trait.FUSIBLE)
