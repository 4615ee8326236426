"""Rough costs, in floating-point operations, for choosing between plans."""

from apir.cost.kernels import is_product, multiplications
from apir.dialect.aten import AtenOp
from apir.dialect.experts import unwrapped
from apir.ir.graph import Op
from apir.ir.sizes import hint

__all__ = ["is_product", "multiplications", "work"]

PER_ELEMENT = 10
"""Writing one element of an op that is bound by memory."""
PER_WEIGHT = 50
"""Updating one weight, against a forward pass that is a third of the step."""
PER_BYTE_SENT = 50


def work(op: Op) -> int:
    """For the whole op, however it is split. Of a branch, the dearer side counts, and of a loop, one trip."""
    definition = unwrapped(op)[0]
    if definition.regions:
        return max(sum(map(work, region.ops)) for region in op.regions)
    if not isinstance(definition, AtenOp) or definition.may_alias:
        return 0
    return PER_ELEMENT * sum(hint(result.type.numel) for result in op.results) + 2 * multiplications(op)
