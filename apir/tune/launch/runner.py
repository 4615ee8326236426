"""One node's share of a task: launching the job in its sandbox, watching it, and saying how it ended."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from apir.cost.units import bytes_text
from apir.errors import Error
from apir.formats import values
from apir.formats.cache_folder import location
from apir.formats.documents import write_atomically
from apir.launchers import SETTINGS_VARIABLE
from apir.tune.job import protocol
from apir.tune.job.settings import Settings, TrialOrder
from apir.tune.launch.config import SearchConfig
from apir.tune.launch.logs import JobLog
from apir.tune.launch.nodes import LOOPBACK, PAUSE, Nodes
from apir.tune.launch.supervisor import SCRATCH_VARIABLE, SupervisedJob, oom_kills
from apir.tune.sandbox import confine
from apir.tune.search.outputs import make_folder
from apir.tune.search.records import CRASHED, OK, OUT_OF_MEMORY, TIMED_OUT, Outcome, outcome_text
from apir.tune.search.space import BUILT_IN, Candidate

TRIAL, PREDICT, BEST, FINAL = "trial", "predict", "best", "final"
_STREAMS = ".streams"
TRIAL_GRACE, FINAL_GRACE = 3.0, 60.0
"""Seconds between SIGTERM and SIGKILL. The final run may want to save a checkpoint."""
SETTINGS = "settings.json"
DEFAULT_PORT = 29500
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
SANDBOX_METHODS = ("overlay", "redirect") if sys.platform == "linux" else ("redirect",)


class NodeTask(NamedTuple):
    kind: str
    candidate: int
    """Its index among the space's candidates."""
    port: int = 0
    number: int = 0
    seconds: float = math.inf
    predict: Sequence[int] = ()


class NodeRunner:
    def __init__(
        self, config: SearchConfig, nodes: Nodes, output: Path, lock: int, show: Callable[[str], None]
    ) -> None:
        self.config, self.nodes, self.output, self._lock, self.show = config, nodes, output, lock, show
        self._candidates, self._sandbox = config.space.candidates(), Sandbox(config)
        # Resident memory stands in where the job cannot say, and where it is the device's.
        self._watches_memory = not (config.uses_apir or config.metric.memory_pattern or torch.cuda.is_available())

    def folder_of(self, task: NodeTask) -> Path:
        """Its log lies beside it. Nodes may share the output folder."""
        name = {TRIAL: f"trials/{task.number:03}", PREDICT: "trials/predict", BEST: "best", FINAL: "final"}[task.kind]
        return self.output / (name + f"-node{self.nodes.rank}" * bool(self.nodes.rank))

    def perform(self, task: NodeTask) -> Outcome:
        """The outcome on which all nodes agree."""
        if task.kind == BEST:
            self.show(f"to run it: {shlex.quote(str(self._write_script(task)))}")
            return self.nodes.agree(Outcome(OK))
        folder = self.folder_of(task)
        # An interrupted trial leaves files behind. What a final run has written is the user's.
        shutil.rmtree(folder / _STREAMS if task.kind == FINAL else folder, ignore_errors=True)
        start = time.monotonic()
        own = self._run(task, folder)
        outcome = self.nodes.agree(dataclasses.replace(own, seconds=time.monotonic() - start))
        is_unmeasured = task.kind == TRIAL and outcome.status == OK and outcome.metric is None
        return dataclasses.replace(outcome, status=CRASHED) if is_unmeasured else outcome

    def follow(self) -> None:
        """Perform the tasks that node 0 announces, until it has no more."""
        while (given := self.nodes.next_task()) is not None:
            task = NodeTask(*given)
            self.show(f"{task.kind}{f' {task.number}' * (task.kind == TRIAL)}: {self._candidates[task.candidate]}")
            outcome = self.perform(task)
            if task.kind != BEST:
                self.show(f"  {outcome_text(outcome, self.config.objective)}")

    def _prepare(self, task: NodeTask) -> tuple[list[str], list[str], dict[str, str]]:
        """The launcher, the program that follows it, and more environment variables. It writes the files they name."""
        config, nodes, candidate = self.config, self.nodes, self._candidates[task.candidate]
        run, folder = config.final if task.kind in (BEST, FINAL) else config.trial, make_folder(self.folder_of(task))
        launcher = [*config.launcher, f"--nnodes={nodes.count}", f"--node-rank={nodes.rank}"]
        launcher += [f"--nproc-per-node={config.space.devices_per_node}"]
        launcher += [f"--master-addr={nodes.host}", f"--master-port={task.port}"]
        env = config.env | run.env
        if nodes.host == LOOPBACK and GLOO_INTERFACE not in os.environ:
            # Gloo would listen at the address of the machine's name.
            env.setdefault(GLOO_INTERFACE, "lo" if sys.platform == "linux" else "lo0")
        if config.uses_apir:
            (settings_of(config, candidate) if run is config.final else self._order(task)).save(folder / SETTINGS)
            env[SETTINGS_VARIABLE] = str(folder / SETTINGS)
        return launcher, config.command.program(candidate, run, folder), env

    def _write_script(self, task: NodeTask) -> Path:
        """The final run, for a shell."""
        launcher, program, env = self._prepare(task._replace(port=DEFAULT_PORT))
        lines = ["#!/bin/sh", f"cd {shlex.quote(str(self.config.directory))} || exit"]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
        path = self.folder_of(task) / "run.sh"
        write_atomically(path, "\n".join([*lines, f'exec {shlex.join([*launcher, *program])} "$@"\n']))
        path.chmod(path.stat().st_mode | 0o111)
        return path

    def _order(self, task: NodeTask) -> TrialOrder:
        config, metric = self.config, self.config.metric
        return TrialOrder(
            settings_of(config, self._candidates[task.candidate]),
            self.folder_of(task),
            metric.warmup,
            metric.measured_steps or TrialOrder.steps,
            config.limits.memory,
            stop=metric.pattern is None,
            predict=[settings_of(config, self._candidates[index]) for index in task.predict],
        )

    def _run(self, task: NodeTask, folder: Path) -> Outcome:
        config, raw, is_final = self.config, folder / _STREAMS, task.kind == FINAL
        launcher, program, more_env = self._prepare(task)
        command = [*launcher, "--redirects=3", f"--log-dir={raw}", *program]
        inherited = {name: value for name, value in os.environ.items() if name != SETTINGS_VARIABLE}
        env, size = {"PYTHONUNBUFFERED": "1"} | inherited | more_env, config.space.devices_per_node
        ranks, kills = range(self.nodes.rank * size, (self.nodes.rank + 1) * size), oom_kills()
        confined = command if is_final else [*self._sandbox.prefix(folder), *command]
        raw.mkdir(exist_ok=True)
        mode = "a" if is_final else "w"
        with folder.with_suffix(".log").open(mode, encoding="utf-8", errors="backslashreplace") as file:
            print("$", shlex.join(command), file=file)
            log = JobLog(file, raw, ranks, config.metric, self.show if is_final else None)
            grace = FINAL_GRACE if is_final else TRIAL_GRACE
            try:
                job = SupervisedJob(confined, env, config.directory, log.launchers_output, grace, self._lock)
            except OSError as error:
                raise Error(f"cannot start the job in {config.directory}: {error.strerror}") from None
            try:
                ending, resident = self._watch(task, job, log)
                if isinstance(ending, Outcome) or ending:
                    self.nodes.stop_all(ending.status if isinstance(ending, Outcome) else CRASHED)
            finally:
                job.end(meanwhile=self.nodes.heartbeat)
                log.read(is_over=True)
                shutil.rmtree(raw, ignore_errors=True)
        if isinstance(ending, int):
            ending = Outcome(CRASHED, detail=log.cause(ending)) if ending else Outcome(OK)
        if not is_final and re.search("Permission denied|Read-only file system", ending.detail):
            ending = dataclasses.replace(ending, detail=f"{ending.detail} (see trial.writable)")
        if ending.status == CRASHED and log.was_killed() and oom_kills() > kills:
            ending = Outcome(OUT_OF_MEMORY, detail="the kernel killed a rank")
        return self._judge(task, dataclasses.replace(ending, peak_memory=resident or None), log)

    def _watch(self, task: NodeTask, job: SupervisedJob, log: JobLog) -> tuple[Outcome | int, int]:
        """Why the job is to be stopped, or its exit status; and its resident memory."""
        metric, limit = self.config.metric, self.config.limits.memory or math.inf
        deadline, resident = time.monotonic() + task.seconds, 0
        while (status := job.poll()) is None:
            log.read()
            if self._watches_memory and task.kind == TRIAL:
                resident = max(resident, job.resident_peak())
            if resident > limit:
                return Outcome(OUT_OF_MEMORY, detail=f"used {bytes_text(resident)} of {bytes_text(limit)}"), resident
            if metric.measured_steps and len(log.matches()) >= metric.warmup + metric.measured_steps:
                return Outcome(OK), resident
            if time.monotonic() > deadline:
                return Outcome(TIMED_OUT, detail=f"still running after {task.seconds:.4g} s"), resident
            if stopped := self.nodes.stopped_by():
                return Outcome(stopped[1], detail=f"stopped by node {stopped[0]}"), resident
            time.sleep(2 * PAUSE)
        # A node that has measured enough stops its ranks, and ranks here may then fail before this one notices.
        stopped = self.nodes.stopped_by()
        return (0 if stopped and stopped[1] == OK else status), resident

    def _judge(self, task: NodeTask, ending: Outcome, log: JobLog) -> Outcome:
        """The ending, corrected by what the job has reported and logged."""
        result = protocol.read_result(self.folder_of(task)) if self.config.uses_apir else None
        peak = result.peak_memory if result else ending.peak_memory
        if result and result.status in (OUT_OF_MEMORY, protocol.INVALID):
            status = OUT_OF_MEMORY if result.status == OUT_OF_MEMORY else CRASHED
            return Outcome(status, peak_memory=peak, detail=result.message)
        if result and result.steps == self.config.metric.measured_steps and not self.config.metric.pattern:
            # The search itself has ended the job in mid-course. How it then exits says nothing about the candidate.
            ending = Outcome(OK)
        # A rank that runs out may leave the others waiting.
        if ending.status in (CRASHED, TIMED_OUT) and (words := log.out_of_memory(only_errors=ending.status != CRASHED)):
            return Outcome(OUT_OF_MEMORY, peak_memory=peak, detail=words)
        if result is None and ending.status == OK and task.kind != FINAL:
            self._check_that_apir_is_not_needed(task)
        if ending.status != OK or task.kind != TRIAL:
            return dataclasses.replace(ending, peak_memory=peak)
        try:
            peak = log.peak_memory() or peak
            if self.config.metric.pattern:
                return Outcome(OK, log.metric(), peak)
        except Error as error:
            # Another node may have the metric.
            return Outcome(OK, peak_memory=peak, detail=str(error))
        if result and result.status == OK:
            self._check_the_batch(result.rows, task)
            return Outcome(OK, result.step_time, peak)
        return Outcome(OK, peak_memory=peak, detail="the job ended before its warm-up did; see metric.warmup")

    def _check_the_batch(self, rows: int | None, task: NodeTask) -> None:
        """A flag or a key can change it, and the least work would then win."""
        for number in range(1, task.number) if self.config.command.wired - {"folder"} else ():
            earlier = protocol.read_result(self.folder_of(task._replace(number=number)))
            if earlier and earlier.rows not in (None, rows):
                raise Error(
                    f"a step had {earlier.rows} samples in trial {number} and {rows} in trial {task.number}, so their "
                    "times cannot be compared; leave micro_batch_size to apir, give microbatches a flag or a key too, "
                    "or measure a rate with metric.pattern"
                )

    def _check_that_apir_is_not_needed(self, task: NodeTask) -> None:
        """Otherwise every trial would measure the same thing, or nothing."""
        config, log = self.config, self.folder_of(task).with_suffix(".log")
        fault = f"the job trained no model with apir (see {log})"
        if not config.metric.pattern:
            raise Error(f"{fault}; for another job, give metric.pattern")
        if names := ", ".join(config.command.left_to_apir):
            raise Error(f"{fault}, so {names} must be under flags or job_config.keys")


def settings_of(config: SearchConfig, candidate: Candidate) -> Settings:
    """An own setting with a flag or a key is the job's business, even if apir has an option of its name."""
    theirs = {"microbatches", *config.command.wired} - set(BUILT_IN)
    options = {name: value for name, value in candidate.options.items() if name not in theirs}
    return Settings(dict(candidate.mesh), values.loose(options), candidate.micro_batch_size)


class Sandbox:
    """How this machine keeps a trial from changing the user's files."""

    def __init__(self, config: SearchConfig) -> None:
        self._directory = config.directory
        caches = _caches(os.environ | dict(config.env) | dict(config.trial.env))
        found = [(config.directory / Path(each).expanduser()).resolve() for each in caches]
        apart = [each for each in found if each.is_dir() and not config.directory.is_relative_to(each)]
        self._writable = [*config.writable, *apart]

    def prefix(self, folder: Path) -> list[str]:
        """What goes before the command of a trial that has this folder for itself."""
        return self._command(self._method, folder) if Path("/") not in self._writable else []

    def _command(self, method: str, *more: Path) -> list[str]:
        writable = [str(each.resolve()) for each in (*self._writable, *more)]
        return [sys.executable, "-I", "-S", confine.__file__, method, json.dumps(writable)]

    @cached_property
    def _method(self) -> str:
        causes = []
        for method in SANDBOX_METHODS:
            with tempfile.TemporaryDirectory(prefix="apir-") as scratch:
                command, env = [*self._command(method), "true"], os.environ | {SCRATCH_VARIABLE: scratch}
                tried = subprocess.run(command, cwd=self._directory, env=env, capture_output=True, text=True)
            if not tried.returncode:
                return method
            causes += tried.stderr.splitlines()[-1:]
        raise Error(
            f"this machine cannot keep a trial from changing your files ({'; '.join(causes)}). That needs Landlock "
            "or user namespaces, as from Linux 5.13. If trials may write anywhere, give trial.writable: [/]"
        )


def _caches(env: Mapping[str, str]) -> list[str]:
    """The caches of downloads and of compiled code. Each trial would otherwise fill them again."""
    home = env.get("XDG_CACHE_HOME", "~/.cache")
    hugging_face, hub = env.get("HF_HOME", f"{home}/huggingface"), env.get("TORCH_HOME", f"{home}/torch")
    usual = {
        "HF_HUB_CACHE": f"{hugging_face}/hub",
        "HF_DATASETS_CACHE": f"{hugging_face}/datasets",
        "HF_XET_CACHE": f"{hugging_face}/xet",
        "HF_MODULES_CACHE": f"{hugging_face}/modules",
        "TORCH_EXTENSIONS_DIR": f"{home}/torch_extensions",
        "TRITON_CACHE_DIR": "~/.triton/cache",
    }
    return [
        *(env.get(name) or path for name, path in usual.items()),
        f"{hub}/hub",
        *filter(None, [location(), env.get("TORCHINDUCTOR_CACHE_DIR")]),
    ]
