"""Where stages begin, so that the heaviest is as light as it can be."""

from __future__ import annotations

import numpy as np

POWER = 8
"""The sum of this power of the loads is minimized. That is led by the largest, and still evens out the others."""


def even_cuts(loads: np.ndarray, tolls: np.ndarray, count: int) -> np.ndarray:
    """The first segment of each of `count` stages, then the end. A stage pays the `tolls` at both its ends."""
    done = np.concatenate([[0], np.cumsum(loads)])
    spans = done[None] - done[:, None] + tolls[None] + tolls[:, None]
    spans = (np.maximum(spans, 0) / (done[-1] + 2 * tolls.max() or 1)) ** POWER
    # A stage is empty only where there are too few segments.
    spans[np.tril_indices(len(done), 0 if count <= len(loads) else -1)] = np.inf
    best, choices = spans[0], []
    for _ in range(count - 1):
        totals = best[:, None] + spans
        choices.append(totals.argmin(0))
        best = totals[choices[-1], np.arange(len(done))]
    bounds = [len(loads)]
    for choice in reversed(choices):
        bounds.append(int(choice[bounds[-1]]))
    return np.array([0, *reversed(bounds)])
