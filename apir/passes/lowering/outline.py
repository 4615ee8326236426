"""Cutting the rows of fusable ops out of a rank's function.

Rows end at matrix products and collectives, so repeated layers give equal ones. A kernel returns no views: those that
later ops need are taken after it, so results share memory exactly where they would without it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from apir.analysis.fusable import is_fusable, is_view, viewed
from apir.codegen.expressions import is_over_microbatches
from apir.codegen.inductor import Fused
from apir.codegen.kernel_source import KernelSource
from apir.ir.builder import Rebuild
from apir.ir.definition import Attrs, OpDef
from apir.ir.graph import Function, Op, Value
from apir.passes.lowering.fuse import DYNAMIC

MAX_OPS = 96
"""In one kernel. Compiling slows down with length, and all operands stay in memory until the kernel ends."""


def with_kernels(function: Function) -> Function:
    if "kernels" not in function.attrs:
        return function
    rebuild = Rebuild(function)
    for row in _rows(function):
        for op in _emit_kernel(rebuild, row):
            _emit(rebuild, op.definition, op.operands, op.attrs, op.results, op)
    return rebuild.finish()


def _rows(function: Function) -> Iterator[list[Op]]:
    """Any other op is a row by itself."""
    totals: set[Value] = set()

    def kind(op: Op) -> Op | bool:
        # What follows from a sum over micro-batches runs only with the last of them.
        if only_last := is_over_microbatches(op) or not totals.isdisjoint(op.operands):
            totals.update(op.results)
        is_empty = any(0 in value.type.shape for value in (*op.operands, *op.results))
        return only_last if (is_fusable(op) or is_view(op)) and not is_empty else op

    for _, ops in itertools.groupby(function.ops, kind):
        while row := list(itertools.islice(ops, MAX_OPS)):
            yield row


def _emit_kernel(rebuild: Rebuild, row: list[Op]) -> list[Op]:
    """Returns the ops that are left to run after it."""
    members, computing = set(row), _linked([op for op in row if not is_view(op)])
    inside = set(computing)
    after = {op for op in row if op not in inside and not is_view(op)}

    def is_needed_after(value: Value) -> bool:
        return any(user in after or user not in members for user in value.uses)

    for op in reversed(list(filter(is_view, row))):
        if any(map(is_needed_after, op.results)):
            after.add(op)
        if any(user in inside for result in op.results for user in result.uses):
            inside.add(op)
    results = [result for op in computing for result in op.results if is_needed_after(result)]
    if not results:
        return row
    is_dynamic = rebuild.old.attrs["kernels"] == DYNAMIC
    source = KernelSource([op for op in row if op in inside], results, is_dynamic)
    attrs = {"source": source.text, "sizes": tuple(source.sizes), "is_dynamic": is_dynamic}
    _emit(rebuild, Fused(), source.operands, attrs, results, computing[0])
    return [op for op in row if op in after]


def _linked(ops: list[Op]) -> list[Op]:
    """Those that feed another, or are fed by one. The rest would gain nothing, and make equal kernels differ."""
    pairs = [(viewed(operand).producer, op) for op in ops for operand in op.operands]
    linked = {op for pair in pairs if pair[0] in ops for op in pair}
    return [op for op in ops if op in linked]


def _emit(
    rebuild: Rebuild, definition: OpDef, operands: Sequence[Value], attrs: Attrs, results: Sequence[Value], like: Op
) -> None:
    types = tuple(result.type for result in results)
    op = Op(definition, [rebuild.values[each] for each in operands], attrs, types, like.location, like.is_backward)
    rebuild.new.insert(op, rebuild.new.terminator)
    rebuild.values.update(zip(results, op.results))
