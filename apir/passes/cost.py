"""Rough costs, in floating-point operations, for choosing between plans."""

import math

from apir.dialect.aten import AtenOp
from apir.ir.graph import Op

PER_ELEMENT = 10
"""Writing one element of an op that is bound by memory."""
PER_WEIGHT = 50
"""Updating one weight, against a forward pass that is a third of the step."""
PER_BYTE_SENT = 50


def is_product(op: Op) -> bool:
    return isinstance(op.definition, AtenOp) and op.definition.rule is not None and op.definition.rule.is_product


def work(op: Op) -> int:
    """For the whole op, however it is split."""
    definition = op.definition
    if not isinstance(definition, AtenOp) or definition.may_alias:
        return 0
    return PER_ELEMENT * sum(result.type.numel for result in op.results) + 2 * multiplications(op)


def multiplications(op: Op) -> int:
    """Those of a product; 0 for any other op."""
    if not isinstance(op.definition, AtenOp) or not is_product(op):
        return 0
    signature = op.definition.signature(op.operand_types, op.attrs, op.site)
    counted = {label: size for label, size in signature.sizes.items() if label not in signature.picked}
    split = math.prod(size for label, size in counted.items() if not label.startswith("_"))
    whole = math.prod(size for label, size in counted.items() if label.startswith("_") and not label.endswith("_"))
    # Dimensions that a rule calls just `_` are not shared between tensors, so the largest tensor's stand for them.
    largest = max(
        math.prod(counted.get(label, 1) for expr in tensor for label in expr.labels if label.startswith("_"))
        for tensor in signature.tensors
    )
    return split * max(whole, largest)
