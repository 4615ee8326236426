"""The gradient of a tensor that was cut into slices, as one `cat`.

%a = aten.slice_backward %dq {start = 0, end = 32}
%b = aten.slice_backward %dk {start = 32, end = 48}      =>      %d = aten.cat %dq, %dk
%d = aten.add %a, %b

That saves the zeros, and lets each slice keep its own split: one slice alone cannot say how the others are split.
"""

from __future__ import annotations

from apir.analysis.dependence import is_tensor_sum, terms_of
from apir.dialect.rules.specs import slice_bounds
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value


def join_slice_gradients(function: Function) -> bool:
    """Returns whether a gradient has got another layout, which leaves the types of later ops out of date."""
    changed = False
    for op in function.walk():
        if is_tensor_sum(op) and op.result.uses and not all(map(is_tensor_sum, op.result.uses)):
            if (joined := _joined(op)) is not op.result:
                op.result.replace_uses_with(joined)
            changed |= joined.type != op.result.type
    return changed


def _joined(total: Op) -> Value:
    terms = terms_of(total.result, unshared=True)
    spans = {term: span for term in terms if terms.count(term) == 1 and (span := _span(term))}
    for dim in {dim for dim, _, _ in spans.values()}:
        row, end = [], 0
        while tile := next((term for term, span in spans.items() if span[:2] == (dim, end)), None):
            row.append(tile)
            end = spans[tile][2]
        if len(row) > 1 and end == total.result.type.shape[dim]:
            builder = Builder.before(total)
            joined = builder.aten.cat([tile.producer.operands[0] for tile in row if tile.producer], dim)
            for term in (term for term in terms if term not in row):
                joined = builder.aten.add(term, joined)
            return joined
    return total.result


def _span(value: Value) -> tuple[int, int, int] | None:
    """The dimension, start and end of the slice that the value is the gradient of."""
    if (op := value.producer) is None or op.name != "aten.slice_backward":
        return None
    given = op.definition.arguments(op.operands, op.attrs)
    dim = given["dim"] % len(value.type.shape)
    start, end = slice_bounds(value.type.shape[dim], given["start"], given["end"])
    return (dim, start, end) if given["step"] == 1 and start < end else None
