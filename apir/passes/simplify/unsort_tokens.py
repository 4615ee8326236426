"""Undo the sort by expert, which needs all tokens in one place. Grouped ops take their rows in any order.

%e, %p = aten.sort %ids
%r = aten.index %x, %p
%g = aten.bucketize (arange, cumsum(histc(%e)))      =>      %y = apir.grouped_mm %x, %w, %ids, %held
%s = apir.grouped_mm %r, %w, %g, %held
%y = aten.index_copy %zeros, %p, %s

Each value in sorted order gets a counterpart in token order. If every use outside the sorted order undoes the sort, or
sums over all rows, the counterparts replace them. Otherwise nothing changes. Afterwards no op mixes tokens, so the
batch and its micro-batches are sharded there as they are anywhere else.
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
from apir.ir import facts
from apir.ir.builder import Builder, reinfer_types
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait
from apir.ir.types import TensorType


class UnsortTokens(Pass):
    """In a mixture of experts, remove the sort of the tokens by expert."""

    name = "unsort-tokens"
    precedes = (facts.LAYOUTS_MATCH,)

    def run(self, module: Module) -> None:
        function = module.entry
        if not (groups := _distinct_groups(function)):
            return
        has_changed_layouts = False
        for op in function.ops:
            if op.name == "aten.sort" and (found := _groups_sorted_by(op, groups)):
                has_changed_layouts |= _Unsorting(op, found).run()
        function.erase_dead_ops()
        if has_changed_layouts:
            module.entry = reinfer_types(function)


def _groups_sorted_by(sort: Op, groups: list[Op]) -> Value | None:
    """Of the results of `groups`, the one that provably equals the sorted ids."""
    ids = sort.operands[0]
    if len(ids.type.shape) != 1 or arguments(sort)["descending"]:
        return None
    aliases = _aliases(sort)
    for op in groups:
        ends = op.operands[1]
        if counted_ids(ends) in aliases and op.result.type.shape == ids.type.shape and is_below(ids, ends.type.numel):
            return op.result
    return None


def _distinct_groups(function: Function) -> list[Op]:
    """The ops that give each row its group from where the groups end. Those with the same ends become one."""
    first: dict[tuple[Value, TensorType], Op] = {}
    found = (produced_by(op.operands[-2], "aten.bucketize") for op in function.ops if op.has_trait(Trait.GROUPED))
    ends = {op.operands[-1] for op in found if op is not None}
    for op in (op for op in function.ops if op.name == "aten.bucketize" and op.operands[-1] in ends):
        if len(op.operands) == 2 and is_arange(op.operands[0]) and op.attrs.get("right"):
            earlier = first.setdefault((op.operands[1], op.result.type.replicated), op)
            if earlier is not op:
                op.result.replace_uses_with(earlier.result)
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
        self.unsorted = {ordered: ids, groups: wide, self.order: builder.aten.arange(ids.type.shape[0])}
        """`value == unsorted[value][order]`"""
        self.inverses: set[Value] = set()
        self.replacements: dict[Value, Value] = {}

    def run(self) -> bool:
        """Returns whether a replacement has another layout, which leaves the types of later ops out of date."""
        pending = [(user.order, id(user), user) for value in self.unsorted for user in value.uses]
        heapq.heapify(pending)
        seen: set[Op] = set()
        while pending:
            if (op := heapq.heappop(pending)[2]) not in seen:
                seen.add(op)
                if not op.results or not self._follow(op):
                    return False
                for result in (each for each in op.results if each in self.unsorted or each in self.inverses):
                    for user in result.uses:
                        heapq.heappush(pending, (user.order, id(user), user))
        for old, new in reversed(self.replacements.items()):
            old.replace_uses_with(new)
        return any(old.type != new.type for old, new in self.replacements.items())

    def _follow(self, op: Op) -> bool:
        """False if the op depends on the sorted order."""
        unsorted, lookup, write = self.unsorted, as_lookup(op), as_write(op)
        if not self.inverses.isdisjoint(op.operands):
            if lookup and lookup.source in unsorted:
                self.replacements[op.result] = unsorted[lookup.source]
                return True
            if write and write.rows not in unsorted.keys() | self.inverses and is_filled_with(write.target, 0):
                unsorted[op.result] = write.rows
                return write.rows.type.replicated == op.result.type.replicated
            return False
        if op.name == "aten.sort" and op.operands[0] is self.order and not arguments(op)["descending"]:
            self.inverses.add(op.results[1])
            return not op.results[0].uses
        if write and write.at in unsorted:
            is_in_order = run_length(unsorted[write.at]) == 1
            is_permutation = is_in_order and write.target.type.replicated == write.rows.type.replicated
            if is_permutation and not write.adds and is_arange(write.rows):
                self.inverses.add(op.result)
                return True
            is_free = (write.adds or is_permutation) and write.target not in unsorted
            return is_free and self._copy(op, [write.at, write.rows], [])
        rows = as_rowwise(op, next(operand for operand in op.operands if operand in unsorted))
        return rows is not None and self._copy(op, rows.operands, rows.results)

    def _copy(self, op: Op, by_row: list[Value], results_by_row: list[Value]) -> bool:
        if any((each in self.unsorted) != (each in by_row) and not _has_equal_rows(each) for each in op.operands):
            return False
        operands = [self.unsorted.get(each, each) for each in op.operands]
        made = Builder.before(op).create(op.definition, operands, op.attrs)
        for old, new in zip(op.results, made.results):
            (self.unsorted if old in results_by_row else self.replacements)[old] = new
        return True


def _has_equal_rows(value: Value) -> bool:
    if op := produced_by(value, "aten.expand"):
        source = op.operands[0].type.shape
        return len(source) < len(value.type.shape) or source[0] == 1
    return produced_by(value, "aten.full") is not None
