"""Which values differ between micro-batches, and which ops need more than one micro-batch."""

from __future__ import annotations

from apir.analysis.propagation import only_axes
from apir.analysis.routes import route
from apir.dialect.placement import Layout, axes_in
from apir.ir.graph import Op
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS
from apir.ir.traits import Trait
from apir.ir.types import TensorType


def is_per_microbatch(held: TensorType) -> bool:
    """Whether each micro-batch has its own shard or partial sum."""
    return any(axis.name == MICROBATCH_AXIS for axis in held.axes)


def without_microbatches(layout: Layout) -> Layout:
    return only_axes(layout, [axis for axis in axes_in(layout) if axis.name != MICROBATCH_AXIS])


def crosses_microbatches(source: TensorType, target: TensorType) -> bool:
    """Whether this resharding has to wait for all micro-batches."""
    return any(hop.communicates and hop.axis == MICROBATCH_AXIS for hop in route(source, target))


def is_local_to_microbatch(op: Op) -> bool:
    """Whether the op takes nothing from another stage or another micro-batch, so that it can be run again."""
    if not op.has_trait(Trait.RESHARD):
        return True
    hops = route(op.operands[0].type, op.result.type)
    return not any(hop.communicates and hop.axis in (MICROBATCH_AXIS, STAGE_AXIS) for hop in hops)
