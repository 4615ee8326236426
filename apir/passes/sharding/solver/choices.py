"""The ways in which one op can run, and what it costs to get a value from one op's way to another's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from apir.dialect.placement import Layout, Splits, axes_in, layouts_of
from apir.dialect.signature import Signature
from apir.ir.dims import Dim
from apir.ir.mesh import MICROBATCH_AXIS, Axis
from apir.ir.sizes import hint

LATENCY = 1024
"""What starting a collective costs, in bytes. It is small, so that it chooses only among plans that send alike."""
OUTER_LINKS = 1.1
"""How much more a byte costs on each axis than on the one inside it."""
CHANGE = 1.25
"""A gather or a scatter also repacks its pieces, so two of them cost more than an all-reduce."""
IMPOSSIBLE = 1e30


class State(NamedTuple):
    """How an op takes an operand, or gives a result."""

    layout: Layout
    partial: frozenset[Axis] = frozenset()
    partial_gradient: frozenset[Axis] = frozenset()
    may_scatter: bool = False
    """Whether a partial sum can go straight to a split. That takes the op that made it: a bias is added to the whole
    sum, and the wish for a split would spread back past an op that only passes the sum on."""


class Choice(NamedTuple):
    states: tuple[State, ...]
    """For the operands, then the results."""
    share: float = 1.0
    """The part of the op's work that the fullest rank does."""
    splits: tuple[tuple[str, Dim], ...] = ()
    passing: frozenset[Axis] = frozenset()


def choices_for(
    signature: Signature, given: Choice, factors: Sequence[Splits], axes: Sequence[Axis], may_pass: bool
) -> tuple[Choice, ...]:
    """Each axis splits one of the factors, or none, or with `may_pass` carries a partial sum through the op."""
    ways: list[tuple[Splits, frozenset[Axis]]] = [(dict(given.splits), given.passing)]
    for axis in axes:
        found = {}
        for splits, passing in ways:
            finer = [each for factor in factors if (each := _with_axis(signature, splits, factor, axis)) is not None]
            options = [(splits, passing), *((each, passing) for each in finer)]
            for way in [*options, (splits, passing | {axis})] if may_pass else options:
                found[frozenset(way[0].items()), way[1]] = way
        ways = list(found.values())
    return tuple(choice for way in ways if (choice := _choice(signature, *way)) is not None)


def _with_axis(signature: Signature, splits: Splits, factor: Splits, axis: Axis) -> Splits | None:
    finer = dict(splits)
    for label, probed in factor.items():
        if (dim := _split_like(splits.get(label) or Dim.unsharded(signature.sizes[label]), probed, axis)) is None:
            return None
        finer[label] = dim
    return finer


@lru_cache(maxsize=2**14)
def _split_like(dim: Dim, probed: Dim, axis: Axis) -> Dim | None:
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


def _choice(signature: Signature, splits: Splits, passing: frozenset[Axis]) -> Choice | None:
    if (layouts := layouts_of(signature, splits)) is None:
        return None
    operands, results = layouts[: len(signature.operands)], layouts[len(signature.operands) :]
    used, kept = frozenset(axes_in(tuple(splits.values()))), frozenset(axes_in(*results))
    states = [State(layout, passing, kept - axes_in(layout)) for layout in operands]
    may_scatter = not passing and not (signature.is_product and signature.expanded.intersection(splits))
    states += [State(layout, passing | (used - axes_in(layout)), may_scatter=may_scatter) for layout in results]
    share = math.prod(held_share((dim,)) for dim in splits.values())
    share = share if signature.is_product else max(map(held_share, results), default=1.0)
    return Choice(tuple(states), share, tuple(splits.items()), passing)


@lru_cache(maxsize=2**14)
def held_share(layout: Layout) -> float:
    """The part of a value that the fullest rank holds, over all its micro-batches."""
    turns = math.prod(axis.size for axis in axes_in(layout) if axis.name == MICROBATCH_AXIS)
    return turns * math.prod(_first_piece(dim) / hint(dim.size) for dim in layout if dim.axes)


def _first_piece(dim: Dim) -> int:
    """From the sizes at hand, so that a symbolic size gets no condition."""
    sizes = [[-(-hint(size) // math.prod(axis.size for axis in axes)) for size, axes in each] for each in dim.segments]
    return sum(map(math.prod, sizes))


@lru_cache(maxsize=2**14)
def place_of(layout: Layout, axis: Axis) -> tuple[int, Dim] | None:
    """Equal for two layouts between which nothing need travel along the axis."""
    return next(((index, dim.only({axis}) or dim) for index, dim in enumerate(layout) if axis in dim.axes), None)


def sending(
    held: Sequence[State], needed: Sequence[State], axes: tuple[Axis, ...], nbytes: int, latency: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of states, the bytes that a rank sends for the value, and for its gradient on the way back."""
    numbers: tuple[dict[State, int], ...] = {}, {}
    pairs = np.ix_(*([own.setdefault(x, len(own)) for x in states] for own, states in zip(numbers, (held, needed))))
    forward, backward = _sending(tuple(numbers[0]), tuple(numbers[1]), axes, nbytes, latency)
    return forward[pairs], backward[pairs]


@lru_cache(maxsize=2**8)
def _sending(
    held: tuple[State, ...], needed: tuple[State, ...], axes: tuple[Axis, ...], nbytes: int, latency: float
) -> tuple[np.ndarray, np.ndarray]:
    shares = [np.array([held_share(state.layout) for state in states], float) for states in (held, needed)]
    piece = nbytes * np.maximum.outer(*shares)
    forward, backward = np.zeros_like(piece), np.zeros_like(piece)
    passes, moves = np.zeros(len(needed), bool), np.zeros_like(piece, bool)
    may_scatter = np.array([state.may_scatter for state in held])[:, None]
    for depth, axis in enumerate(reversed(axes)):
        places: dict[object, int] = {None: 0}
        rows = [
            (places.setdefault(place_of(layout, axis), len(places)), axis in partial, axis in gradient)
            for layout, partial, gradient, _ in (*held, *needed)
        ]
        source, is_partial, takes_partial = np.array(rows[: len(held)]).T[:, :, None]
        target, stays_partial, gives_partial = np.array(rows[len(held) :]).T[:, None, :]
        once = piece * (axis.size - 1) / axis.size * OUTER_LINKS**depth
        for total, trips in (
            (forward, _trips(source, target, is_partial > stays_partial, may_scatter)),
            (backward, _trips(target, source, gives_partial > takes_partial, False)),
        ):
            total += trips * once + latency * (trips > 0)
        forward += IMPOSSIBLE * (stays_partial > is_partial)
        passes, moves = passes | (stays_partial[0] > 0), moves | (source != target)
    # A change of layout is made by an annotation, and that completes every sum.
    return forward + IMPOSSIBLE * (passes & moves), backward


def _trips(source: np.ndarray, target: np.ndarray, reduces: np.ndarray, may_scatter: np.ndarray | bool) -> np.ndarray:
    """An all-reduce sends a piece twice; a scatter, a gather and an all-to-all once; and a slice not at all."""
    reducing = np.where(may_scatter & (target != 0), CHANGE, 2)
    return np.where(reduces, reducing, CHANGE * ((source != target) & (source != 0)))
