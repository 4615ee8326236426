"""Where stages begin, so that the heaviest is as light as it can be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from apir.cost.cluster import Cluster
from apir.ir.mesh import Mesh
from apir.planner.segments import Segments

POWER = 8
"""The sum of this power of the loads is minimized. That is led by the largest, and still evens out the others."""


class Cuts:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[tuple[Any, ...], np.ndarray] = {}

    def bounds(
        self, mesh: Mesh, segments: Segments, count: int, names: Sequence[str] | None, by_weights: bool = False
    ) -> np.ndarray:
        """As `even_cuts`, balanced by time or by weights, unless `names` are the modules at which stages begin."""
        outline, cluster = segments.outline, self._cluster
        if names is not None:
            return np.array([0, *outline.segments_named(names), outline.size])
        if count == 1:
            return np.array([0, outline.size])
        loads, tolls = segments.held + 2 * segments.trained, 0 * segments.crossing
        if not by_weights:
            is_far = mesh.size > cluster.devices_per_node
            loads = segments.forward + segments.backward + segments.weights
            loads = loads + (segments.trained * 4 + segments.summed * 4) / cluster.memory_bandwidth
            tolls = segments.crossing / (cluster.network_bandwidth if is_far else cluster.bandwidth)
            tolls = tolls - (tolls[1:-1].min() if outline.size > 1 else 0) * (tolls > 0)
        # Loads that are nearly in proportion share their cuts.
        scale = 50 * len(loads) / (loads.sum() or 1)
        key = count, np.round(np.log1p(loads * scale) * 20).tobytes(), np.round(np.log1p(tolls * scale)).tobytes()
        if key not in self._known:
            self._known[key] = even_cuts(loads, tolls, count)
        return self._known[key]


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
