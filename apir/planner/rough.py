"""A step's time, memory and traffic from its segments: the cost model's rates, without running the passes."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from apir.cost.cluster import Cluster
from apir.cost.kernels import kernel_time, optimizer_time
from apir.cost.transfers import Group, bytes_sent, collective_time, group_of, pair_of
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.passes.collectives.buckets import BUCKETS_PER_MODEL
from apir.planner.segments import Segments
from apir.planner.timing import Timing

OPTIMIZER_STATES = 2
_LARGE = 2**40


class Stages:
    """Segments cut into stages, under a schedule."""

    def __init__(self, segments: Segments, bounds: np.ndarray, timing: Timing, mesh: Mesh, cluster: Cluster) -> None:
        self.segments, self.bounds, self.timing, self.cluster = segments, bounds, timing, cluster
        self.placement, self.ranks = timing.table.placement, timing.table.ranks
        self._stage_of = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        self.crossing, self.sending = np.zeros(len(bounds)), np.zeros(len(bounds))
        for stage, pair in enumerate(itertools.pairwise(self.placement.tolist()), 1):
            if pair[0] != pair[1]:
                self.crossing[stage] = size = segments.crossing[bounds[stage]]
                self.sending[stage] = collective_time("send", size, pair_of(mesh, STAGE_AXIS, *pair, cluster), cluster)
        # A parameter that several ranks read is held by each, and its gradient is summed between them.
        self.copies, self.tied = np.zeros(self.ranks), np.zeros(self.ranks)
        for index in segments.parameters.shared if self.ranks > 1 else ():
            holders = list(dict.fromkeys(self.placement[self._stage_of[segments.outline.readers[index]]].tolist()))
            self.copies[holders[1:]] += segments.pieces[index]
            self.tied[holders] += segments.pieces[index] * segments.parameters.sent[index] * (len(holders) > 1)

    def by_stage(self, by_segment: np.ndarray) -> np.ndarray:
        return np.bincount(self._stage_of, by_segment, len(self.placement))

    def on_ranks(self, by_stage: np.ndarray) -> np.ndarray:
        return np.bincount(self.placement, by_stage, self.ranks)

    def by_rank(self, by_segment: np.ndarray) -> np.ndarray:
        return np.bincount(self.placement[self._stage_of], by_segment, self.ranks)

    def most_by_rank(self, by_segment: np.ndarray) -> np.ndarray:
        most = np.zeros(self.ranks)
        np.maximum.at(most, self.placement[self._stage_of], by_segment)
        return most

    def later_in_stage(self, by_segment: np.ndarray) -> np.ndarray:
        """For each segment, the sum over those after it in its stage."""
        done = np.cumsum(by_segment)
        return done[self.bounds[self._stage_of + 1] - 1] - done

    def least_time(self, durations: np.ndarray) -> np.ndarray:
        """No rank ends sooner: it waits for the first micro-batch, and then has its own work or its messages."""
        count, table = self.segments.microbatches, self.timing.table
        first = np.cumsum([0, *(durations[0] + self.sending[1:])])[: self.ranks]
        busy = np.maximum(self.on_ranks(durations.sum(0)), self.on_ranks(self.sending[1:] + self.sending[:-1]))
        ends = first + count * busy
        if not table.splits_backward and isinstance(self.timing.name, str):
            returning = np.cumsum([durations[2][0], *(durations[1] + self.sending[1:])])[:-1] - durations[2]
            ends[0] = (ends + returning[: self.ranks]).max()
        return ends


class Sharing(NamedTuple):
    """The options that leave the stages as they are."""

    mesh: Mesh
    zero_stage: int
    recompute: str | None
    bucket: float
    hierarchical: bool
    optimizer_states: int = OPTIMIZER_STATES


class RoughStep:
    def __init__(self, stages: Stages, sharing: Sharing) -> None:
        self._stages, self._sharing, self._segments, self._cluster = stages, sharing, stages.segments, stages.cluster
        self._count, self._pieces = stages.segments.microbatches, sharing.mesh.get("fsdp", 1)
        self._zero = sharing.zero_stage if self._pieces > 1 else 0
        self._activations = stages.segments.activations(sharing.recompute)
        # In a profile, dp may stand for fsdp too.
        partial = stages.segments.partial
        partial = {"fsdp": partial["dp"], **partial} if "dp" in partial else partial
        self._partial = {name: partial[name] for name, size in sharing.mesh.items() if name in partial and size > 1}

    @property
    def recomputes(self) -> bool:
        return bool(self._activations.replaying.any())

    @cached_property
    def peak_memory(self) -> float:
        stages, segments, pieces, count, zero = self._stages, self._segments, self._pieces, self._count, self._zero
        _, saved, passing = self._activations
        held, trained = stages.by_rank(segments.held) + stages.copies, stages.by_rank(segments.trained)
        trained += stages.copies * (stages.tied > 0)
        resting = segments.resting + (held + self._sharing.optimizer_states * trained) / pieces
        widening = segments.summed.sum() / max(segments.trained.sum(), 1)
        bucket = min(self._sharing.bucket, segments.held.sum() / (BUCKETS_PER_MODEL if zero else 1) / stages.ranks)
        moving = np.maximum(segments.largest, np.minimum(bucket, stages.later_in_stage(segments.held)))
        resting += held if zero in (1, 2) else 0
        # Backward frees what later segments saved, and in a step's only micro-batch it also makes the gradients.
        in_transit = moving * (segments.trained > 0) * (1 + widening if self._partial else widening * (count > 1))
        passing = np.maximum(passing, in_transit) - stages.later_in_stage(saved) + (2 * moving if zero == 3 else 0)
        outputs = stages.by_rank(segments.outputs)
        if count == 1:
            made = (stages.later_in_stage(segments.trained) + segments.trained) / pieces
            peaks = stages.most_by_rank(passing + made)
            return float((resting + outputs + stages.by_rank(saved) + peaks).max())
        sums = trained * widening / (pieces if zero > 1 else 1)
        working = stages.timing.most_held(stages.by_stage(saved) + stages.crossing[1:])
        working += stages.most_by_rank(passing)
        # The last micro-batch joins the outputs of all into a copy.
        return float((resting + 2 * outputs + sums + working).max())

    @cached_property
    def least_time(self) -> float:
        """A bound that needs no playing of the schedule."""
        durations, starts, tails = self._phases
        return self._finish(starts.min() + self._stages.least_time(durations), tails)

    @cached_property
    def step_time(self) -> float:
        durations, starts, tails = self._phases
        return self._finish(self._stages.timing.ends(durations, self._stages.sending, starts), tails)

    @cached_property
    def traffic(self) -> float:
        stages, segments, mesh, count, zero = self._stages, self._segments, self._sharing.mesh, self._count, self._zero
        sent = segments.sent + bytes_sent("all_gather", 1, self._pieces) * segments.held * (
            2 * count if zero == 3 else 1
        )
        for name, partial in self._partial.items():
            if name == "fsdp":
                sent = sent + bytes_sent("reduce_scatter", 1, mesh[name]) * partial * (count if zero > 1 else 1)
            else:
                sent = sent + bytes_sent("all_reduce", 1, mesh[name]) * partial / self._pieces
        messages = count * stages.on_ranks(stages.crossing[1:] + stages.crossing[:-1] * bool(segments.backward.any()))
        return float((stages.by_rank(sent) + messages + stages.tied / self._pieces).max())

    def _finish(self, ends: np.ndarray, tails: tuple[np.ndarray, np.ndarray]) -> float:
        (syncing, updating), tied, cluster = tails, self._stages.tied, self._cluster
        ends = ends + syncing
        if tied.any():
            pair = pair_of(self._sharing.mesh, STAGE_AXIS, 0, len(tied) - 1, cluster)
            summing = collective_time("all_reduce", tied.max() / self._pieces, pair, cluster)
            ends = np.where(tied > 0, ends[tied > 0].max() + summing, ends)
        size = self._sharing.mesh.size
        meeting = collective_time("all_gather", 0, Group(size, min(size, cluster.devices_per_node)), cluster)
        return float((ends + updating).max()) + meeting

    @cached_property
    def _phases(self) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """The durations of F, B and W at each stage, when each rank can start, and what it has left to do then."""
        stages, segments, pieces, count, zero = self._stages, self._segments, self._pieces, self._count, self._zero
        cluster, splits = self._cluster, stages.timing.table.splits_backward
        forward, backward, weights = segments.forward, segments.backward + self._activations.replaying, segments.weights
        casting = self._kernels("dist.cast", segments.trained + segments.summed) * (segments.summed > segments.trained)
        casting = casting * (count > 1 or bool(self._partial))
        # A product in full precision adds to the total as it goes.
        passes = 3 / pieces if zero > 1 else np.where(segments.summed > segments.trained, 3, 1)
        adding = self._kernels("aten.add", passes * segments.summed) * (count - 1) / count
        weights = weights + casting + adding
        last = weights if splits else backward + weights
        durations = np.array([stages.by_stage(each) for each in (forward, backward, weights)])
        starts = stages.by_rank(segments.once)

        gathering = self._transfers("all_gather", "fsdp", segments.held)
        scattering = self._transfers("reduce_scatter", "fsdp", self._partial.get("fsdp", 0 * forward))
        summing = [self._transfers("all_reduce", x, each / pieces) for x, each in self._partial.items() if x != "fsdp"]
        at_end = sum(summing, scattering * (zero == 1 or count == 1))
        scattering = scattering * (zero > 1 and count > 1)
        if zero == 3 or count == 1:
            durations[0] += self._exposed(gathering, forward)
        else:
            starts += stages.by_rank(gathering)
        gathering = gathering * (zero == 3 and bool(backward.any()))
        if splits:
            durations[1:] += self._exposed(gathering, backward), self._exposed(scattering, weights)
            syncing = stages.by_rank(at_end)
        else:
            exposed = self._exposed(gathering + scattering, last)
            late = durations[2] * (count > 1 and stages.timing.name != "gpipe" and not self._sharing.recompute)
            durations[1:] = durations[1] + durations[2] + exposed - late, late
            syncing = stages.on_ranks(self._exposed(gathering + scattering + at_end, last) - exposed)
            syncing = np.cumsum(syncing[::-1])[::-1] if self._syncs_on_the_pipelines_link() else syncing
        syncing += stages.by_rank(casting) / pieces
        trained, tensors = stages.by_rank(segments.trained) + stages.copies, stages.by_rank(segments.tensors)
        states = self._sharing.optimizer_states
        updating = [optimizer_time(size / pieces, n, cluster, states) if n else 0 for size, n in zip(trained, tensors)]
        return durations, starts, (syncing, np.array(updating))

    def _syncs_on_the_pipelines_link(self) -> bool:
        """Then a rank's last message to the one before it waits behind its gradients."""
        mesh, cluster = self._sharing.mesh, self._cluster
        if self._stages.ranks == 1:
            return False
        link = pair_of(mesh, STAGE_AXIS, 0, self._stages.ranks - 1, cluster).crosses_nodes
        return any(group_of(mesh, name, cluster).crosses_nodes == link for name in self._partial)

    def _kernels(self, name: str, nbytes: np.ndarray) -> np.ndarray:
        """One for each trained parameter."""
        fixed, large = (kernel_time(name, 0, size, torch.float32, self._cluster) for size in (0, _LARGE))
        combine = np.add if self._cluster.traits.is_cpu else np.maximum
        return combine(fixed * self._segments.tensors, nbytes * large / _LARGE)

    def _transfers(self, kind: str, axis: str, nbytes: np.ndarray) -> np.ndarray:
        """Of each segment's share of the buckets."""
        mesh, cluster, total = self._sharing.mesh, self._cluster, nbytes.sum() / self._stages.ranks
        if mesh.get(axis, 1) == 1 or not total:
            return 0 * nbytes
        bucket = min(self._sharing.bucket, total if kind == "all_reduce" else total / BUCKETS_PER_MODEL)
        tensors = np.maximum(self._segments.tensors, 1)
        hierarchical = self._sharing.hierarchical and kind != "all_gather"
        group = group_of(mesh, axis, cluster)
        fixed, large = (collective_time(kind, size, group, cluster, hierarchical) for size in (0, _LARGE))
        return fixed * np.minimum(nbytes / bucket, tensors) + nbytes * large / _LARGE

    def _exposed(self, transfers: np.ndarray, computing: np.ndarray) -> np.ndarray:
        """By stage. A segment's transfers hide behind its computing, but the bucket at one end has nothing to."""
        stages, segments = self._stages, self._segments
        exposed = stages.by_stage(transfers - self._cluster.traits.overlap * np.minimum(transfers, computing))
        held = stages.by_stage(segments.held)
        bucket = min(self._sharing.bucket, segments.held.sum() / (BUCKETS_PER_MODEL if self._zero else 1))
        return np.maximum(exposed, stages.by_stage(transfers) * np.minimum(bucket / np.maximum(held, 1), 1))
