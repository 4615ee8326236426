"""Finding repeated layers, as stretches of ops that are alike. Names play no part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

SHORTEST_PERIOD = 24
"""Less than this is no layer: it may be the projections of one attention, or half of a pair that takes turns."""
PERIODS_TRIED = 8


class Run(NamedTuple):
    start: int
    period: int
    repeats: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.repeats

    @property
    def blocks(self) -> list[range]:
        return [range(start, start + self.period) for start in range(self.start, self.end, self.period)]


def find_runs(items: Iterable[Hashable]) -> list[Run]:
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
    for run in find_runs(items):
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


def _longest_run(tokens: np.ndarray, period: int) -> Run:
    breaks = np.flatnonzero(np.concatenate([[True], tokens[:-period] != tokens[period:], [True]]))
    longest = int(np.diff(breaks).argmax())
    matching = int(breaks[longest + 1] - breaks[longest]) - 1
    return Run(int(breaks[longest]), period, 1 + matching // period)
