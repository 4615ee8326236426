"""The config of `apir-tune search`, resolved and checked in full before anything is launched."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch

from apir.errors import Error, warn
from apir.formats import values
from apir.formats.documents import read_document
from apir.ir.mesh import MAX_RANKS
from apir.strategy import Strategy, with_options
from apir.tune.launch.job_command import JobCommand
from apir.tune.launch.schema import VERSION, ConfigFile, Count, HostAndPort, validate
from apir.tune.launch.state import SCRIPT
from apir.tune.search.pruning import switches
from apir.tune.search.records import Limits, Objective
from apir.tune.search.space import BUILT_IN, EVERYTHING, STRATEGY_FIELDS, SearchSpace

TORCHRUN = (sys.executable, "-P", str(Path(__file__).with_name("torchrun.py")))
_TYPED = {"search": "own", "job_config": "keys", "trial": "set", "final": "set"}
"""In each of these sections, the key whose values reach the job with their types, and not as the text typed."""


def read_config(path: Path, max_trials: str | None = None, master: str | None = None) -> SearchConfig:
    """`max_trials` and `master` are from the command line, and override the file."""
    document, typed = read_document(path), read_document(path, typed=True)
    for section, key in _TYPED.items():
        if isinstance(given := document.get(section), dict) and key in given:
            document[section] = given | {key: typed[section][key]}
    trials = validate(Count | None, max_trials, "--max-trials")
    address = validate(HostAndPort | None, master, "--master")
    try:
        if values.word(version := document.get("version")) != "none":
            values.check_version(version, VERSION)
        return SearchConfig(validate(ConfigFile, document), path.absolute().parent, trials, address)
    except Error as error:
        raise Error(f"{path}: {error}") from None


class SearchConfig:
    def __init__(self, file: ConfigFile, folder: Path, max_trials: int | None, master: tuple[str, int] | None) -> None:
        """Paths in the file are relative to `folder`."""
        self.directory = (folder / Path(file.directory).expanduser()).resolve()
        if not self.directory.is_dir():
            raise Error(f"directory: there is no folder {self.directory}")
        self.env, self.metric, self.trial, self.final = file.env, file.metric, file.trial, file.final
        self.nodes, self.master, self.node_timeout = file.nodes, master or file.master, file.node_timeout
        self.launcher = _launcher(file.launcher)
        self.space = _space(file)
        self.command = JobCommand(file, self.space, self.directory)
        self.uses_apir = _uses_apir(file, self.command, self.space)
        self.predicts = file.predict and self.uses_apir
        name = file.metric.name or ("metric" if file.metric.pattern else Objective.name)
        self.objective = Objective(file.objective, file.metric.direction, name, file.fastest)
        limits = file.limits
        self.limits = Limits(max_trials or limits.trials, limits.trial_time, limits.total_time, limits.memory)
        self.prune = switches(file.prune)
        self.writable = [(self.directory / Path(name).expanduser()).resolve() for name in file.trial.writable]
        """Where a trial's writes last."""
        if missing := [path for path in self.writable if not path.exists()]:
            raise Error(f"trial.writable: there is no {missing[0]}")

    def identity(self) -> dict[str, Any]:
        """By key, all that decides what a trial measures. A search resumes only if it is the same."""
        return self.command.identity() | {
            "env": self.env,
            "nodes": self.nodes,
            "devices_per_node": self.space.devices_per_node,
            "batch_size": self.space.batch_size,
            "search": self.space.choices,
            "apir": self.uses_apir,
            "metric": self.metric.model_dump(exclude={"name"}) | {"steps": self.metric.measured_steps},
            "limits.memory": self.limits.memory,
            "trial": self.trial.model_dump(exclude={"writable"}),
        }

    def policy(self) -> dict[str, Any]:
        """By key, what may change between two runs, at the cost of a note."""
        return {
            "limits": [self.limits.trials, self.limits.trial_seconds, self.limits.total_seconds],
            "objective": [self.objective.goal, self.objective.fastest],
            "prune": sorted(self.prune),
            "model": self.space.model,
            "directory": str(self.directory),
            SCRIPT: self.command.script_digest(),
        }


def _launcher(given: list[str]) -> list[str]:
    """`torchrun`, with any options, means apir's own. With another rendezvous, the user has chosen where it listens."""
    is_torchrun = given[:1] == ["torchrun"] and not any("rdzv" in each or "standalone" in each for each in given)
    return [*TORCHRUN, *given[1:]] if is_torchrun or not given else given


def _space(file: ConfigFile) -> SearchSpace:
    per_node = file.devices_per_node or torch.cuda.device_count() or 1
    if file.nodes * per_node > MAX_RANKS:
        values.refuse("devices_per_node", per_node, f"a whole number from 1 to {MAX_RANKS // file.nodes}")
    settings = EVERYTHING if values.word(file.search) == "auto" else file.search
    sizes = file.model.model_dump(exclude_none=True)
    return SearchSpace(settings, file.nodes * per_node, file.batch_size, per_node, sizes)


def _uses_apir(file: ConfigFile, command: JobCommand, space: SearchSpace) -> bool:
    """Only an apir script can be timed without a pattern, or take a setting that has no flag or key."""
    for name, choices in space.choices.items():
        if name in command.wired or name in BUILT_IN:
            continue
        if name not in STRATEGY_FIELDS:
            raise Error(f"search.own.{name} would not reach the job; name it under flags or job_config.keys")
        for value in choices or ():
            with_options(Strategy(), {name: values.loose(value)})
    needs = [] if file.metric.pattern else ["metric.pattern is not given"]
    needs += [f"search.{name} has no flag or key" for name in command.left_to_apir]
    if file.apir is None:
        if not needs and (fixed := ", ".join(command.fixed_and_unwired)):
            warn(f"no flag or key gives the job {fixed}; say apir: true for an apir script, or false if it is built in")
        return bool(needs)
    if not file.apir and needs:
        raise Error(f"apir is false, but {needs[0]}")
    return file.apir
