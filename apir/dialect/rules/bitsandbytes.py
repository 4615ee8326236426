"""The custom ops of bitsandbytes' 4-bit layers. They exist once that package is imported, so the rules wait for them.

A weight of `n` rows is packed into one column. Each row is `b` blocks of `_k` numbers, with a scale for each block.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apir.dialect.rule import RuleCall, rule_when_defined
from apir.dialect.signature import Spec
from apir.ir.traits import Trait

_SCALES_IN_A_BLOCK = 256
"""Where the scales are quantized too."""


def _blocks_in_a_row(packed: Any, shape: Any, blocksize: int) -> int | None:
    """None unless each block lies in one row."""
    return shape[1] // blocksize if len(shape) == 2 and shape[1] % blocksize == 0 and packed.shape[1:] == (1,) else None


def _replicated(call: RuleCall) -> str:
    sides = ([" ".join("_" * len(shape or ())) for shape in shapes] for shapes in (call.shapes, call.results))
    return " -> ".join(map(", ".join, sides))


def _dequantize(call: RuleCall) -> Spec | str:
    if (blocks := _blocks_in_a_row(call["A"], call["shape"], call["blocksize"])) is None:
        return _replicated(call)
    return Spec("(n b _h) _, (n b) -> n (b _k)", {"n": call["shape"][0], "b": blocks}, {"shape": ["n", "(b _k)"]})


def _matmul(call: RuleCall) -> Spec:
    tables = ["_h", "_s", "_q", "_c"]
    if (blocks := _blocks_in_a_row(call["B"], call["shapeB"], call["blocksize"])) is None:
        return Spec("... _k, _h _g, _s, _n, _q, _c, -> ... _n", picked=[*tables, "_g"])
    # Quantized scales have blocks that straddle the shards, and a bias must be added once.
    is_nested = call["absmax_8bit"] is not None
    n, b = "rows" if is_nested else "n", "blocks" if is_nested or call["bias"] is not None else "b"
    text = f"... ({b} _k), ({n} {b} _h) _, {'_s' if is_nested else f'({n} {b})'}, {n}, _q, _c, -> ... {n}"
    return Spec(text, {n: call["shapeB"][0], b: blocks}, {"shapeB": [n, f"({b} _k)"]}, tables)


def _unfused(
    x: Tensor,
    packed: Tensor,
    shape: Any,
    scales: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    quantized_scales: Tensor | None = None,
    table: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    ops = torch.ops.bitsandbytes
    if quantized_scales is not None:
        scales = ops.dequantize_blockwise.default(quantized_scales, scales, table, _SCALES_IN_A_BLOCK, torch.float32)
        scales = scales + offset
    product = ops.gemm_4bit.default(x, packed, shape, scales, blocksize, quant_type)
    return product if bias is None else product + bias


rule_when_defined("bitsandbytes.dequantize_blockwise.default", _replicated)
rule_when_defined("bitsandbytes.dequantize_4bit.default", _dequantize)
rule_when_defined(
    "bitsandbytes.gemm_4bit.default",
    _matmul,
    when_split={"rows": _unfused, "blocks": _unfused},
    traits=Trait.CONTRACTION,
)
