"""Running one op on one rank's shards."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from apir.dialect.aten import AtenOp
from apir.dialect.base import without_layout
from apir.dialect.placement import Placement
from apir.dialect.torch_internals import OpOverload
from apir.ir.definition import Attrs
from apir.ir.mesh import Coordinates

aten = torch.ops.aten


KERNELS: dict[OpOverload, OpOverload] = dict.fromkeys(
    (aten.view.default, aten._unsafe_view.default), aten.reshape.default
)
"""What runs in place of ops that need certain strides. Values have none, so a view may have to copy."""


def kernel(definition: AtenOp) -> OpOverload:
    return KERNELS.get(definition.op, definition.op)


def strides_needed(definition: AtenOp) -> str:
    return definition.rule.strides if definition.rule else "contiguous"


def with_unit_last_stride(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 0 or tensor.stride(-1) == 1 else tensor.contiguous()


def identity(reduction: str, dtype: torch.dtype) -> bool | int | float:
    """What a rank with nothing to reduce contributes."""
    if reduction == "sum":
        return 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return torch.inf if reduction == "min" else -torch.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min


def run_on_shards(
    definition: AtenOp,
    placement: Placement,
    attrs: Attrs,
    operands: Sequence[torch.Tensor],
    coordinates: Coordinates,
    device: torch.device,
) -> list[torch.Tensor]:
    if placement.is_idle(coordinates):
        reduction = placement.signature.reduction
        return [
            torch.full(held.local_shape(coordinates), identity(reduction, held.dtype), dtype=held.dtype, device=device)
            for held in placement.results
        ]
    if (strides := strides_needed(definition)) != "any":
        operands = [with_unit_last_stride(each) if strides == "unit_last" else each.contiguous() for each in operands]
    local = {**without_layout(attrs), **placement.local_attrs(coordinates)}
    args, kwargs = definition.schema.call_arguments(operands, local, device)
    returned = kernel(definition)(*args, **kwargs)
    return definition.returned(placement.operands, attrs, device.type).results_in(returned)
