"""Layer, RMS, group and weight norm. What is normalized together stays whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from apir.dialect.aten import TRUE_DTYPES
from apir.dialect.rule import Call, add_traits, rule
from apir.dialect.rules.specs import aten, first_shape, labels, text
from apir.dialect.signature import Spec
from apir.ir.traits import Trait


def _layer_norm(call: Call) -> str:
    rank, count = len(call["input"].shape), len(call["normalized_shape"])
    rows, features = labels(rank, range(rank - count, rank)), ["_"] * count
    operands = [features if name in ("weight", "bias") else rows for name, _ in call.slots]
    others = features if "grad_out" in call.arguments else rows
    return text(operands, [rows] + [others] * (len(call.results) - 1))


def _group_norm(call: Call) -> Spec:
    rows = ["n", "(g _c)"] + ["_"] * (len(call["input"].shape) - 2)
    channels, statistics = ["(g _c)"], ["n", "g"]
    known = {"weight": channels, "bias": channels, "mean": statistics, "rstd": statistics}
    others = channels if "grad_out" in call.arguments else statistics
    return Spec(
        text([known.get(name, rows) for name, _ in call.slots], [rows, others, others]),
        {"g": call["group"], "_c": call["C"] // call["group"]},
        {"N": "n", "C": "(g _c)", "group": "g"},
    )


def _weight_norm(call: Call) -> str:
    rank = len(first_shape(call))
    shared = labels(rank, set(range(rank)) - {call["dim"]})
    return text([shared] * len(call.shapes), [shared] * len(call.results))


def statistics_dtypes(given: Mapping[str, Any]) -> dict[int, torch.dtype]:
    """The CPU kernels save statistics in the dtype of the parameters, which under autocast is not the input's."""
    tensors = [given[name] for name in ("weight", "bias", "running_mean", "input") if given.get(name) is not None]
    return dict.fromkeys((1, 2), tensors[0].dtype) if given["input"].device.type == "cpu" else {}


TRUE_DTYPES[aten.native_layer_norm.default] = TRUE_DTYPES[aten.native_group_norm.default] = statistics_dtypes
TRUE_DTYPES[aten.native_group_norm_backward.default] = lambda given: {0: given["input"].dtype}
rule([aten.native_layer_norm.default, aten._fused_rms_norm.default], _layer_norm)
rule([aten.native_layer_norm_backward.default, aten._fused_rms_norm_backward.default], _layer_norm, linear="grad_out")
rule(aten.native_group_norm.default, _group_norm)
rule(aten.native_group_norm_backward.default, _group_norm, linear="grad_out")
rule(aten._weight_norm_interface.default, _weight_norm)
rule(aten._weight_norm_interface_backward.default, _weight_norm, linear="grad_w")


add_traits([aten.native_layer_norm, aten.native_layer_norm_backward], Trait.FUSIBLE, Trait.FRESH)
add_traits([aten.native_group_norm, aten.native_group_norm_backward], Trait.FUSIBLE)
