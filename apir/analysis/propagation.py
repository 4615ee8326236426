"""Where a sharding propagates: forward and backward through a function, along the labels of its ops' rules.

The factors that can be sharded, such as the heads inside a projection's columns, are found by propagating a *probe*: an
axis whose size divides no dimension. `8@probe*64` then differs from `512@probe`, so a probe's layout names a factor,
and any real axis can be put in its place.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from functools import lru_cache

from apir.analysis.dependence import flatten_regions
from apir.dialect.base import RuledOp
from apir.dialect.placement import Layout, Splits, assign, layouts_of
from apir.dialect.signature import Expr, Signature
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import Axis
from apir.ir.sizes import hint

Restriction = Callable[[Value, Dim], Dim | None]
"""The part of a dimension's sharding that a value may take on."""


class SignatureGraph:
    """The ops that shardings propagate through, with their signatures."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self.signatures = {
            op: op.definition.signature(op.operand_types, op.attrs, op.site)
            for op in flatten_regions(ops)
            if isinstance(op.definition, RuledOp)
        }
        self.ops = list(self.signatures)
        self.around: dict[Value, list[int]] = {}
        for number, op in enumerate(self.ops):
            for value in (*op.operands, *op.results):
                self.around.setdefault(value, []).append(number)


class Propagation:
    """A side table of layouts. A layout is only ever refined, so the first sharding to reach a dimension wins."""

    def __init__(self, graph: SignatureGraph, restriction: Restriction = lambda value, dim: dim) -> None:
        self.graph, self._restriction = graph, restriction
        self.layouts: dict[Value, Layout] = {}
        self.splits: dict[Op, Splits] = {}
        self._pending: list[int] = []
        self._segments: dict[tuple[Value, int], dict[int, Dim]] = {}

    def seed(self, layouts: Mapping[Value, Layout]) -> Propagation:
        for value, layout in layouts.items():
            self._set(value, layout)
        return self

    def run(self) -> Propagation:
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
                    self._join_segments(value, index, expr, signature, {k: splits[k] for k in splits.keys() - guessed})
                elif dim.axes:
                    self.refine(value, index, dim)

    def _join_segments(self, value: Value, index: int, expr: Expr, signature: Signature, known: Splits) -> None:
        """Several slices each know one part of a fused dimension. Together they may know all of it."""
        segments, offset = self._segments.setdefault((value, index), {}), 0
        for label in expr.labels:
            if label in known:
                segments[offset] = known[label]
            offset += signature.sizes[label]
        parts, end = [], 0
        while end in segments:
            parts.append(segments[end])
            end += parts[-1].size
        if end == offset and (joined := Dim.concat(parts)) is not None:
            self.refine(value, index, joined)


def keeping_annotations(function: Function, annotated: Container[Value]) -> Restriction:
    """Nothing propagates to an annotated value, and to an argument only the axes in its attribute `open`."""
    args = set(function.args)

    def restriction(value: Value, dim: Dim) -> Dim | None:
        if value in args and "open" in value.attrs:
            return dim.only({*value.attrs["open"], *value.type.split_axes})
        return None if value in args or value in annotated else dim

    return restriction


def probe_sizes(function: Function) -> Iterator[int]:
    """The odd primes that divide no dimension."""
    values = (*function.args, *(result for op in function.ops for result in op.results))
    sizes = {hint(size) for held in {value.type for value in values} for size in held.shape} - {0}
    for number in itertools.count(3, 2):
        if all(number % each for each in range(3, number, 2)) and all(size % number for size in sizes):
            yield number


def sharding_regions(
    graph: SignatureGraph, ops: Collection[Op], seeded: Collection[Value], axis: Axis
) -> Iterator[Propagation]:
    """Sharding one factor of one value shards its neighbours too. All that it reaches is a region.

    These are the regions that begin at the `seeded` values around `ops`.
    """
    seen: set[tuple[Value, Layout]] = set()
    values = dict.fromkeys(value for op in ops for value in (*op.operands, *op.results) if value in seeded)
    dimensions = [
        (value, value.type.replicated.with_dim(index, Dim.split(size, axis)).dims)
        for value in values
        for index, size in enumerate(value.type.shape)
        if size > 1
    ]
    for value, seed in (*dimensions, *_hidden_factors(graph, ops, axis)):
        if value in seeded and (value, seed) not in seen:
            region = Propagation(graph).seed({value: seed}).run()
            seen.update(region.layouts.items())
            yield region


def _hidden_factors(graph: SignatureGraph, ops: Iterable[Op], axis: Axis) -> Iterator[tuple[Value, Layout]]:
    """The factors of matmuls that are no dimension of any tensor, such as the groups of a convolution."""
    for op in ops:
        signature = graph.signatures[op]
        alone = {expr.labels[0] for tensor in signature.tensors for expr in tensor if len(expr.labels) == 1}
        hidden = [label for label in signature.sizes if label not in alone | signature.unsplittable]
        for label in hidden if signature.is_contraction else ():
            layouts = layouts_of(signature, {label: Dim.split(signature.sizes[label], axis)}) or ()
            yield from ((value, layout) for value, layout in zip(op.operands, layouts) if any(d.axes for d in layout))


def only_axes(layout: Layout, axes: Container[Axis]) -> Layout:
    return tuple(dim.only(axes) or Dim.unsharded(dim.size) for dim in layout)


def _drops_padding(op: Op) -> bool:
    """Whether it slices off a little that nothing else reads, so that any sharding of that part will do."""
    if op.name != "aten.slice" or len(op.operands[0].uses) > 1:
        return False
    return 2 * hint(op.result.type.numel) > hint(op.operands[0].type.numel)


@lru_cache(maxsize=2**14)
def _solve(signature: Signature, known: tuple[Layout | None, ...]) -> tuple[Splits, frozenset[str], list[Layout]]:
    """An op's splits, the labels among them that were only filled in to complete a sum, and the layouts they give."""
    offers = [
        (e, dim) for exprs, layout in zip(signature.tensors, known) for e, dim in zip(exprs, layout or ()) if dim.axes
    ]
    splits = assign(signature, offers, signature.unsplittable)
    offered = {label for expr, _ in offers for label in expr.labels}
    stand_alone = {label for tensor in signature.tensors for e in tensor if not e.is_sum for label in e.labels}
    layouts = layouts_of(signature, splits)
    assert layouts is not None
    return splits, frozenset(splits.keys() - offered - stand_alone), layouts
