"""Spreading splits through a function, forward and backward, along the labels that its ops share."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Iterable, Mapping
from functools import lru_cache

from apir.analysis.links import opened
from apir.dialect.placement import Layout, Splits, assign, layouts_of
from apir.dialect.ruled import RuledOp
from apir.dialect.signature import Expr, Signature
from apir.ir.dims import Dim
from apir.ir.graph import Op, Value
from apir.ir.mesh import Axis
from apir.ir.sizes import hint

Restriction = Callable[[Value, Dim], Dim | None]
"""What part of a split a value may take on."""


class Graph:
    """The ops that splits pass through, with their signatures."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self.signatures = {
            op: op.definition.signature(op.operand_types, op.attrs, op.site)
            for op in opened(ops)
            if isinstance(op.definition, RuledOp)
        }
        self.ops = list(self.signatures)
        self.around: dict[Value, list[int]] = {}
        for number, op in enumerate(self.ops):
            for value in (*op.operands, *op.results):
                self.around.setdefault(value, []).append(number)


class Flow:
    """A side table of layouts. A layout is only ever refined, so the first split to reach a dimension wins."""

    def __init__(self, graph: Graph, restriction: Restriction = lambda value, dim: dim) -> None:
        self.graph, self._restriction = graph, restriction
        self.layouts: dict[Value, Layout] = {}
        self.splits: dict[Op, Splits] = {}
        self._pending: list[int] = []
        self._tiles: dict[tuple[Value, int], dict[int, Dim]] = {}

    def seed(self, layouts: Mapping[Value, Layout]) -> Flow:
        for value, layout in layouts.items():
            self._set(value, layout)
        return self

    def spread(self) -> Flow:
        while self._pending:
            number = heapq.heappop(self._pending)
            if not self._pending or self._pending[0] != number:
                self._visit(self.graph.ops[number])
        return self

    def layout(self, value: Value) -> Layout:
        return self.layouts.get(value) or value.type.replicated.dims

    def refine(self, value: Value, index: int, offered: Dim) -> None:
        layout = self.layout(value)
        dim = self._restriction(value, offered) if offered != layout[index] else None
        if dim is None or not dim.path_from(layout[index]):
            return
        elsewhere = {axis for position, other in enumerate(layout) if position != index for axis in other.axes}
        if elsewhere.isdisjoint(dim.axes):
            self._set(value, (*layout[:index], dim, *layout[index + 1 :]))

    def _set(self, value: Value, layout: Layout) -> None:
        if any(dim.axes for dim in layout):
            self.layouts[value] = layout
            for number in self.graph.around.get(value, ()):
                heapq.heappush(self._pending, number)

    def _visit(self, op: Op) -> None:
        signature, values = self.graph.signatures[op], (*op.operands, *op.results)
        splits, guessed, layouts = _solve(signature, tuple(map(self.layouts.get, values)))
        self.splits[op] = splits
        for value, exprs, layout in zip(values, signature.tensors, layouts):
            for index, (expr, dim) in enumerate(zip(exprs, layout)):
                if expr.is_sum and guessed.intersection(expr.labels) and not _drops_padding(op):
                    self._tile(value, index, expr, signature, {k: splits[k] for k in splits.keys() - guessed})
                elif dim.axes:
                    self.refine(value, index, dim)

    def _tile(self, value: Value, index: int, expr: Expr, signature: Signature, known: Splits) -> None:
        """Several slices each know one part of a fused dimension. Together they may know all of it."""
        tiles, offset = self._tiles.setdefault((value, index), {}), 0
        for label in expr.labels:
            if label in known:
                tiles[offset] = known[label]
            offset += signature.sizes[label]
        row, end = [], 0
        while end in tiles:
            row.append(tiles[end])
            end += row[-1].size
        if end == offset and (whole := Dim.concat(row)) is not None:
            self.refine(value, index, whole)


def only_axes(layout: Layout, axes: Container[Axis]) -> Layout:
    return tuple(dim.only(axes) or Dim.unsharded(dim.size) for dim in layout)


def _drops_padding(op: Op) -> bool:
    """Whether it slices off a little that nothing else reads, so that any split of that part will do."""
    if op.name != "aten.slice" or len(op.operands[0].uses) > 1:
        return False
    return 2 * hint(op.result.type.numel) > hint(op.operands[0].type.numel)


@lru_cache(maxsize=2**14)
def _solve(signature: Signature, known: tuple[Layout | None, ...]) -> tuple[Splits, frozenset[str], list[Layout]]:
    """An op's splits, the labels among them that were only filled in to complete a sum, and the layouts they give."""
    offers = [
        (e, dim) for exprs, layout in zip(signature.tensors, known) for e, dim in zip(exprs, layout or ()) if dim.axes
    ]
    splits = assign(signature, offers, signature.whole)
    offered = {label for expr, _ in offers for label in expr.labels}
    stand_alone = {label for tensor in signature.tensors for e in tensor if not e.is_sum for label in e.labels}
    layouts = layouts_of(signature, splits)
    assert layouts is not None
    return splits, frozenset(splits.keys() - offered - stand_alone), layouts
