"""Fused attention, split by batch and by heads. Each of `g` key and value heads serves `r` query heads."""

from __future__ import annotations

from apir.dialect.rule import Call, rule
from apir.dialect.rules.specs import aten, text
from apir.dialect.signature import Spec


def _attention(call: Call) -> Spec | None:
    query, key, value = (call[name].shape for name in ("query", "key", "value"))
    if call["dropout_p"] or not key[1] or query[0] != key[0] or key[:2] != value[:2]:
        return None
    width = "_d" if value[-1] == query[-1] else "_e"
    output, scores = ["b", "(g r)", "_q", width], ["b", "(g r)", "_q", "_k"]
    known = {
        "query": ["b", "(g r)", "_q", "_d"],
        "key": ["b", "g", "_k", "_d"],
        "value": ["b", "g", "_k", width],
        "out": output,
        "grad_out": output,
        "logsumexp": output[:3],
    }
    operands = [known.get(name) or scores[4 - len(shape or ()) :] for name, shape in call.slots]
    results = ("query", "key", "value") if "grad_out" in call.arguments else ("out", "logsumexp")
    return Spec(text(operands, [known[name] for name in results]), {"g": key[1], "r": query[1] // key[1]})


rule(aten._scaled_dot_product_flash_attention_for_cpu.default, _attention, strides="unit_last", is_product=True)
rule(
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default, _attention, strides="unit_last", is_product=True
)
