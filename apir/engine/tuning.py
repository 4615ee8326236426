"""`Engine.tune`: the search over launch settings, with each trial a few steps inside this job."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from apir.cost.cluster import Cluster
from apir.cost.measuring.timing import now
from apir.engine import steps
from apir.engine.context import Job
from apir.engine.data.exchange import Whole
from apir.engine.failures import failing_together
from apir.engine.stash import Stash
from apir.engine.surveying import with_first_call
from apir.engine.trial import Trial
from apir.errors import Error
from apir.rng import at_full_speed, fork_rng, get_global_states, set_global_states
from apir.tensor.convert import map_tensors
from apir.tune.job.memory import STEPS_GAUGED, Gauge, excess, is_out_of_memory, state_of
from apir.tune.job.predicting import predict
from apir.tune.job.settings import Settings
from apir.tune.sandbox.in_process import writes_set_aside
from apir.tune.search import CRASHED, INTERRUPTED, OK, OUT_OF_MEMORY, TIMED_OUT, Candidate, Outcome, Prediction, Search
from apir.tune.search.candidate import AXES

_WHAT = "Engine.tune"


@dataclass
class Trials:
    """Every rank runs each trial, and gets the same outcome. Use it inside `running`."""

    trial: Trial
    job: Job
    epoch: int
    first_step: int
    whole: Whole
    joined: int
    warmup: int
    steps: int
    memory: float | None
    cluster: Cluster | None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards all is as it was, but for the settings that have been `chosen`."""
        job = self.job
        self.chosen: Candidate | None = None
        self._world, self._device, self._mesh = job.world, job.device, job.running_mesh
        self._states = self._world.gather_objects(get_global_states(), _WHAT)[0]
        with fork_rng(self._device):
            self._stash = Stash(self.trial, job)
            try:
                yield
            except BaseException as error:
                # The frames of an interrupted step hold its graph, which would keep the parameters from moving.
                traceback.clear_frames(error.__traceback__)
                gc.collect()
                raise
            finally:
                self._stash.give_back()
                if self.chosen is not None:
                    self._impose(self.chosen)

    def settings_of(self, candidate: Candidate) -> Settings:
        """Axes that have no role are not searched, and stay."""
        free = {name: size for name, size in self._mesh.items() if name not in AXES}
        return Settings(dict(candidate.mesh) | free, candidate.options, candidate.micro_batch_size)

    def predict(self, candidates: list[Candidate]) -> list[Prediction] | None:
        listed = list(map(self.settings_of, candidates))
        with self._harmless():
            self._stash.lend()
            set_global_states(self._states)
            survey = with_first_call(
                self.trial,
                self.job,
                self.whole,
                self.joined,
                lambda call: predict(call, listed, self.memory, self.cluster),
            )
        return survey.predictions

    def run(self, search: Search, candidate: Candidate) -> Outcome:
        began, limit = time.monotonic(), search.limits.trial_seconds or math.inf
        try:
            with self._harmless():
                self._stash.lend()
                set_global_states(self._states)
                self._impose(candidate, is_trial=True)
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
    def _harmless(self) -> Iterator[None]:
        """The ranks fail together. Those of one node read back what any of them writes, until all are done."""
        with tempfile.TemporaryDirectory(prefix="apir-", ignore_cleanup_errors=True) as own:
            folder = next(filter(os.path.isdir, self._world.gather_objects(own, _WHAT)))
            with failing_together(self._world), writes_set_aside(folder):
                yield

    def _measure(self, deadline: float) -> Outcome:
        job, device, times, peak = self.job, self._device, [], None
        warmup, batches = max(self.warmup, STEPS_GAUGED), job.batches_per_update
        with contextlib.closing(Gauge(device, self.memory, lambda: state_of(job.models, job.optimizers))) as gauge:
            for step in range(warmup + self.steps):
                began = now(device)
                for number in range(step * batches, (step + 1) * batches):
                    whole = map_tensors(torch.clone, self.whole)
                    with at_full_speed() if step >= warmup else contextlib.nullcontext():
                        steps.train_step(self.trial, job, whole, self.joined, self.epoch, self.first_step + number)
                    del whole
                seconds = now(device) - began
                gauge.end_step()
                reports = self._world.gather_objects((seconds, gauge.peak or 0, time.monotonic() > deadline), _WHAT)
                seconds, peak, is_late = map(max, zip(*reports))
                times.append(seconds)
                if message := excess(peak, self.memory):
                    return Outcome(OUT_OF_MEMORY, peak_memory=peak, detail=message)
                if is_late and len(times) < warmup + self.steps:
                    return Outcome(TIMED_OUT, detail=f"after {len(times)} of {warmup + self.steps} steps")
        return Outcome(OK, statistics.median(times[warmup:]), peak or None)

    def _impose(self, candidate: Candidate, is_trial: bool = False) -> None:
        settings = self.settings_of(candidate)
        for forward in self._stash.forwards:
            forward.impose(settings, is_trial)
            if forward.model not in self.job.models:
                forward.override = None  # A copy takes its micro-batches from its original.
