"""Indexing that repeats each token for its k experts, as views and sums. Those can be sharded along the tokens.

%i = aten.floor_divide %arange {other = 2}            %a = aten.view %x {size = [4, 1, 8]}
%y = aten.index %x, %i : f32[8, 8]            =>      %b = aten.expand %a {size = [4, 2, 8]}
                                                      %y = aten.view %b {size = [8, 8]}
"""

from __future__ import annotations

from apir.analysis.indexing import as_lookup, as_write, is_filled_with, run_length
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.module import Module
from apir.ir.patterns import PatternPass, pattern
from apir.ir.traits import Trait


@pattern("trait.gather(_, _)")
def repeated_rows(builder: Builder, op: Op) -> Value | None:
    """`x[arange(n * k) // k]`"""
    if not (lookup := as_lookup(op)) or not (runs := _runs(lookup.at, lookup.source, op.result)):
        return None
    count, length, *rest = runs
    if length == 1:
        return lookup.source
    copies = builder.aten.expand(builder.aten.view(lookup.source, (count, 1, *rest)), runs)
    return builder.aten.view(copies, op.result.type.shape)


@pattern(
    "aten.index_put(...)", "aten.index_copy(...)", "aten.index_add(...)", "aten.scatter(...)", "aten.scatter_add(...)"
)
def summed_rows(builder: Builder, op: Op) -> Value | None:
    """`x[arange(n * k) // k] += rows`, and `x[arange(n)] = rows`"""
    if not (write := as_write(op)) or not (runs := _runs(write.at, write.target, write.rows)):
        return None
    if not write.adds:
        return write.rows if runs[1] == 1 else None
    total = builder.call("aten.sum.dim_IntList", builder.aten.view(write.rows, runs), (1,), dtype=write.rows.type.dtype)
    return total if is_filled_with(write.target, 0) else builder.aten.add(write.target, total)


def _runs(index: Value, few: Value, many: Value) -> tuple[int, ...] | None:
    """The shape of `many` with one run of rows for each row of `few`, if the index pairs them so."""
    length, (count, *rest) = run_length(index), few.type.shape
    return (count, length, *rest) if length and many.type.shape == (count * length, *rest) else None


class FoldRegularIndexing(PatternPass):
    """In a mixture of experts, write indexing that follows a regular pattern as views and sums."""

    name = "fold-regular-indexing"
    precedes = (facts.LAYOUTS_MATCH,)
    patterns = (repeated_rows, summed_rows)
    changes_layouts = True

    def run(self, module: Module) -> None:
        if any(op.has_trait(Trait.GROUPED) for op in module.entry.ops):
            super().run(module)
