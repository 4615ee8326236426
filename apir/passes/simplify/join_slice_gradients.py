"""The gradient of a tensor that was cut into slices, as one `cat`.

%a = aten.slice_backward %dq {start = 0, end = 32}
%b = aten.slice_backward %dk {start = 32, end = 48}      =>      %d = aten.cat %dq, %dk
%d = aten.add %a, %b

That saves the zeros, and lets each slice keep its sharding: one slice alone cannot say how the others are sharded.
"""

from __future__ import annotations

from apir.analysis.dependence import is_tensor_sum, terms_of
from apir.dialect.rules.helpers import slice_bounds
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.patterns import PatternPass, pattern


@pattern("aten.add.Tensor(_, _)")
def sum_of_adjacent_slices(builder: Builder, op: Op) -> Value | None:
    """It matches at the root of a tree of sums, which may have other terms too."""
    if not is_tensor_sum(op) or all(map(is_tensor_sum, op.result.uses)):
        return None
    terms = terms_of(op.result, unshared=True)
    spans = {term: span for term in terms if terms.count(term) == 1 and (span := _span(term))}
    for dim in {dim for dim, _, _ in spans.values()}:
        adjacent, end = [], 0
        while following := next((term for term, span in spans.items() if span[:2] == (dim, end)), None):
            adjacent.append(following)
            end = spans[following][2]
        if len(adjacent) > 1 and end == op.result.type.shape[dim]:
            joined = builder.aten.cat([term.producer.operands[0] for term in adjacent if term.producer], dim)
            for term in (term for term in terms if term not in adjacent):
                joined = builder.aten.add(term, joined)
            return joined
    return None


def _span(value: Value) -> tuple[int, int, int] | None:
    """The dimension, start and end of the slice that the value is the gradient of."""
    if (op := value.producer) is None or op.name != "aten.slice_backward":
        return None
    given = op.definition.arguments(op.operands, op.attrs)
    dim = given["dim"] % len(value.type.shape)
    start, end = slice_bounds(value.type.shape[dim], given["start"], given["end"])
    return (dim, start, end) if given["step"] == 1 and start < end else None


class JoinSliceGradients(PatternPass):
    """Concatenate the gradients of slices that cover a tensor, in place of padding and adding them."""

    name = "join-slice-gradients"
    precedes = (facts.LAYOUTS_MATCH,)
    patterns = (sum_of_adjacent_slices,)
    changes_layouts = True
