"""The optimization problem for free axes: the ways in which each op can run, and what resharding between them costs.

Forward and backward are each a sum of cost tables, with a variable for each op and each parameter. The ops of repeated
layers share their variables, so depth adds to the tables' weights and not to their number.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from apir.analysis.layers import first_alike
from apir.cost.collectives import (
    COLLECTIVE_LATENCY_BYTES,
    OUTER_AXIS_FACTOR,
    PER_BYTE_SENT,
    REPACKING_FACTOR,
    bytes_sent,
)
from apir.cost.ops import PER_WEIGHT, relative_cost
from apir.dialect.experts import computes
from apir.dialect.placement import Layout, Splits, axes_in, layouts_of
from apir.dialect.signature import Signature
from apir.ir.dims import Dim
from apir.ir.graph import Op, Value
from apir.ir.mesh import MICROBATCH_AXIS, Axis
from apir.ir.sizes import hint
from apir.ir.traits import Trait
from apir.passes.sharding.elimination import Term, minimize

SMALLEST_SHARDED_MATMUL = 0.01
"""However small the model, the user gave the axes: a matmul with this share of the work must be split over them."""
UNEVENNESS = 1.5
"""How much more of such a matmul a rank may do than under the most even split."""
OTHER_WORK = 1e-6
"""The weight of work other than matmuls. It settles ties, and is no reason for two collectives in place of one."""
GATHERING_WEIGHTS = 4
"""A weight that is gathered for use is kept in full until backward. `fsdp` does that better."""
IMPOSSIBLE = 1e30


class ValueState(NamedTuple):
    """How an op takes an operand, or gives a result."""

    layout: Layout
    partial: frozenset[Axis] = frozenset()
    partial_gradient: frozenset[Axis] = frozenset()
    may_scatter: bool = False
    """Whether a partial sum can go straight to a split. That takes the op that made it: a bias is added to the full
    sum, and the desired sharding would propagate back past an op that only passes the sum on."""


class OpChoice(NamedTuple):
    states: tuple[ValueState, ...]
    """For the operands, then the results."""
    share: float = 1.0
    """The part of the op's work that the fullest rank does."""
    splits: tuple[tuple[str, Dim], ...] = ()
    passing: frozenset[Axis] = frozenset()


def choices_for(
    signature: Signature, given: OpChoice, factors: Sequence[Splits], axes: Sequence[Axis], may_pass: bool
) -> tuple[OpChoice, ...]:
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
    for full, segment in zip(segments or (), probed.segments):
        parts = full.factorize([factor.size for factor in segment])
        index = next(index for index, factor in enumerate(segment) if factor.axes)
        if parts is None or parts[index] != Dim.split(parts[index].size, *parts[index].axes):
            return None
        parts[index] = Dim.split(parts[index].size, *parts[index].axes, axis)
        if (joined := Dim.product(parts)) is None:
            return None
        finer.append(joined)
    return Dim.concat(finer) if finer else None


def _choice(signature: Signature, splits: Splits, passing: frozenset[Axis]) -> OpChoice | None:
    if (layouts := layouts_of(signature, splits)) is None:
        return None
    operands, results = layouts[: len(signature.operands)], layouts[len(signature.operands) :]
    used, kept = frozenset(axes_in(tuple(splits.values()))), frozenset(axes_in(*results))
    states = [ValueState(layout, passing, kept - axes_in(layout)) for layout in operands]
    may_scatter = not passing and not (signature.is_contraction and signature.expanded.intersection(splits))
    states += [ValueState(layout, passing | (used - axes_in(layout)), may_scatter=may_scatter) for layout in results]
    share = math.prod(held_share((dim,)) for dim in splits.values())
    share = share if signature.is_contraction else max(map(held_share, results), default=1.0)
    return OpChoice(tuple(states), share, tuple(splits.items()), passing)


@lru_cache(maxsize=2**14)
def held_share(layout: Layout) -> float:
    """The part of a value that the fullest rank holds, over all its micro-batches."""
    turns = math.prod(axis.size for axis in axes_in(layout) if axis.name == MICROBATCH_AXIS)
    return turns * math.prod(_largest_shard(dim) / hint(dim.size) for dim in layout if dim.axes)


def _largest_shard(dim: Dim) -> int:
    """From the sizes at hand, so that a dynamic size gets no guard."""
    sizes = [[-(-hint(size) // math.prod(axis.size for axis in axes)) for size, axes in each] for each in dim.segments]
    return sum(map(math.prod, sizes))


@lru_cache(maxsize=2**14)
def place_of(layout: Layout, axis: Axis) -> tuple[int, Dim] | None:
    """Equal for two layouts between which nothing need travel along the axis."""
    return next(((index, dim.only({axis}) or dim) for index, dim in enumerate(layout) if axis in dim.axes), None)


def _resharding_costs(
    held: Sequence[ValueState], needed: Sequence[ValueState], axes: tuple[Axis, ...], nbytes: int, latency: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of states, the bytes that a rank sends for the value, and for its gradient on the way back."""
    numbers: tuple[dict[ValueState, int], ...] = {}, {}
    pairs = np.ix_(*([own.setdefault(x, len(own)) for x in states] for own, states in zip(numbers, (held, needed))))
    forward, backward = _distinct_resharding_costs(tuple(numbers[0]), tuple(numbers[1]), axes, nbytes, latency)
    return forward[pairs], backward[pairs]


@lru_cache(maxsize=2**8)
def _distinct_resharding_costs(
    held: tuple[ValueState, ...], needed: tuple[ValueState, ...], axes: tuple[Axis, ...], nbytes: int, latency: float
) -> tuple[np.ndarray, np.ndarray]:
    shares = [np.array([held_share(state.layout) for state in states], float) for states in (held, needed)]
    shard = nbytes * np.maximum.outer(*shares)
    forward, backward = np.zeros_like(shard), np.zeros_like(shard)
    passes, moves = np.zeros(len(needed), bool), np.zeros_like(shard, bool)
    may_scatter = np.array([state.may_scatter for state in held])[:, None]
    for depth, axis in enumerate(reversed(axes)):
        places: dict[object, int] = {None: 0}
        rows = [
            (places.setdefault(place_of(layout, axis), len(places)), axis in partial, axis in gradient)
            for layout, partial, gradient, _ in (*held, *needed)
        ]
        source, is_partial, takes_partial = np.array(rows[: len(held)]).T[:, :, None]
        target, stays_partial, gives_partial = np.array(rows[len(held) :]).T[:, None, :]
        once = bytes_sent("all_gather", shard, axis.size) * OUTER_AXIS_FACTOR**depth
        for total, times in (
            (forward, _times_sent(source, target, is_partial > stays_partial, may_scatter)),
            (backward, _times_sent(target, source, gives_partial > takes_partial, False)),
        ):
            total += times * once + latency * (times > 0)
        forward += IMPOSSIBLE * (stays_partial > is_partial)
        passes, moves = passes | (stays_partial[0] > 0), moves | (source != target)
    # A change of layout is made by an annotation, and that completes every sum.
    return forward + IMPOSSIBLE * (passes & moves), backward


def _times_sent(
    source: np.ndarray, target: np.ndarray, reduces: np.ndarray, may_scatter: np.ndarray | bool
) -> np.ndarray:
    """An all-reduce sends a shard twice; a scatter, a gather and an all-to-all once; and a slice not at all."""
    reducing = np.where(may_scatter & (target != 0), REPACKING_FACTOR, 2)
    return np.where(reduces, reducing, REPACKING_FACTOR * ((source != target) & (source != 0)))


@dataclass
class Givens:
    """What is settled before a direction is solved."""

    axes: tuple[Axis, ...]
    """All those that can cost bytes, outermost first."""
    weights: set[Value]
    trained: set[Value]
    """The values that get a gradient. Solving forward counts its cost, so that the layouts are fit for training."""
    available: dict[Value, tuple[ValueState, ...]]
    """The states in which a value exists already."""
    unplaced: dict[Value, ValueState]
    """The parameters to choose for, with their states so far."""
    returned: dict[Value, ValueState | None]
    """The state that a result must come to; None for any that is not partial."""


class _End(NamedTuple):
    """One side of an edge: a variable, and the value's state under each of its choices."""

    variable: int
    states: tuple[ValueState, ...]


class Problem:
    def __init__(self, choices: Mapping[Op, tuple[OpChoice, ...]], givens: Givens) -> None:
        self.givens, self.sizes, self.terms = givens, list[int](), list[Term]()
        ops = list(choices)
        self._firsts = {op: ops[first] for op, first in zip(ops, first_alike([self._kind(op, choices) for op in ops]))}
        counts = Counter(self._firsts.values())
        matmul_work = sum(relative_cost(op) * count for op, count in counts.items() if computes(op, Trait.CONTRACTION))
        self._variables: dict[Op, int] = {}
        self._choices: dict[Op, Sequence[OpChoice]] = {}
        for op, count in counts.items():
            self._add_op(op, choices[op], count, matmul_work)

        self._parameters: dict[Value, _End] = {}
        self._shared: dict[Hashable, _End] = {}
        self._edges: dict[Hashable, tuple[_End, _End, Value]] = {}
        self._weights = Counter[Hashable]()
        self._tables: dict[Hashable, np.ndarray] = {}
        users: dict[Value, list[tuple[Op, int]]] = {result: [] for op in ops for result in op.results}
        for op in ops:
            for slot, operand in enumerate(op.operands):
                users.setdefault(operand, []).append((self._firsts[op], slot))
        for value, slots in users.items():
            self._connect(value, tuple(slots))
        for key, (source, target, value) in self._edges.items():
            table = self._weights[key] * self._table(value, source.states, target.states)
            self.terms.append(Term((source.variable, target.variable), table))

    def solve(self) -> tuple[dict[Op, OpChoice], dict[Value, ValueState]]:
        """The cheapest choice for each op, and the state of each unplaced parameter."""
        chosen = minimize(self.sizes, self.terms)
        ops = {op: self._choices[first][chosen[self._variables[first]]] for op, first in self._firsts.items()}
        return ops, {value: end.states[chosen[end.variable]] for value, end in self._parameters.items()}

    def _kind(self, op: Op, choices: Mapping[Op, tuple[OpChoice, ...]]) -> Hashable:
        given = self.givens
        operands = [(each in given.trained, each in given.unplaced, given.available.get(each)) for each in op.operands]
        return id(choices[op]), *operands

    def _add_op(self, op: Op, choices: Sequence[OpChoice], count: int, matmul_work: float) -> None:
        work = float(count * relative_cost(op))
        if not computes(op, Trait.CONTRACTION):
            work *= OTHER_WORK if matmul_work else 1
        elif work >= SMALLEST_SHARDED_MATMUL * matmul_work:
            best = min(choice.share for choice in choices)
            choices = [choice for choice in choices if choice.share < UNEVENNESS * best]
        work *= 1 if self.givens.trained.isdisjoint(op.results) else 3
        self._choices[op], self._variables[op] = choices, self._variable([work * each.share for each in choices])

    def _variable(self, costs: Sequence[float]) -> int:
        self.terms.append(Term((len(self.sizes),), np.array(costs, float)))
        self.sizes.append(len(costs))
        return len(self.sizes) - 1

    def _end(self, op: Op, slot: int) -> _End:
        if (op, slot) not in self._shared:
            states = tuple(choice.states[slot] for choice in self._choices[op])
            self._shared[op, slot] = _End(self._variables[op], states)
        return self._shared[op, slot]

    def _connect(self, value: Value, slots: tuple[tuple[Op, int], ...]) -> None:
        given, producer = self.givens, value.producer
        if value in given.available:
            for slot in slots:
                self._add_cost(self._end(*slot), value, given.available[value], into=True)
        elif value in given.unplaced:
            needed = [state.layout for slot in slots for state in self._end(*slot).states]
            states = tuple(map(ValueState, dict.fromkeys([given.unplaced[value].layout, *needed])))
            source = self._parameters[value] = self._share(("parameter", slots), states)
            held = PER_WEIGHT * hint(value.type.numel) * np.array([held_share(state.layout) for state in states])
            self.terms.append(Term((source.variable,), held))
            self._add_edges(("parameter", slots), source, slots, value)
        elif producer is not None and producer in self._firsts:
            key: Hashable = self._firsts[producer], len(producer.operands) + producer.results.index(value)
            source = self._end(*key)  # type: ignore[misc]
            if value in given.returned:
                self._add_return(source, value)
            if len(slots) > 1:
                # Several users share one gather, and their partial gradients one reduction.
                taken = [state._replace(partial=frozenset()) for slot in slots for state in self._end(*slot).states]
                hub = self._share((key, slots), tuple(dict.fromkeys(taken)))
                self._add_edge((key, slots), source, hub, value)
                key, source = (key, slots), hub
            self._add_edges(key, source, slots, value)

    def _share(self, key: Hashable, states: tuple[ValueState, ...]) -> _End:
        if key not in self._shared:
            self._shared[key] = _End(self._variable([0] * len(states)), states)
        return self._shared[key]

    def _add_edges(self, key: Hashable, source: _End, slots: Sequence[tuple[Op, int]], value: Value) -> None:
        for slot in slots:
            self._add_edge((key, slot), source, self._end(*slot), value)

    def _add_edge(self, key: Hashable, source: _End, target: _End, value: Value) -> None:
        self._edges.setdefault(key, (source, target, value))
        self._weights[key] += 1

    def _add_return(self, source: _End, value: Value) -> None:
        if (wanted := self.givens.returned[value]) is not None:
            self._add_cost(source, value, (wanted,), into=False)
        else:
            full = [ValueState(state.layout) for state in source.states]
            self.terms.append(Term((source.variable,), self._table(value, source.states, full).diagonal()))

    def _add_cost(self, end: _End, value: Value, settled: tuple[ValueState, ...], into: bool) -> None:
        """Of getting the value from the nearest of the settled states `into` the op, or else from the op to them."""
        key = end, settled, into, value.type
        if key not in self._tables:
            pair = (settled, end.states) if into else (end.states, settled)
            self._tables[key] = self._table(value, *pair, in_buckets=not into).min(0 if into else 1)
        self.terms.append(Term((end.variable,), self._tables[key]))

    def _table(
        self, value: Value, held: Sequence[ValueState], needed: Sequence[ValueState], in_buckets: bool = False
    ) -> np.ndarray:
        given = self.givens
        latency = 0 if in_buckets or value in given.weights else COLLECTIVE_LATENCY_BYTES
        forward, backward = _resharding_costs(held, needed, given.axes, hint(value.type.nbytes), latency)
        forward *= GATHERING_WEIGHTS if value in given.weights else 1
        return PER_BYTE_SENT * (forward + backward if value in given.trained else forward)
