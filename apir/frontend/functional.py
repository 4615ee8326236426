"""For an op that writes to its operands, the op that returns the new values instead."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from apir.dialect.aten import aten_op
from apir.dialect.torch_internals import schema_of
from apir.errors import Error

aten = torch.ops.aten


def declare_writes(op: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Batch norm updates its running statistics though its schema does not say so. Use an op whose schema does.

    No schema says that an op resizes its operands.
    """
    if op is aten._fused_moving_avg_obs_fq_helper.default and 0 in named["running_min"].meta["geometry"].shape:
        raise Error("it resizes the buffers of an observer. Call the model once before you compile it")
    if op is not aten.native_batch_norm.default:
        return op, named
    if not named["training"]:
        return aten._native_batch_norm_legit_no_training.default, _without(named, "training")
    if named["running_mean"] is None:
        return aten._native_batch_norm_legit.no_stats, _without(named, "running_mean", "running_var")
    return aten._native_batch_norm_legit.default, named


def without_strides(op: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same op for values that have no strides."""
    if op is aten._reshape_alias.default:
        return aten.view.default, _without(named, "stride")
    if op is aten.new_empty_strided.default:
        return aten.new_empty.default, _without(named, "stride")
    if op in (aten.empty_strided.default, aten.empty_permuted.default):
        return aten.empty.memory_format, _without(named, "stride", "physical_layout")
    if op.overloadpacket in (aten.as_strided_copy, aten.as_strided_scatter, aten.set_, aten.resize_, aten.resize_as_):
        raise Error(f"{op} works on a tensor's memory, which is not supported. Use views and indexing")
    return op, named


def written_arguments(op: Any) -> list[str]:
    return [argument.name for argument in aten_op(op).schema.arguments if argument.is_written]


def functional_call(op: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The last results of this call are the new values of the written arguments."""
    if op in (aten.zero_.default, aten.fill_.Scalar):
        return aten.full_like.default, {"self": named["self"], "fill_value": named.get("value", 0)}
    variant = _variant(op)
    renamed = zip(_inputs(op), schema_of(variant).arguments)
    return variant, {new.name: named[old.name] for old, new in renamed if old.name in named}


def _inputs(op: Any) -> list[torch.Argument]:
    return [argument for argument in schema_of(op).arguments if not argument.is_out]


@cache
def _variant(op: Any) -> Any:
    name, namespace = op.overloadpacket.__name__, getattr(torch.ops, op.namespace)
    stem = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    wanted = [str(argument.type) for argument in _inputs(op)]
    # Only ATen promises that `f` and `f_` compute the same.
    for packet in (getattr(namespace, each, None) for each in (stem, f"{stem}_functional") if op.namespace == "aten"):
        for variant in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
            schema = schema_of(variant)
            types = [str(argument.type) for argument in schema.arguments]
            is_factory = len(wanted) < len(schema_of(op).arguments) and "Optional[Device]" in types[len(wanted) :]
            if not schema.is_mutable and (types[: len(wanted)] if is_factory else types) == wanted:
                return variant
    raise Error(f"{op} writes to its operands and has no variant that does not. Use an op that returns its result")


def _without(named: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in named.items() if name not in names}
