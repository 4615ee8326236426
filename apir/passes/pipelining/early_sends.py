"""Within one backward step, hand the gradient to the stage before as soon as it can be had.

%dw = aten.mm %g, %x                          %dx = aten.mm %g, %w
%dx = aten.mm %g, %w                  =>      pipe.send %dx {to = 0}
pipe.send %dx {to = 0}                        %dw = aten.mm %g, %x

The stage holds its activations' gradients a little longer. Under 1F1B it has room, as the first stage holds more.
"""

from __future__ import annotations

from apir.cost.flops import is_product
from apir.dialect.pipe import Receive, Send
from apir.ir.graph import Function, Op


def send_early(function: Function) -> None:
    """Products that no other stage waits for move behind the last send, with all that follows from them."""
    ops = function.ops
    last = max((index for index, op in enumerate(ops) if isinstance(op.definition, Send)), default=0)
    awaited: set[Op | None] = set()
    for op in reversed(ops[: last + 1]):
        if op in awaited or isinstance(op.definition, Send | Receive) or "stages" in op.attrs:
            awaited.update((op, *(operand.producer for operand in op.operands)))
    late: set[Op | None] = set()
    for op in ops[:last]:
        if op not in awaited and (is_product(op) or any(operand.producer in late for operand in op.operands)):
            late.add(op)
            function.move(op, before=ops[last + 1] if last + 1 < len(ops) else function.terminator)
