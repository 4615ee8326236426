"""Layouts for parameters that no call has used yet, which are too many to keep whole on every rank."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from apir.ir.dims import Dim
from apir.ir.mesh import STAGE_AXIS, Axis, Mesh
from apir.ir.types import TensorType, stage_set

MIN_ELEMENTS = 1024
"""Smaller parameters stay plain."""


def parking_types(mesh: Mesh, parameters: Sequence[Tensor]) -> list[TensorType]:
    """Each goes to the emptiest stage, split along its longest dimension over every axis but `dp`."""
    axes = [Axis(name, size) for name, size in mesh.items() if name not in ("dp", STAGE_AXIS)]
    loads = [0] * mesh.get(STAGE_AXIS, 1)
    types = []
    for parameter in parameters:
        type = TensorType.of(parameter.dtype, parameter.shape)
        if type.numel >= MIN_ELEMENTS:
            longest, stage = max(type.shape), loads.index(min(loads))
            loads[stage] += type.nbytes
            type = type.with_dim(type.shape.index(longest), Dim.split(longest, *axes)).on(
                stage_set([stage], len(loads))
            )
        types.append(type)
    return types
