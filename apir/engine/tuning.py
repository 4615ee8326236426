"""`Engine.tune`: the search over launch settings, with each trial a few steps inside this job."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import math
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from apir.containers import map_tensors
from apir.cost.cluster import Cluster
from apir.cost.measure import now
from apir.engine import steps
from apir.engine.context import Job
from apir.engine.data.batches import leaves_of
from apir.engine.data.gathering import GlobalBatch
from apir.engine.data.loader import Loader
from apir.engine.failures import failing_together
from apir.engine.snapshot import TrainingSnapshot
from apir.engine.trial import Trial
from apir.errors import Error
from apir.formats import values
from apir.rng import at_full_speed, fork_rng, get_global_states, preserved, set_global_states
from apir.tensor import full
from apir.tune.job.memory import STEPS_GAUGED, Gauge, excess, is_out_of_memory, state_of
from apir.tune.job.predicting import predict
from apir.tune.job.settings import Settings
from apir.tune.sandbox.in_process import writes_set_aside
from apir.tune.search.loop import TrialSearch
from apir.tune.search.outputs import check_replaceable, make_folder
from apir.tune.search.records import (
    CRASHED,
    INTERRUPTED,
    OK,
    OUT_OF_MEMORY,
    TIMED_OUT,
    Limits,
    Objective,
    Outcome,
    Prediction,
    SearchResult,
)
from apir.tune.search.space import AXES, EVERYTHING, STRATEGY_FIELDS, Candidate, SearchSpace

BATCHES_SEEN = 8
_ONLY_OPTIONS = "inside a job, only the options of apir.compile can be searched"
_WHAT = "Engine.tune"


def largest_batch(make_loader: Callable[[], Loader], job: Job, epoch: int) -> tuple[GlobalBatch, int]:
    """Of the first few. All steps take it, so that none compiles again, and none is faster for being short.

    With it come the samples of one of the batches that it joins.
    """
    with fork_rng(job.device):
        loader = make_loader()
        if isinstance(loader.source.data, Iterator):
            raise Error("tune would use up the first batches of an iterator; give it a list of some, or a dataset")
        with preserved(loader.source.generators()):
            loader.set_epoch(epoch)
            global_batch = max(itertools.islice(loader.global_batches(), BATCHES_SEEN), key=_numbers_in, default=None)
    if global_batch is None:
        raise Error("the data to tune on has no samples")
    counts = global_batch.samples
    return full(global_batch), max(counts) if len(counts) > 1 else -(-counts[0] // loader.joined)


def space_for(given: Mapping[str, Any] | str, job: Job, samples: int) -> SearchSpace:
    """Options of `apir.compile` may stand beside the usual names. Where no axis is named, the mesh stays."""
    mesh, named = job.running_mesh, values.table("search", EVERYTHING if values.word(given) == "auto" else given)
    options = {name: named.pop(name) for name in list(named) if name in STRATEGY_FIELDS - {*EVERYTHING}}
    own = values.table("search.own", named.pop("own", None), sorted(STRATEGY_FIELDS), _ONLY_OPTIONS) | options
    if named.keys().isdisjoint(AXES):
        named |= {"dp": 1} | {name: size for name, size in mesh.items() if name in AXES}
    free = math.prod(size for name, size in mesh.items() if name not in AXES)
    per_node = min(Counter(job.world.nodes()).values())
    return SearchSpace(named | {"own": own}, mesh.size // free, samples, max(per_node // free, 1))


def limits_for(trials: Any, trial_time: Any, total_time: Any, memory: Any) -> Limits:
    return Limits(
        None if trials is None else values.count("trials", trials),
        None if trial_time is None else values.seconds("trial_time", trial_time),
        None if total_time is None else values.seconds("total_time", total_time),
        None if memory is None else values.size("memory", memory),
    )


def _numbers_in(global_batch: GlobalBatch) -> int:
    return sum(leaf.numel() for part in global_batch.parts for leaf in leaves_of(part) if isinstance(leaf, Tensor))


@dataclass
class TrialRunner:
    """Every rank runs each trial, and gets the same outcome."""

    trial: Trial
    job: Job
    epoch: int
    first_step: int
    global_batch: GlobalBatch
    joined: int
    warmup: int
    steps: int
    limits: Limits
    cluster: Cluster | None

    def search(
        self,
        space: SearchSpace,
        objective: Objective,
        prune: frozenset[str],
        output: str | os.PathLike[str] | None,
        quiet: bool,
    ) -> SearchResult:
        is_first, folder = self.job.mesh.rank == 0, None
        with failing_together(self.job.world):
            if output is not None and is_first:
                check_replaceable(folder := make_folder(Path(output).expanduser()))
        show = partial(print, file=sys.stderr, flush=True) if is_first and not quiet else None
        search = TrialSearch(space, objective, self.limits, prune, self._predict, folder, show)
        with self._on_snapshot():
            result = search.run(lambda number, candidate: self._run(search, candidate))
            if result.best is None:
                raise Error(f"no candidate could train, so the Engine keeps its settings\n{result.listing()}")
        with fork_rng(self._device):
            self._apply(best := result.best.candidate)
        with failing_together(self.job.world):
            if folder is not None:
                self._settings_of(best).save(make_folder(folder / "best") / "settings.json")
        return result

    @contextlib.contextmanager
    def _on_snapshot(self) -> Iterator[None]:
        """Afterwards all is as it was."""
        job = self.job
        self._world, self._device, self._mesh = job.world, job.device, job.running_mesh
        self._states = self._world.gather_objects(get_global_states(), _WHAT)[0]
        with fork_rng(self._device):
            self._snapshot = TrainingSnapshot(self.trial, job)
            try:
                yield
            except BaseException as error:
                # The frames of an interrupted step hold its graph, which would keep the parameters from moving.
                traceback.clear_frames(error.__traceback__)
                gc.collect()
                raise
            finally:
                self._snapshot.restore()

    def _settings_of(self, candidate: Candidate) -> Settings:
        """Axes that have no role are not searched, and stay."""
        free = {name: size for name, size in self._mesh.items() if name not in AXES}
        return Settings(dict(candidate.mesh) | free, candidate.options, candidate.micro_batch_size)

    def _predict(self, candidates: list[Candidate]) -> list[Prediction] | None:
        listed = list(map(self._settings_of, candidates))
        ask = partial(predict, candidates=listed, limit=self.limits.memory, cluster=self.cluster)
        with self._sandboxed():
            return steps.with_first_call(self.trial, self.job, self.global_batch, self.joined, ask).predictions

    def _run(self, search: TrialSearch, candidate: Candidate) -> Outcome:
        began, limit = time.monotonic(), self.limits.trial_seconds or math.inf
        try:
            with self._sandboxed():
                self._apply(candidate, is_trial=True)
                outcome = self._measure(began + min(limit, search.seconds_left))
            is_cause = False
        except Exception as error:
            status, cause = OUT_OF_MEMORY if is_out_of_memory(error) else CRASHED, f"{type(error).__name__}: {error}"
            outcome, is_cause = Outcome(status, detail=cause.strip().splitlines()[0]), not isinstance(error, Error)
        # A failed step's traceback holds its graph. On an accelerator, garbage would count in the next trial's memory.
        if outcome.status in (CRASHED, OUT_OF_MEMORY) or self._device.type != "cpu":
            gc.collect()
        reports = self._world.gather_objects((outcome, is_cause, time.monotonic() - began), _WHAT)
        outcome = max(reports, key=lambda report: (report[0].status == OUT_OF_MEMORY, report[1]))[0]
        status = INTERRUPTED if outcome.status == TIMED_OUT and search.seconds_left < limit else outcome.status
        return dataclasses.replace(outcome, status=status, seconds=max(seconds for *_, seconds in reports))

    @contextlib.contextmanager
    def _sandboxed(self) -> Iterator[None]:
        """From the snapshot. The ranks fail together, and those of one node read back what any of them writes."""
        with tempfile.TemporaryDirectory(prefix="apir-", ignore_cleanup_errors=True) as own:
            folder = next(filter(os.path.isdir, self._world.gather_objects(own, _WHAT)))
            with failing_together(self._world), writes_set_aside(folder):
                self._snapshot.reset()
                set_global_states(self._states)
                yield

    def _measure(self, deadline: float) -> Outcome:
        job, device, times, peak = self.job, self._device, [], None
        warmup, batches = max(self.warmup, STEPS_GAUGED), job.batches_per_update
        gauge = Gauge(device, self.limits.memory, lambda: state_of(job.models, job.optimizers))
        with contextlib.closing(gauge):
            for step in range(warmup + self.steps):
                began = now(device)
                for number in range(step * batches, (step + 1) * batches):
                    batch = map_tensors(torch.clone, self.global_batch)
                    with at_full_speed() if step >= warmup else contextlib.nullcontext():
                        steps.train_step(self.trial, job, batch, self.joined, self.epoch, self.first_step + number)
                    del batch
                seconds = now(device) - began
                gauge.end_step()
                reports = self._world.gather_objects((seconds, gauge.peak or 0, time.monotonic() > deadline), _WHAT)
                seconds, peak, is_late = map(max, zip(*reports))
                times.append(seconds)
                if message := excess(peak, self.limits.memory):
                    return Outcome(OUT_OF_MEMORY, peak_memory=peak, detail=message)
                if is_late and len(times) < warmup + self.steps:
                    return Outcome(TIMED_OUT, detail=f"after {len(times)} of {warmup + self.steps} steps")
        return Outcome(OK, statistics.median(times[warmup:]), peak or None)

    def _apply(self, candidate: Candidate, is_trial: bool = False) -> None:
        settings = self._settings_of(candidate)
        for forward in self._snapshot.forwards:
            forward.impose(settings, is_trial)
            if forward.model not in self.job.models:
                forward.override = None  # A copy takes its micro-batches from its original.
