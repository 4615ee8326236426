"""Candidates in the order of their rough step times, found best first.

A branch of the search is a kind of mesh, then a number of micro-batches, then a schedule with its cuts, then the
sharing of state and the recomputation. Each waits in a queue under a bound on its time, and most are never opened.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from apir.cost.cluster import Cluster
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.passes.buckets import DEFAULT_BUCKET_MB
from apir.planner.cuts import even_cuts
from apir.planner.kinds import Kind, Kinds
from apir.planner.rough import RoughStep, Sharing, Stages
from apir.planner.segments import Segments
from apir.planner.space import Space
from apir.planner.timing import Timing
from apir.runtime.strategy import Strategy


class Candidate(NamedTuple):
    mesh: Mesh
    options: Mapping[str, Any]
    rough: RoughStep

    def strategy(self, base: Strategy) -> Strategy:
        return dataclasses.replace(base, **self.options)


class Ranking:
    def __init__(self, kinds: Kinds, space: Space, strategy: Strategy, cluster: Cluster, doubt: float) -> None:
        """A candidate whose rough memory is within the factor `doubt` of the limit may fit, or may not."""
        self._kinds, self._space, self._strategy, self._cluster, self._doubt = kinds, space, strategy, cluster, doubt
        self._queue: list[tuple[float, int, Candidate | Callable[[], None]]] = []
        self._serials = itertools.count()
        self._cuts: dict[tuple[Any, ...], np.ndarray] = {}
        self.closed: set[Mesh] = set()
        """The meshes of which no more candidates are wanted."""
        self.leanest: dict[Mesh, Candidate] = {}
        """For each mesh, the one with the least memory of those that were passed over for it."""
        for kind in kinds:
            self._push(self._even_share(kind, kinds.segments(kind, 1)), partial(self._open_kind, kind))

    def __iter__(self) -> Iterator[Candidate]:
        while self._queue:
            entry = heapq.heappop(self._queue)[2]
            if not isinstance(entry, Candidate):
                entry()
            elif entry.mesh not in self.closed:
                yield entry

    def _push(self, seconds: float, entry: Candidate | Callable[[], None]) -> None:
        heapq.heappush(self._queue, (seconds, next(self._serials), entry))

    def _even_share(self, kind: Kind, segments: Segments) -> float:
        work = (segments.forward + segments.backward + segments.weights).sum()
        return segments.microbatches * float(work) / kind.mesh.get(STAGE_AXIS, 1)

    def _open_kind(self, kind: Kind) -> None:
        profile = kind.profile
        rows = -(-profile.rows // math.prod(kind.mesh.get(name, 1) for name in profile.row_axes))
        for count in self._space.microbatch_counts(rows):
            segments = self._kinds.segments(kind, count)
            self._push(self._even_share(kind, segments), partial(self._open_count, kind, segments))

    def _open_count(self, kind: Kind, segments: Segments) -> None:
        count, mixes, ranks = segments.microbatches, kind.profile.mixes_directions, kind.mesh.get(STAGE_AXIS, 1)
        for options in self._space.schedules(kind.mesh, count, mixes, segments.outline.size):
            schedule, virtual = options["schedule"], options.get("virtual_stages")
            stages = self._kinds.stage_count(kind, options)
            # Filling a pipeline takes at least the forward passes of all but one of the first stages.
            bound = self._even_share(kind, segments) + float(segments.forward.sum()) * (ranks - 1) / stages / 2
            if not mixes and isinstance(schedule, str):
                schedule, virtual = "gpipe", stages // ranks
            timing = partial(Timing, schedule, ranks, count, virtual)
            self._push(bound, partial(self._open_schedule, kind, segments, options, timing))

    def _open_schedule(
        self, kind: Kind, segments: Segments, options: dict[str, Any], timing: Callable[[], Timing]
    ) -> None:
        """Stages are balanced by time. Where that does not fit as it is, they are balanced by weights too."""
        meshes, schedule = [mesh for mesh in kind.meshes if mesh not in self.closed], timing()
        tried: list[list[int]] = []
        for by_weights in (False, True) if meshes else ():
            bounds = self._bounds(kind, segments, len(schedule.table.placement), by_weights)
            if bounds.tolist() in tried:
                return
            tried.append(bounds.tolist())
            stages = Stages(segments, bounds, schedule, kind.mesh, self._cluster)
            chosen = options | self._other_options(kind, stages)
            zero_stage, levels = self._space.values("zero_stage", (3,))[0], self._space.levels(self._kinds.trains)
            leanest = self._candidate(stages, chosen, meshes[-1], zero_stage, levels[0])
            is_roomy = leanest.rough.peak_memory <= self._cluster.memory / self._doubt
            if (
                is_roomy
                or self._may_fit(leanest)
                or self._may_fit(self._candidate(stages, chosen, meshes[-1], zero_stage, levels[-1]))
            ):
                durations = np.array(
                    [stages.by_stage(x) for x in (segments.forward, segments.backward, segments.weights)]
                )
                self._push(float(stages.least_time(durations).max()), partial(self._open_stages, kind, stages, chosen))
            if is_roomy:
                return

    def _open_stages(self, kind: Kind, stages: Stages, options: dict[str, Any]) -> None:
        for mesh in (mesh for mesh in kind.meshes if mesh not in self.closed):
            zero_stages = (
                (3,) if mesh.get("fsdp", 1) == 1 else (1, 2, 3) if stages.segments.microbatches > 1 else (2, 3)
            )
            for zero_stage in self._space.values("zero_stage", zero_stages):
                replaying = -1.0
                for level in self._space.levels(self._kinds.trains):
                    replaying, before = float(stages.segments.activations(level).replaying.sum()), replaying
                    candidate = self._candidate(stages, options, mesh, zero_stage, level)
                    if replaying != before and self._may_fit(candidate):
                        self._push(candidate.rough.least_time, partial(self._time, candidate))
                        if candidate.rough.peak_memory <= self._cluster.memory / self._doubt:
                            break

    def _time(self, candidate: Candidate) -> None:
        if candidate.mesh not in self.closed:
            self._push(candidate.rough.step_time, candidate)

    def _may_fit(self, candidate: Candidate) -> bool:
        memory = candidate.rough.peak_memory
        if memory <= self._cluster.memory * self._doubt:
            return True
        if memory <= self.leanest.setdefault(candidate.mesh, candidate).rough.peak_memory:
            self.leanest[candidate.mesh] = candidate
        return False

    def _candidate(
        self, stages: Stages, options: dict[str, Any], mesh: Mesh, zero_stage: int, level: str | None
    ) -> Candidate:
        bucket = (self._strategy.bucket_mb or DEFAULT_BUCKET_MB) * 2**20
        rough = RoughStep(stages, Sharing(mesh, zero_stage, level, bucket, self._strategy.hierarchical))
        return Candidate(mesh, options | {"zero_stage": zero_stage, "recompute": level}, rough)

    def _other_options(self, kind: Kind, stages: Stages) -> dict[str, Any]:
        """Where a cut is at no module's start, `assign-stages` is left to balance the stages."""
        options: dict[str, Any] = {"sequence_parallel": kind.sequence_parallel}
        if stages.segments.microbatches > 1 or stages.ranks > 1:
            options["microbatches"] = stages.segments.microbatches
        starts = [*stages.segments.outline.names, None]
        names = [starts[bound] for bound in stages.bounds[1:-1]]
        if "stages" not in self._space.fixed and names and all(names) and len(set(names)) == len(names):
            options["stages"] = tuple(names)
        return options

    def _bounds(self, kind: Kind, segments: Segments, count: int, by_weights: bool) -> np.ndarray:
        outline, cluster = segments.outline, self._cluster
        if (names := self._space.fixed.get("stages")) is not None:
            return np.array([0, *outline.segments_named(names), outline.size])
        if count == 1:
            return np.array([0, outline.size])
        loads, tolls = segments.held + 2 * segments.trained, 0 * segments.crossing
        if not by_weights:
            is_far = kind.mesh.size > cluster.devices_per_node
            loads = segments.forward + segments.backward + segments.weights
            loads = loads + (segments.trained * 4 + segments.summed * 4) / cluster.memory_bandwidth
            tolls = segments.crossing / (cluster.network_bandwidth if is_far else cluster.bandwidth)
            tolls = tolls - (tolls[1:-1].min() if outline.size > 1 else 0) * (tolls > 0)
        # Loads that are nearly in proportion share their cuts.
        scale = 50 * len(loads) / (loads.sum() or 1)
        key = count, np.round(np.log1p(loads * scale) * 20).tobytes(), np.round(np.log1p(tolls * scale)).tobytes()
        if key not in self._cuts:
            self._cuts[key] = even_cuts(loads, tolls, count)
        return self._cuts[key]
