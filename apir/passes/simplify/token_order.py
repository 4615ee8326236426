"""The canonical form of a mixture of experts: grouped ops on rows in the order of their tokens.

In that form no op mixes tokens, so the batch and its micro-batches are split there as they are anywhere else.
"""

from apir.dialect.rules.grouped import GROUPED
from apir.ir.builder import Rebuild
from apir.ir.graph import Function
from apir.passes.simplify.picked import group_picked_weights
from apir.passes.simplify.unsort import unsort_tokens


def in_token_order(function: Function) -> Function:
    unsort_tokens(function)
    group_picked_weights(function)
    if not any(op.name in GROUPED for op in function.ops):
        return function
    function.erase_dead_ops()
    # Where arguments are split already, the new values are split in other ways than those that they replace.
    rebuild = Rebuild(function)
    for op in function.ops:
        rebuild.copy(op)
    return rebuild.finish()
