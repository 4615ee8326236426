"""One direction of a function as a sum of cost tables, with a variable for each op and each parameter.

The ops of repeated layers share their variables, so depth adds to the tables' weights and not to their number.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from apir.analysis.layers import first_alike
from apir.cost import flops
from apir.ir.graph import Op, Value
from apir.ir.mesh import Axis
from apir.ir.sizes import hint
from apir.passes.sharding.solver.choices import LATENCY, Choice, State, held_share, sending
from apir.passes.sharding.solver.elimination import Term, minimize

LEAST_PRODUCT = 0.01
"""However small the model, the user gave the axes: a product with this share of the work must be split over them."""
UNEVENNESS = 1.5
"""How much more of such a product a rank may do than under the most even split."""
OTHER_WORK = 1e-6
"""The weight of work other than products. It settles ties, and is no reason for two collectives in place of one."""
GATHERING_WEIGHTS = 4
"""A weight that is gathered for use is kept whole until backward. `fsdp` does that better."""


@dataclass
class Setting:
    """What is settled before a direction is solved."""

    axes: tuple[Axis, ...]
    """All those that can cost bytes, outermost first."""
    weights: set[Value]
    trained: set[Value]
    """The values that get a gradient. Solving forward counts its cost, so that the layouts are fit for training."""
    available: dict[Value, tuple[State, ...]]
    """The states in which a value exists already."""
    unplaced: dict[Value, State]
    """The parameters to choose for, with their states so far."""
    returned: dict[Value, State | None]
    """The state that a result must come to; None for any that is not partial."""


class _End(NamedTuple):
    """One side of an edge: a variable, and the value's state under each of its choices."""

    variable: int
    states: tuple[State, ...]


class Problem:
    def __init__(self, choices: Mapping[Op, tuple[Choice, ...]], setting: Setting) -> None:
        self.setting, self.sizes, self.terms = setting, list[int](), list[Term]()
        ops = list(choices)
        self._firsts = {op: ops[first] for op, first in zip(ops, first_alike([self._kind(op, choices) for op in ops]))}
        counts = Counter(self._firsts.values())
        products = sum(flops.work(op) * count for op, count in counts.items() if flops.is_product(op))
        self._variables: dict[Op, int] = {}
        self._choices: dict[Op, Sequence[Choice]] = {}
        for op, count in counts.items():
            self._add_op(op, choices[op], count, products)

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

    def solve(self) -> tuple[dict[Op, Choice], dict[Value, State]]:
        """The cheapest choice for each op, and the state of each unplaced parameter."""
        chosen = minimize(self.sizes, self.terms)
        ops = {op: self._choices[first][chosen[self._variables[first]]] for op, first in self._firsts.items()}
        return ops, {value: end.states[chosen[end.variable]] for value, end in self._parameters.items()}

    def _kind(self, op: Op, choices: Mapping[Op, tuple[Choice, ...]]) -> Hashable:
        given = self.setting
        return id(choices[op]), *(
            (x in given.trained, x in given.unplaced, given.available.get(x)) for x in op.operands
        )

    def _add_op(self, op: Op, choices: Sequence[Choice], count: int, products: float) -> None:
        work = float(count * flops.work(op))
        if not flops.is_product(op):
            work *= OTHER_WORK if products else 1
        elif work >= LEAST_PRODUCT * products:
            best = min(choice.share for choice in choices)
            choices = [choice for choice in choices if choice.share < UNEVENNESS * best]
        work *= 1 if self.setting.trained.isdisjoint(op.results) else 3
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
        given, producer = self.setting, value.producer
        if value in given.available:
            for slot in slots:
                self._add_cost(self._end(*slot), value, given.available[value], into=True)
        elif value in given.unplaced:
            needed = [state.layout for slot in slots for state in self._end(*slot).states]
            states = tuple(map(State, dict.fromkeys([given.unplaced[value].layout, *needed])))
            source = self._parameters[value] = self._share(("parameter", slots), states)
            held = flops.PER_WEIGHT * hint(value.type.numel) * np.array([held_share(state.layout) for state in states])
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

    def _share(self, key: Hashable, states: tuple[State, ...]) -> _End:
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
        if (wanted := self.setting.returned[value]) is not None:
            self._add_cost(source, value, (wanted,), into=False)
        else:
            whole = [State(state.layout) for state in source.states]
            self.terms.append(Term((source.variable,), self._table(value, source.states, whole).diagonal()))

    def _add_cost(self, end: _End, value: Value, settled: tuple[State, ...], into: bool) -> None:
        """Of getting the value from the nearest of the settled states `into` the op, or else from the op to them."""
        key = end, settled, into, value.type
        if key not in self._tables:
            pair = (settled, end.states) if into else (end.states, settled)
            self._tables[key] = self._table(value, *pair, in_buckets=not into).min(0 if into else 1)
        self.terms.append(Term((end.variable,), self._tables[key]))

    def _table(
        self, value: Value, held: Sequence[State], needed: Sequence[State], in_buckets: bool = False
    ) -> np.ndarray:
        given = self.setting
        latency = 0 if in_buckets or value in given.weights else LATENCY
        forward, backward = sending(held, needed, given.axes, hint(value.type.nbytes), latency)
        forward *= GATHERING_WEIGHTS if value in given.weights else 1
        return flops.PER_BYTE_SENT * (forward + backward if value in given.trained else forward)
