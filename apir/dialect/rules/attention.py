"""Fused attention, split by batch and by heads. Each of `g` key and value heads serves `r` query heads.

One rule serves all the kernels, by the names of their arguments.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.dialect.aten import aten_op
from apir.dialect.decompose import decomposition
from apir.dialect.rule import RuleCall, add_traits, rule
from apir.dialect.rules.helpers import aten, define, last, ops, text
from apir.dialect.signature import Shape, Spec
from apir.ir.traits import Trait

_CUDA_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention")
_CPU_KERNEL = "flash_attention_for_cpu"
_GRADIENTS = ("query", "key", "value", "attn_bias")


def _kernel(name: str) -> Any:
    return getattr(aten, f"_scaled_dot_product_{name}").default


def _attention(call: RuleCall) -> Spec | None:
    query, key, value = (call[name].shape for name in ("query", "key", "value"))
    if call.arguments.get("dropout_p"):
        return None
    if len(query) != 4 or not key[1] or query[0] != key[0] or key[:2] != value[:2]:
        return None
    width = "_d" if value[-1] == query[-1] else "_e"
    heads = ["b", "(g r)"]
    known = {"query": [*heads, "_q", "_d"], "key": ["b", "g", "_k", "_d"], "value": ["b", "g", "_k", width]}

    def describe(name: str, shape: Shape | None) -> list[str]:
        rank = len(shape or ())
        if name in ("attn_mask", "attn_bias"):
            return last([*heads, "_q", "_k"], rank)
        if name == "logsumexp":
            return heads + ["_q" if size == query[2] else "_" for size in (shape or ())[2:]]
        return [*heads, "_q", width] if name in ("out", "grad_out") else known.get(name, ["_"] * rank)

    names = _GRADIENTS if "grad_out" in call.arguments else ("out", "logsumexp", *[""] * len(call.results))
    results = [describe(name, shape) for name, shape in zip(names, call.results)]
    sizes = {"g": key[1], "r": query[1] // key[1]}
    return Spec(text([describe(*slot) for slot in call.slots], results), sizes, picked=("_e",))


def _fake_gradients(kernel: str, grad: Tensor, *rest: Any) -> list[Tensor]:
    query, key, value, _, _, bias, _, _, bias_grad = rest
    return [torch.empty_like(tensor) for tensor in (query, key, value, bias)[: 3 + bias_grad]]


@define(
    "attention_backward(str kernel, Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, "
    "Tensor logsumexp, Tensor? attn_bias, bool is_causal, float? scale, bool bias_grad) -> Tensor[]",
    _fake_gradients,
)
def _attention_backward(kernel: str, grad: Tensor, *rest: Any) -> list[Tensor]:
    """A backward kernel without dropout, and so without the forward kernel's notes on its random numbers.

    Those notes have no batch dimension. If they were used, they would pass for partial sums.
    """
    query, key, value, out, logsumexp, bias, is_causal, scale, bias_grad = rest
    unread = query.new_zeros((), dtype=torch.int64)
    known = {
        "grad_out": grad, "grad_out_": grad, "query": query, "key": key, "value": value, "out": out,
        "logsumexp": logsumexp, "attn_bias": bias, "attn_mask": bias, "is_causal": is_causal, "scale": scale,
        "dropout_p": 0.0, "grad_input_mask": [True, True, True, bias_grad], "cum_seq_q": None, "cum_seq_k": None,
        "max_q": query.shape[2], "max_k": key.shape[2], "philox_seed": unread, "philox_offset": unread,
    }  # fmt: skip
    op = _kernel(f"{kernel}_backward")
    gradients = op(**{name: known[name] for name in aten_op(op).parameters})
    return list(gradients)[: 3 + bias_grad]


def _register_backward(kernel: str) -> None:
    op = _kernel(f"{kernel}_backward")

    @decomposition(op)
    def without_notes(*args: Any, **kwargs: Any) -> Any:
        named = aten_op(op).schema.named(args, kwargs)
        if named["dropout_p"] or named["query"].ndim != 4:
            return NotImplemented
        # Every kernel takes the gradient, the query, the key and the value first.
        tensors = *list(named.values())[:4], named["out"], named["logsumexp"], named.get("attn_bias")
        mask = named.get("grad_input_mask", ())
        bias_grad = any(mask[3:]) and tensors[-1] is not None
        gradients = ops.attention_backward(
            kernel, *tensors, named.get("is_causal", False), named.get("scale"), bias_grad
        )
        return (*gradients, None)[: len(mask) or 3]


_fused = partial(rule, spec=_attention, strides="unit_last", traits=Trait.ATTENTION)
_fused([_kernel(name) for name in (_CPU_KERNEL, *_CUDA_KERNELS)])
_fused([_kernel(f"{_CPU_KERNEL}_backward"), ops.attention_backward.default], linear="grad_out")
for _name in _CUDA_KERNELS:
    _register_backward(_name)


add_traits([_kernel(_CPU_KERNEL), _kernel(f"{_CPU_KERNEL}_backward")], Trait.FRESH)
