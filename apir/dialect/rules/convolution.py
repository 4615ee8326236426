"""Convolution, split by batch (`n`), groups (`g`), and input (`c`) and output (`m`) channels of a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apir.dialect.decompose import decomposition
from apir.dialect.rule import Call, add_traits, rule
from apir.dialect.rules.specs import aten, text
from apir.dialect.signature import Spec
from apir.ir.traits import Trait


def _spec(call: Call, channels: str, results: Sequence[str]) -> Spec:
    count = len(call["weight"].shape) - 2
    before, window, after = ([f"_{name}{dim}" for dim in range(count)] for name in "iwo")
    source = f"(g {channels})"
    known = {
        "input": ["n", source, *before],
        "weight": [source, "m", *window] if call["transposed"] else ["(g m)", channels, *window],
        "bias": ["(g m)"],
        "grad_output": ["n", "(g m)", *after],
    }
    described = text([known[name] for name, _ in call.slots], [known[name] for name in results])
    return Spec(described, {"g": call["groups"]}, {"groups": "g"}, picked=after if call["transposed"] else before)


def _convolution(call: Call) -> Spec:
    return _spec(call, "c" if call["bias"] is None else "biased", ["grad_output"])


def _convolution_backward(call: Call) -> Spec | None:
    # Each gradient is a sum over other labels, so one call computes only one.
    if call["output_mask"][2] or all(call["output_mask"][:2]):
        return None
    return _spec(call, "c", ["input", "weight", "bias"])


def _add_bias_once(x: Tensor, weight: Tensor, bias: Tensor, *geometry: Any) -> Tensor:
    return aten.convolution.default(x, weight, None, *geometry) + bias.view(-1, *[1] * (x.ndim - 2))


rule(
    aten.convolution.default,
    _convolution,
    linear=["input+bias", "weight+bias"],
    when_split={"biased": _add_bias_once},
    traits=Trait.CONVOLUTION,
)
rule(aten.convolution_backward.default, _convolution_backward, linear="grad_output", traits=Trait.CONVOLUTION)


@decomposition(aten.convolution_backward.default)
def _one_gradient_each(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any) -> Any:
    *geometry, (for_input, for_weight, for_bias) = rest
    if not (for_bias or (for_input and for_weight)):
        return NotImplemented

    def only(index: int) -> Tensor:
        return aten.convolution_backward.default(grad, x, weight, None, *geometry, [i == index for i in range(3)])[
            index
        ]

    grad_bias = grad.sum([0, *range(2, grad.ndim)]) if for_bias else None
    return only(0) if for_input else None, only(1) if for_weight else None, grad_bias


add_traits([aten.convolution, aten.convolution_backward], Trait.FRESH)
