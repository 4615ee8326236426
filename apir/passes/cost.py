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
    writing = PER_ELEMENT * sum(result.type.numel for result in op.results)
    if not is_product(op):
        return writing
    signature = definition.signature(op.operand_types, op.attrs, op.site)
    # Labels that are never split need not be shared between tensors, so the largest tensor's count stands for them.
    named = math.prod(size for label, size in signature.sizes.items() if not label.startswith("_"))
    unnamed = max(
        math.prod(signature.sizes[label] for expr in tensor for label in expr.labels if label.startswith("_"))
        for tensor in signature.tensors
    )
    return writing + 2 * named * unnamed
