"""The figures of candidates that are given, for a search that will run some of them."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from apir.cost.cluster import Cluster
from apir.cost.step import estimate
from apir.errors import Error
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.passes.collectives.buckets import DEFAULT_BUCKET_MB
from apir.passes.sharding.input_layouts import MICROBATCHES_PER_STAGE
from apir.planner.cuts import Cuts
from apir.planner.kinds import Kind, Kinds
from apir.planner.rough import RoughStep, Sharing, Stages
from apir.planner.space import Space
from apir.planner.subject import Subject
from apir.planner.timing import Timing
from apir.schedule.virtual_stages import own_schedule
from apir.strategy import Strategy, options_for_passes


class Figures(NamedTuple):
    step_time: float
    peak_memory: int


class Forecast:
    """Both kinds of figures raise `Error` for a candidate that cannot run, or that has a needless axis."""

    def __init__(self, subject: Subject, cluster: Cluster, optimizer_states: int) -> None:
        self._subject, self._cluster, self._states = subject, cluster, optimizer_states
        self._kinds: dict[str, Kinds] = {}
        self._cuts = Cuts(cluster)

    def can_cut(self, mesh: Mesh, strategy: Strategy) -> bool:
        """Whether the batch can run in micro-batches."""
        return self._kind(mesh, strategy).profile.rows > 1

    def rough(self, mesh: Mesh, strategy: Strategy) -> tuple[Figures, Strategy]:
        """Also the strategy less the options that change nothing. It takes milliseconds, after the first of a kind."""
        kinds, ranks = self._kinds_for(mesh, strategy), mesh.get(STAGE_AXIS, 1)
        kind = self._kind(mesh, strategy)
        if mesh.get("tp", 1) > 1 and "tp" not in kind.profile.used_axes:
            raise Error("tp splits nothing in this model")
        own = own_schedule(options_for_passes(strategy), ranks)
        usual = min(kind.rows, MICROBATCHES_PER_STAGE * ranks) if ranks > 1 else 1
        count = own.microbatches if own else strategy.microbatches or usual
        if count > 1 and not self.can_cut(mesh, strategy):
            raise Error("the batch cannot be cut into micro-batches: it has one row, or an op needs all rows at once")
        stage_count = kinds.stage_count(kind, options_for_passes(strategy))
        if stage_count > kinds.outline.size:
            raise Error(f"the model cannot be cut into {stage_count} stages")
        segments, schedule = kinds.segments(kind, count), strategy.schedule
        if isinstance(schedule, str) and not kind.profile.mixes_directions:
            timing = Timing("gpipe", ranks, count, stage_count // ranks)
        else:
            timing = Timing(schedule, ranks, count, strategy.virtual_stages)  # type: ignore[arg-type]
        bounds = self._cuts.bounds(kind.mesh, segments, stage_count, strategy.stages)
        bucket = (strategy.bucket_mb or DEFAULT_BUCKET_MB) * 2**20
        sharing = Sharing(mesh, strategy.zero_stage, strategy.recompute, bucket, strategy.hierarchical, self._states)
        rough = RoughStep(Stages(segments, bounds, timing, kind.mesh, self._cluster), sharing)
        effective = dataclasses.replace(
            strategy,
            microbatches=count,
            sequence_parallel=kind.sequence_parallel,
            recompute=strategy.recompute if rough.recomputes else None,
            zero_stage=strategy.zero_stage if mesh.get("fsdp", 1) > 1 else Strategy.zero_stage,
        )
        return Figures(rough.step_time, round(rough.peak_memory)), effective

    def exact(self, mesh: Mesh, strategy: Strategy) -> Figures:
        cost = estimate(self._subject.compiled(mesh, strategy), self._cluster, optimizer_states=self._states)
        return Figures(cost.step_time, cost.peak_memory)

    def _kind(self, mesh: Mesh, strategy: Strategy) -> Kind:
        kinds = self._kinds_for(mesh, strategy)
        if (kind := kinds.of(mesh, strategy.sequence_parallel and mesh.get("tp", 1) > 1)) is None:
            raise kinds.errors[-1]
        return kind

    def _kinds_for(self, mesh: Mesh, strategy: Strategy) -> Kinds:
        """Profiles depend on the annotations."""
        if (key := repr((strategy.shard, strategy.inputs))) not in self._kinds:
            self._kinds[key] = Kinds(self._subject, Space({}), strategy, self._cluster, mesh)
        return self._kinds[key]
