"""The factors on which each op can be split, such as the heads inside a projection's columns.

They are found by spreading a *probe*: an axis whose size divides no dimension. `8@probe*64` then stays apart from
`512@probe`, so a probe's layout names a factor, and any real axis can be put in its place.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from apir.analysis.propagation import Flow, Graph
from apir.dialect.placement import Layout, layouts_of
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import Axis
from apir.ir.sizes import hint


def probe_sizes(function: Function) -> Iterator[int]:
    """The odd primes that divide no dimension."""
    values = (*function.args, *(result for op in function.ops for result in op.results))
    sizes = {hint(size) for held in {value.type for value in values} for size in held.shape} - {0}
    for number in itertools.count(3, 2):
        if all(number % each for each in range(3, number, 2)) and all(size % number for size in sizes):
            yield number


def regions(graph: Graph, ops: Collection[Op], seeded: Collection[Value], axis: Axis) -> Iterator[Flow]:
    """Splitting one factor of one value forces splits on its neighbours; that reach is a region.

    These are the regions that begin at the `seeded` values around `ops`.
    """
    seen: set[tuple[Value, Layout]] = set()
    values = dict.fromkeys(value for op in ops for value in (*op.operands, *op.results) if value in seeded)
    for value, seed in (*_dimensions(values, axis), *_factors_of_products(graph, ops, axis)):
        if value in seeded and (value, seed) not in seen:
            region = Flow(graph).seed({value: seed}).spread()
            seen.update(region.layouts.items())
            yield region


def _dimensions(values: Iterable[Value], axis: Axis) -> Iterator[tuple[Value, Layout]]:
    for value in values:
        for index, size in enumerate(value.type.shape):
            if size > 1:
                yield value, value.type.replicated.with_dim(index, Dim.split(size, axis)).dims


def _factors_of_products(graph: Graph, ops: Iterable[Op], axis: Axis) -> Iterator[tuple[Value, Layout]]:
    """Those that are no dimension of any tensor, such as the groups of a convolution."""
    for op in ops:
        signature = graph.signatures[op]
        alone = {expr.labels[0] for tensor in signature.tensors for expr in tensor if len(expr.labels) == 1}
        hidden = [label for label in signature.sizes if label not in alone | signature.whole]
        for label in hidden if signature.is_product else ():
            layouts = layouts_of(signature, {label: Dim.split(signature.sizes[label], axis)}) or ()
            yield from ((value, layout) for value, layout in zip(op.operands, layouts) if any(d.axes for d in layout))


@lru_cache(maxsize=2**14)
def split_like(dim: Dim, probed: Dim, axis: Axis) -> Dim | None:
    """`dim`, split further by `axis` on the factor that the probe splits. None if that cuts across another split."""
    segments = dim.cut([Dim((segment,)).size for segment in probed.segments])
    finer = []
    for whole, segment in zip(segments or (), probed.segments):
        parts = whole.factorize([factor.size for factor in segment])
        index = next(index for index, factor in enumerate(segment) if factor.axes)
        if parts is None or parts[index] != Dim.split(parts[index].size, *parts[index].axes):
            return None
        parts[index] = Dim.split(parts[index].size, *parts[index].axes, axis)
        if (joined := Dim.product(parts)) is None:
            return None
        finer.append(joined)
    return Dim.concat(finer) if finer else None
