"""The stage balancer: cutting a row of segments into pipeline stages of even cost."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

STAGES_BESIDE_RANKS = 0.05
"""How much even virtual stages count, where even ranks count 1."""
_MISPLACED = 1e3
"""It outweighs any balance, since the whole model costs about 1."""


def balance_stages(
    loads: np.ndarray,
    tolls: np.ndarray,
    ranks: Sequence[int],
    *,
    power: int = 2,
    allow_empty: bool = True,
    misplaced: Sequence[np.ndarray] = (),
) -> list[int]:
    """The first segment of each stage, then the end.

    A stage costs the `loads` of its segments and the `tolls` at both its ends, and the sum of the `power` of those
    costs is minimized. `ranks` gives each stage's rank. `misplaced` counts, for each stage and segment, what must not
    be there.
    """
    done = np.cumsum([0, *loads], dtype=float)
    # costs[i, j] is that of a stage from segment i up to segment j.
    costs = (np.maximum(done[None] - done[:, None] + tolls[None] + tolls[:, None], 0) / (done[-1] + 1)) ** power
    costs[np.tril_indices(len(done), -1 if allow_empty or len(ranks) > len(loads) else 0)] = np.inf
    penalties = [_MISPLACED * np.cumsum([0, *each]) for each in misplaced]

    best, choices = np.where(np.arange(len(done)) == 0, 0.0, np.inf), []
    for stage in range(len(ranks)):
        totals = best[:, None] + costs
        if penalties:
            totals = totals + penalties[stage][None] - penalties[stage][:, None]
        choices.append(totals.argmin(0))
        best = totals[choices[-1], np.arange(len(done))]
    bounds = [len(loads)]
    for choice in reversed(choices):
        bounds.insert(0, int(choice[bounds[0]]))
    if len(ranks) > len(set(ranks)):
        return _evened_over_ranks(bounds, ranks, costs ** (1 / power), penalties)
    return bounds


def _evened_over_ranks(
    bounds: list[int], ranks: Sequence[int], costs: np.ndarray, penalties: Sequence[np.ndarray]
) -> list[int]:
    """A rank with a heavy stage that cannot be cut, such as a large head, gets less in its other stages."""

    def cost(bounds: list[int]) -> float:
        pairs = list(itertools.pairwise(bounds))
        stages = np.array([costs[pair] for pair in pairs])
        misplaced = sum(penalty[end] - penalty[start] for penalty, (start, end) in zip(penalties, pairs))
        return (np.bincount(ranks, stages) ** 2).sum() + STAGES_BESIDE_RANKS * (stages**2).sum() + misplaced

    earlier = None
    while bounds != earlier:
        earlier = bounds
        for index in range(1, len(ranks)):
            places = range(bounds[index - 1] + 1, bounds[index + 1])
            bounds = min([bounds, *([*bounds[:index], place, *bounds[index + 1 :]] for place in places)], key=cost)
    return bounds
