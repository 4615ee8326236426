"""Undo the sort by expert, which needs all tokens in one place. Grouped ops take their rows in any order.

%e, %p = aten.sort %ids
%r = aten.index %x, %p
%g = aten.bucketize (arange, cumsum(histc(%e)))      =>      %y = apir.grouped_mm %x, %w, %ids, %held
%s = apir.grouped_mm %r, %w, %g, %held
%y = aten.index_copy %zeros, %p, %s

Each value in sorted order gets a twin in the order of the tokens. If every way out of the sorted order undoes it, or
is a sum over all rows, the twins replace them. Otherwise nothing changes.
"""

from __future__ import annotations

import heapq

import torch

from apir.analysis.indexing import (
    arguments,
    as_lookup,
    as_rowwise,
    as_write,
    counted_ids,
    is_arange,
    is_below,
    is_filled_with,
    produced_by,
    run_length,
    same_elements,
)
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value
from apir.ir.types import TensorType


def unsort_tokens(function: Function) -> None:
    groups = _distinct_groups(function)
    for op in function.ops if groups else ():
        if op.name == "aten.sort" and len(op.results[0].type.shape) == 1 and not arguments(op)["descending"]:
            aliases = _aliases(op)
            for found in (each for each in groups if counted_ids(each.operands[1]) in aliases):
                ids, experts = op.operands[0], found.operands[1].type.numel
                if found.result.type.shape == ids.type.shape and is_below(ids, experts):
                    _Unsorting(op, found.result).run()
                    break
    if groups:
        function.erase_dead_ops()
        _simplify_regular_indexing(function)


def _distinct_groups(function: Function) -> list[Op]:
    """The ops that give each row its group from where the groups end. Products with the same ends then share one."""
    first: dict[tuple[Value, TensorType], Op] = {}
    for product in (op for op in function.ops if op.name in ("apir.grouped_mm", "apir.grouped_outer")):
        op = produced_by(product.operands[-2], "aten.bucketize")
        if op is not None and len(op.operands) == 2 and is_arange(op.operands[0]) and op.attrs.get("right"):
            earlier = first.setdefault((op.operands[1], op.result.type.replicated), op)
            product.set_operand(len(product.operands) - 2, earlier.result)
    if first:
        function.erase_dead_ops()
    return list(first.values())


def _aliases(sort: Op) -> set[Value]:
    """The values with the same ids in some order."""
    ids, (ordered, order) = same_elements(sort.operands[0]), sort.results
    lookups = {user.results[0]: as_lookup(user) for user in order.uses if user.results}
    return {ids, ordered, *(value for value, found in lookups.items() if found and same_elements(found.source) is ids)}


class _Unsorting:
    def __init__(self, sort: Op, groups: Value) -> None:
        ids, (ordered, self.order) = sort.operands[0], sort.results
        builder = Builder.before(sort)
        wide = ids if ids.type.dtype == torch.int64 else builder.aten._to_copy(ids, dtype=torch.int64)
        self.twins = {ordered: ids, groups: wide, self.order: builder.aten.arange(ids.type.shape[0])}
        """`value == twins[value][order]`"""
        self.inverses: set[Value] = set()
        self.replacements: dict[Value, Value] = {}

    def run(self) -> None:
        pending = [(user.order, id(user), user) for value in self.twins for user in value.uses]
        heapq.heapify(pending)
        seen: set[Op] = set()
        while pending:
            if (op := heapq.heappop(pending)[2]) not in seen:
                seen.add(op)
                if not op.results or not self._follow(op):
                    return
                for result in (each for each in op.results if each in self.twins or each in self.inverses):
                    for user in result.uses:
                        heapq.heappush(pending, (user.order, id(user), user))
        for old, new in reversed(self.replacements.items()):
            old.replace_uses_with(new)

    def _follow(self, op: Op) -> bool:
        """False if the op depends on the sorted order."""
        twins, lookup, write = self.twins, as_lookup(op), as_write(op)
        if not self.inverses.isdisjoint(op.operands):
            if lookup and lookup.source in twins:
                self.replacements[op.result] = twins[lookup.source]
                return True
            if write and write.rows not in twins.keys() | self.inverses and is_filled_with(write.target, 0):
                twins[op.result] = write.rows
                return write.rows.type.replicated == op.result.type.replicated
            return False
        if op.name == "aten.sort" and op.operands[0] is self.order and not arguments(op)["descending"]:
            self.inverses.add(op.results[1])
            return not op.results[0].uses
        if write and write.at in twins:
            is_permutation = (
                run_length(twins[write.at]) == 1 and write.target.type.replicated == write.rows.type.replicated
            )
            if is_permutation and not write.adds and is_arange(write.rows):
                self.inverses.add(op.result)
                return True
            is_free = (write.adds or is_permutation) and write.target not in twins
            return is_free and self._copy(op, [write.at, write.rows], [])
        rows = as_rowwise(op, next(operand for operand in op.operands if operand in twins))
        return rows is not None and self._copy(op, rows.operands, rows.results)

    def _copy(self, op: Op, by_row: list[Value], results_by_row: list[Value]) -> bool:
        if any((each in self.twins) != (each in by_row) and not _has_equal_rows(each) for each in op.operands):
            return False
        made = Builder.before(op).create(op.definition, [self.twins.get(each, each) for each in op.operands], op.attrs)
        for old, new in zip(op.results, made.results):
            (self.twins if old in results_by_row else self.replacements)[old] = new
        return True


def _has_equal_rows(value: Value) -> bool:
    if op := produced_by(value, "aten.expand"):
        source = op.operands[0].type.shape
        return len(source) < len(value.type.shape) or source[0] == 1
    return produced_by(value, "aten.full") is not None


def _simplify_regular_indexing(function: Function) -> None:
    """`x[arange(n * k) // k]` repeats each row, and its gradient adds up runs of rows. Neither mixes tokens."""
    for op in function.ops:
        builder = Builder.before(op)
        if (lookup := as_lookup(op)) and (runs := _runs(lookup.at, lookup.source, op.result)):
            new, (count, length, *rest) = lookup.source, runs
            if length > 1:
                copies = builder.aten.expand(builder.aten.view(new, (count, 1, *rest)), runs)
                new = builder.aten.view(copies, op.result.type.shape)
            op.result.replace_uses_with(new)
        elif (write := as_write(op)) and (runs := _runs(write.at, write.target, write.rows)):
            if not write.adds and runs[1] == 1:
                op.result.replace_uses_with(write.rows)
            elif write.adds:
                new = builder.aten.view(write.rows, runs)
                new = builder.call("aten.sum.dim_IntList", new, (1,), dtype=new.type.dtype)
                is_all = is_filled_with(write.target, 0)
                op.result.replace_uses_with(new if is_all else builder.aten.add(write.target, new))


def _runs(index: Value, few: Value, many: Value) -> tuple[int, ...] | None:
    """The shape of `many` with one run of rows for each row of `few`, if the index pairs them so."""
    length, (count, *rest) = run_length(index), few.type.shape
    return (count, length, *rest) if length and many.type.shape == (count * length, *rest) else None
