"""Candidates in the order of their rough step times, found best first.

A branch of the search is a kind of mesh, then a number of micro-batches, then a schedule with its cuts, then the
sharing of state and the recomputation. Each waits in a queue under a bound on its time, and most are never opened.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from apir.cost.cluster import Cluster
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.passes.collectives.buckets import DEFAULT_BUCKET_MB
from apir.planner.cuts import Cuts
from apir.planner.kinds import Kind, Kinds
from apir.planner.rough import RoughStep, Sharing, Stages
from apir.planner.segments import Segments
from apir.planner.space import Space
from apir.planner.timing import Timing
from apir.strategy import Strategy


class Candidate(NamedTuple):
    mesh: Mesh
    options: Mapping[str, Any]
    rough: RoughStep
    offer_leaner: Callable[[], None] = lambda: None
    """Queues it with more recomputation, for when it turns out not to fit."""

    def strategy(self, base: Strategy) -> Strategy:
        return dataclasses.replace(base, **self.options)


class Ranking:
    def __init__(self, kinds: Kinds, space: Space, strategy: Strategy, cluster: Cluster, doubt: float) -> None:
        """A candidate whose rough memory is within the factor `doubt` of the limit may fit, or may not."""
        self._kinds, self._space, self._strategy, self._cluster, self._doubt = kinds, space, strategy, cluster, doubt
        self._queue: list[tuple[float, int, Candidate | Callable[[], None]]] = []
        self._serials, self._limit = itertools.count(), cluster.memory
        self._cuts = Cuts(cluster)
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
            elif self._is_wanted(entry):
                yield entry

    def distrust(self, error: float) -> None:
        """From now on, offer only what would fit if its rough memory were too low by this factor."""
        self._limit, self._doubt = min(self._limit * self._doubt, self._cluster.memory / error), 1

    def _push(self, seconds: float, entry: Candidate | Callable[[], None]) -> None:
        heapq.heappush(self._queue, (seconds, next(self._serials), entry))

    def _even_share(self, kind: Kind, segments: Segments) -> float:
        work = (segments.forward + segments.backward + segments.weights).sum()
        return segments.microbatches * float(work) / kind.mesh.get(STAGE_AXIS, 1)

    def _open_kind(self, kind: Kind) -> None:
        for count in self._space.microbatch_counts(kind.rows):
            segments = self._kinds.segments(kind, count)
            self._push(self._even_share(kind, segments), partial(self._open_count, kind, segments))

    def _open_count(self, kind: Kind, segments: Segments) -> None:
        count, mixes, ranks = segments.microbatches, kind.profile.mixes_directions, kind.mesh.get(STAGE_AXIS, 1)
        schedules = self._space.schedules(kind.mesh, count, mixes, segments.outline.size)
        # Where not even the weights and their state fit, one schedule is enough to say by how much.
        state = (segments.held + 3 * segments.trained).sum() / ranks / kind.meshes[-1].get("fsdp", 1)
        for options in schedules[:1] if state + segments.resting > self._limit * self._doubt else schedules:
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
            count, names = len(schedule.table.placement), self._space.fixed.get("stages")
            bounds = self._cuts.bounds(kind.mesh, segments, count, names, by_weights)
            if bounds.tolist() in tried:
                return
            tried.append(bounds.tolist())
            stages = Stages(segments, bounds, schedule, kind.mesh, self._cluster)
            chosen = options | self._other_options(kind, stages)
            zero_stage, levels = self._space.values("zero_stage", (3,))[0], self._space.levels(self._kinds.trains)
            leanest = self._candidate(stages, chosen, meshes[-1], zero_stage, levels[0])
            is_roomy = leanest.rough.peak_memory <= self._limit / self._doubt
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
                options_with = partial(self._candidate, stages, options, mesh, zero_stage)
                self._offer(options_with, self._space.levels(self._kinds.trains))

    def _offer(self, with_level: Callable[[str | None], Candidate], levels: Sequence[str | None]) -> None:
        """Recomputing more is never faster, so a level is tried only where those before it may not fit."""
        for index, level in enumerate(levels):
            candidate = with_level(level)
            if (index and not candidate.rough.recomputes) or not self._may_fit(candidate):
                continue
            if surely_fits := candidate.rough.peak_memory <= self._limit / self._doubt:
                candidate = candidate._replace(offer_leaner=partial(self._offer, with_level, levels[index + 1 :]))
            self._push(candidate.rough.least_time, partial(self._time, candidate))
            if surely_fits:
                return

    def _time(self, candidate: Candidate) -> None:
        if self._is_wanted(candidate):
            self._push(candidate.rough.step_time, candidate)

    def _is_wanted(self, candidate: Candidate) -> bool:
        """The limit may have fallen since it was queued."""
        if candidate.mesh in self.closed:
            return False
        if not (may_fit := self._may_fit(candidate)):
            candidate.offer_leaner()
        return may_fit

    def _may_fit(self, candidate: Candidate) -> bool:
        memory = candidate.rough.peak_memory
        if memory <= self._limit * self._doubt:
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
