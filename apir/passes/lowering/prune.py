"""A rank's backward function for the case that only some outputs get a gradient.

A value that only absent gradients lead to is absent too. Adding an absent value changes nothing, and any other op
that mixes absent and present gradients gets zeros.
"""

from __future__ import annotations

from collections.abc import Set

from apir.dialect.background import Start, Wait, attrs_for_some
from apir.ir.builder import Builder
from apir.ir.definition import Attrs
from apir.ir.graph import Function, Op, Value


def is_absent(attrs: Attrs, present: Set[int]) -> bool:
    """Whether an argument, a result or a received value stems from absent gradients alone."""
    return "tangents" in attrs and present.isdisjoint(attrs["tangents"])


def prune(function: Function, present: Set[int]) -> Function:
    """`present` holds the numbers of the entry function's tangent arguments that are given."""
    pruned = Function(function.name, function.attrs, function.device)
    builder = Builder(pruned)
    values = {a: pruned.add_arg(a.type, a.name, a.attrs) for a in function.args if not is_absent(a.attrs, present)}
    gradients = {arg for arg in values if "tangents" in arg.attrs}
    for op in function.ops:
        if is_absent(op.attrs, present):
            continue
        builder.like(op)
        missing = [operand for operand in op.operands if operand not in values]
        is_gradient = "tangents" in op.attrs or not gradients.isdisjoint(op.operands)
        if missing and isinstance(op.definition, Start | Wait):
            if kept := [index for index, operand in enumerate(op.operands) if operand in values]:
                operands = [values[op.operands[index]] for index in kept]
                made = builder.create(op.definition, operands, attrs_for_some(op.attrs, kept))
                values.update(zip((op.results[index] for index in kept), made.results))
        elif missing and not is_gradient:
            continue
        elif missing and (other := _other_term(op, missing)) is not None:
            values[op.result] = values[other]
        else:
            zeros = {each: builder.aten.full(each.type.shape, 0, dtype=each.type.dtype) for each in missing}
            values |= zeros
            builder.copy(op, values)
            for each in zeros:
                del values[each]
        if is_gradient:
            gradients.update(result for result in op.results if result in values)
    for result, attrs in zip(function.results, function.result_attrs):
        if result in values:
            pruned.add_result(values[result], attrs)
    pruned.erase_dead_ops()
    return pruned


def _other_term(op: Op, missing: list[Value]) -> Value | None:
    if op.name != "aten.add" or op.attrs:
        return None
    return next((each for each in op.operands if each not in missing and each.type == op.result.type), None)
