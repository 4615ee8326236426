"""Where the layers and the attention blocks are, and which layers repeat. Found from the graph, never from names."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from apir.analysis.dependence import from_weights_alone, parameter_dependent
from apir.dialect.experts import computes
from apir.dialect.rng import Draw
from apir.ir.graph import Function, Op
from apir.ir.sizes import hint
from apir.ir.traits import Trait

LIMITS_TRIED = 24
SHORTEST_PERIOD = 24
"""Less than this is no layer: it may be the projections of one attention, or half of a pair that takes turns."""
PERIODS_TRIED = 8


def attention_regions(function: Function, with_projections: bool) -> list[list[Op]]:
    """Attention multiplies activations by each other. Its core is all that lies between the weights around that."""
    active, weights = _active_ops(function), from_weights_alone(function)
    matmuls = [op for op in active if computes(op, Trait.CONTRACTION)]
    projections = {op for op in matmuls if not weights.isdisjoint(op.operands[:3])}
    inside = set(active) - projections
    regions, seen = [], set[Op]()
    for matmul in (op for op in matmuls if op not in projections and op not in seen):
        region, pending = [], [matmul]
        while pending:
            if (op := pending.pop()) in inside and op not in seen:
                seen.add(op)
                region.append(op)
                pending += [each.producer for each in op.operands if each.producer]
                pending += [user for each in op.results for user in each.uses]
        if with_projections:
            region += [each.producer for op in region for each in op.operands if each.producer in projections]
        regions.append(region)
    return _with_their_masks(function, regions, set(active))


def layer_regions(function: Function, parts: int = 1) -> list[list[Op]]:
    """The cuts for which what crosses them, and the largest region's activations, take the least memory together.

    Backward begins with the last region, so that one is not computed again. That is not so if the function is one of
    several `parts` of a model, which all keep what crosses their cuts.
    """
    ops = _active_ops(function)
    crossing = crossing_bytes(ops)
    positions = np.array(candidate_cuts(ops, crossing))
    read = {operand for op in function.ops if op.is_backward for operand in op.operands}
    kept = [sum(hint(each.type.nbytes) for each in op.results if each in read) for op in ops]
    held = np.cumsum([0, *kept], dtype=float)[positions]
    spans = held[None] - held[:, None]
    least = max(np.diff(held).max(initial=0), 1)
    limits = np.geomspace(least, max(held[-1], 1), LIMITS_TRIED)
    choices = [_cheapest_cuts(spans, crossing[positions], limit) for limit in limits]

    def memory(cuts: list[int]) -> float:
        return parts * crossing[positions[cuts]].sum() + np.diff(held[cuts]).max(initial=0)

    bounds = positions[min(choices, key=memory)]
    spans_again = itertools.pairwise(bounds if parts > 1 else bounds[:-1])
    return _with_their_masks(function, [ops[start:end] for start, end in spans_again], set(ops))


def crossing_bytes(ops: Sequence[Op]) -> np.ndarray:
    """For a cut before each op, and after the last, the size of what is made before it and used after it."""
    position = {op: index for index, op in enumerate(ops)}
    changes = np.zeros(len(ops) + 2)
    for index, op in enumerate(ops):
        for result in op.results:
            last = max((position.get(user, index) for user in result.uses), default=index)
            changes[index + 1] += hint(result.type.nbytes)
            changes[last + 1] -= hint(result.type.nbytes)
    return np.cumsum(changes)[:-1]


def candidate_cuts(ops: Sequence[Op], crossing: np.ndarray) -> list[int]:
    """The two ends, and the narrowest place before each matmul. The ops of one autograd node stay together."""
    matmuls = [index for index, op in enumerate(ops) if computes(op, Trait.CONTRACTION)] or list(range(len(ops)))
    positions = {0, len(ops)}
    for before, after in itertools.pairwise([0, *matmuls]):
        between = range(before + 1, after + 1)
        allowed = [i for i in between if ops[i].origin is None or ops[i].origin != ops[i - 1].origin]
        if allowed:
            positions.add(min(reversed(allowed), key=lambda index: crossing[index]))
    return sorted(positions)


def _cheapest_cuts(spans: np.ndarray, crossing: np.ndarray, limit: float) -> list[int]:
    """Both ends, and between them the narrowest cuts that leave no region above the limit."""
    totals, previous = np.zeros(len(crossing)), [0] * len(crossing)
    for end in range(1, len(crossing)):
        options = np.where(spans[:end, end] <= limit + 0.5, totals[:end], np.inf)
        previous[end] = int(options.argmin())
        totals[end] = options[previous[end]] + crossing[end]
    cuts = [len(crossing) - 1]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]


def _active_ops(function: Function) -> list[Op]:
    """The forward ops on activations."""
    values = parameter_dependent(function) - from_weights_alone(function)
    return [op for op in function.ops if not op.is_backward and not values.isdisjoint(op.results)]


def _with_their_masks(function: Function, regions: list[list[Op]], active: set[Op]) -> list[list[Op]]:
    """Adds the other ops that serve one region alone, such as those that draw its dropout masks."""
    owner = {op: region for region in regions for op in region}
    for op in reversed(function.ops):
        if not op.is_backward and op not in active:
            # With exact draws, the state that one leaves to the next is no reason to keep its numbers.
            results = op.results[:-1] if isinstance(op.definition, Draw) and "draw" not in op.attrs else op.results
            users = [owner.get(user) for each in results for user in each.uses if not user.is_backward]
            if users and (region := users[0]) is not None and all(each is region for each in users):
                owner[op] = region
                region.append(op)
    return regions


class Repetition(NamedTuple):
    start: int
    period: int
    repeats: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.repeats

    @property
    def blocks(self) -> list[range]:
        return [range(start, start + self.period) for start in range(self.start, self.end, self.period)]


def find_repetitions(items: Iterable[Hashable]) -> list[Repetition]:
    """Stretches in which the items repeat back to back, in order. The one that saves the most is taken first."""
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    runs, pending = [], [(0, len(tokens))]
    while pending:
        start, end = pending.pop()
        found = [_longest_run(tokens[start:end], period) for period in _likely_periods(tokens[start:end])]
        best = max(found, key=lambda run: run.period * (run.repeats - 1), default=None)
        if best is not None and best.repeats > 1:
            runs.append(best._replace(start=start + best.start))
            pending += [(start, runs[-1].start), (runs[-1].end, end)]
    return sorted(runs)


def first_alike(items: list[Hashable]) -> list[int]:
    """For each item, the position of the one that it repeats, or else its own."""
    firsts = list(range(len(items)))
    for run in find_repetitions(items):
        firsts[run.start : run.end] = [*run.blocks[0]] * run.repeats
    return firsts


def _likely_periods(tokens: np.ndarray) -> list[int]:
    latest: dict[int, int] = {}
    covered = Counter[int]()
    for position, token in enumerate(tokens.tolist()):
        if gap := position - latest.get(token, position):
            covered[gap] += gap
        latest[token] = position
    gaps = [gap for gap, _ in covered.most_common(PERIODS_TRIED)]
    periods = [gap if gap >= SHORTEST_PERIOD else 2 * gap * -(-SHORTEST_PERIOD // (2 * gap)) for gap in gaps]
    return [period for period in dict.fromkeys(periods) if 2 * period <= len(tokens)]


def _longest_run(tokens: np.ndarray, period: int) -> Repetition:
    breaks = np.flatnonzero(np.concatenate([[True], tokens[:-period] != tokens[period:], [True]]))
    longest = int(np.diff(breaks).argmax())
    matching = int(breaks[longest + 1] - breaks[longest]) - 1
    return Repetition(int(breaks[longest]), period, 1 + matching // period)
