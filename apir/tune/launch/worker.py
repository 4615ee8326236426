"""One node's share of a task: launching the job, watching it, and saying how it ended."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from apir.cost.units import bytes_text
from apir.errors import Error
from apir.tune.job import protocol
from apir.tune.launch.config import Config
from apir.tune.launch.confinement import Confinement
from apir.tune.launch.launches import SETTINGS, Launch, launch_of, settings_of, write_script
from apir.tune.launch.logs import Log
from apir.tune.launch.nodes import PAUSE, Nodes
from apir.tune.launch.processes import Processes, kernel_kills
from apir.tune.search import CRASHED, OK, OUT_OF_MEMORY, TIMED_OUT, Outcome

TRIAL, PREDICT, BEST, FINAL = "trial", "predict", "best", "final"
_STREAMS = ".streams"
TRIAL_GRACE, FINAL_GRACE = 3.0, 60.0
"""Seconds between SIGTERM and SIGKILL. The final run may want to save a checkpoint."""


class Task(NamedTuple):
    kind: str
    candidate: int
    """Its place among the space's candidates."""
    port: int = 0
    number: int = 0
    seconds: float = math.inf
    predict: Sequence[int] = ()


class Worker:
    def __init__(self, config: Config, nodes: Nodes, output: Path, lock: int, show: Callable[[str], None]) -> None:
        self._config, self._nodes, self._output, self._lock, self._show = config, nodes, output, lock, show
        self._candidates, self._confinement = config.space.candidates(), Confinement(config)
        # Resident memory stands in where the job cannot say, and where it is the device's.
        self._watches_memory = not (config.uses_apir or config.metric.memory_pattern or torch.cuda.is_available())

    def folder_of(self, task: Task) -> Path:
        """Its log lies beside it. Nodes may share the output folder."""
        name = {TRIAL: f"trials/{task.number:03}", PREDICT: "trials/predict", BEST: "best", FINAL: "final"}[task.kind]
        return self._output / (name + f"-node{self._nodes.rank}" * bool(self._nodes.rank))

    def perform(self, task: Task) -> Outcome:
        """The outcome on which all nodes agree."""
        config, candidate, folder = self._config, self._candidates[task.candidate], self.folder_of(task)
        if task.kind == BEST:
            self._show(f"to run it: {shlex.quote(str(write_script(config, self._nodes, candidate, folder)))}")
            return self._nodes.agree(Outcome(OK))
        stage = config.final if task.kind == FINAL else config.trial
        # An interrupted trial leaves files behind. What a final run has written is the user's.
        shutil.rmtree(folder / _STREAMS if task.kind == FINAL else folder, ignore_errors=True)
        launch = launch_of(config, self._nodes, task.port, candidate, stage, folder)
        if config.uses_apir and task.kind != FINAL:
            self._order(task).save(folder / SETTINGS)
        start = time.monotonic()
        own = self._run(task, launch, folder)
        outcome = self._nodes.agree(dataclasses.replace(own, seconds=time.monotonic() - start))
        is_unmeasured = task.kind == TRIAL and outcome.status == OK and outcome.metric is None
        return dataclasses.replace(outcome, status=CRASHED) if is_unmeasured else outcome

    def _order(self, task: Task) -> protocol.Order:
        config, metric = self._config, self._config.metric
        return protocol.Order(
            settings_of(config, self._candidates[task.candidate]),
            self.folder_of(task),
            metric.warmup,
            metric.steps or protocol.Order.steps,
            config.limits.memory,
            stop=metric.pattern is None,
            predict=[settings_of(config, self._candidates[index]) for index in task.predict],
        )

    def _run(self, task: Task, launch: Launch, folder: Path) -> Outcome:
        config, raw, is_final = self._config, folder / _STREAMS, task.kind == FINAL
        command = [*launch.launcher, "--redirects=3", f"--log-dir={raw}", *launch.program]
        inherited = {name: value for name, value in os.environ.items() if name != protocol.VARIABLE}
        env, size = {"PYTHONUNBUFFERED": "1"} | inherited | launch.env, config.space.devices_per_node
        ranks, kills = range(self._nodes.rank * size, (self._nodes.rank + 1) * size), kernel_kills()
        confined = command if is_final else [*self._confinement.prefix(folder), *command]
        raw.mkdir(exist_ok=True)
        with folder.with_suffix(".log").open(
            "a" if is_final else "w", encoding="utf-8", errors="backslashreplace"
        ) as file:
            print("$", shlex.join(command), file=file)
            log = Log(file, raw, ranks, config.metric, self._show if is_final else None)
            grace = FINAL_GRACE if is_final else TRIAL_GRACE
            processes = Processes(confined, env, config.directory, log.launchers_output, grace, self._lock)
            try:
                ending, resident = self._watch(task, processes, log)
                if isinstance(ending, Outcome) or ending:
                    self._nodes.stop_all(ending.status if isinstance(ending, Outcome) else CRASHED)
            finally:
                processes.end(meanwhile=self._nodes.beat)
                log.read(is_over=True)
                shutil.rmtree(raw, ignore_errors=True)
        if isinstance(ending, int):
            ending = Outcome(CRASHED, detail=log.cause(ending)) if ending else Outcome(OK)
        if not is_final and re.search("Permission denied|Read-only file system", ending.detail):
            ending = dataclasses.replace(ending, detail=f"{ending.detail} (see trial.writable)")
        if ending.status == CRASHED and log.was_killed() and kernel_kills() > kills:
            ending = Outcome(OUT_OF_MEMORY, detail="the kernel killed a rank")
        return self._judge(task, dataclasses.replace(ending, peak_memory=resident or None), log)

    def _watch(self, task: Task, processes: Processes, log: Log) -> tuple[Outcome | int, int]:
        """Why the job is to be stopped, or its exit status; and its resident memory."""
        metric, limit = self._config.metric, self._config.limits.memory or math.inf
        deadline, resident = time.monotonic() + task.seconds, 0
        while (status := processes.poll()) is None:
            log.read()
            if self._watches_memory and task.kind == TRIAL:
                resident = max(resident, processes.resident_peak())
            if resident > limit:
                return Outcome(OUT_OF_MEMORY, detail=f"used {bytes_text(resident)} of {bytes_text(limit)}"), resident
            if metric.steps and len(log.matches()) >= metric.warmup + metric.steps:
                return Outcome(OK), resident
            if time.monotonic() > deadline:
                return Outcome(TIMED_OUT, detail=f"still running after {task.seconds:.4g} s"), resident
            if stopped := self._nodes.stopped_by():
                return Outcome(stopped[1], detail=f"stopped by node {stopped[0]}"), resident
            time.sleep(2 * PAUSE)
        # A node that has measured enough stops its ranks, and ranks here may then fail before this one notices.
        stopped = self._nodes.stopped_by()
        return (0 if stopped and stopped[1] == OK else status), resident

    def _judge(self, task: Task, ending: Outcome, log: Log) -> Outcome:
        """With what the job itself has said."""
        result = protocol.read_result(self.folder_of(task)) if self._config.uses_apir else None
        peak = result.peak_memory if result else ending.peak_memory
        if result and result.status in (protocol.OUT_OF_MEMORY, protocol.INVALID):
            status = OUT_OF_MEMORY if result.status == protocol.OUT_OF_MEMORY else CRASHED
            return Outcome(status, peak_memory=peak, detail=result.message)
        if result and result.steps == self._config.metric.steps and not self._config.metric.pattern:
            # The search itself has ended the job in mid-course. How it then exits says nothing about the candidate.
            ending = Outcome(OK)
        # A rank that runs out may leave the others waiting.
        if ending.status in (CRASHED, TIMED_OUT) and (words := log.out_of_memory(only_errors=ending.status != CRASHED)):
            return Outcome(OUT_OF_MEMORY, peak_memory=peak, detail=words)
        if ending.status == OK and task.kind != FINAL:
            self._check_that_it_listened(result, task)
        if ending.status != OK or task.kind != TRIAL:
            return dataclasses.replace(ending, peak_memory=peak)
        try:
            peak = log.peak_memory() or peak
            if self._config.metric.pattern:
                return Outcome(OK, self._config.metric.of(log.matches()), peak)
        except Error as error:
            # Another node may have the metric.
            return Outcome(OK, peak_memory=peak, detail=str(error))
        if result and result.status == protocol.OK:
            self._check_the_batch(result.rows, task)
            return Outcome(OK, result.step_time, peak)
        return Outcome(OK, peak_memory=peak, detail="the job ended before its warm-up did; see metric.warmup")

    def _check_the_batch(self, rows: int | None, task: Task) -> None:
        """A flag or a key can change it, and the least work would then win."""
        for number in range(1, task.number) if self._config.delivery.wired - {"folder"} else ():
            earlier = protocol.read_result(self.folder_of(task._replace(number=number)))
            if earlier and earlier.rows not in (None, rows):
                raise Error(
                    f"a step had {earlier.rows} rows in trial {number} and {rows} in trial {task.number}, so their "
                    "times cannot be compared; leave micro_batch_size to apir, give microbatches a flag or a key too, "
                    "or measure a rate with metric.pattern"
                )

    def _check_that_it_listened(self, result: protocol.Result | None, task: Task) -> None:
        """Otherwise every trial would measure the same thing, or nothing."""
        config, log = self._config, self.folder_of(task).with_suffix(".log")
        if result is None and not config.metric.pattern:
            raise Error(f"the job trained no model with apir (see {log}); for another job, give metric.pattern")
        if result is None and (names := ", ".join(config.delivery.left_to_apir)):
            raise Error(
                f"the job trained no model with apir (see {log}), so {names} must be under flags or job_config.keys"
            )
