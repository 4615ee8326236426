"""The config of `apir-tune search`, checked in full before anything is launched."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from apir.errors import Error, warn
from apir.formats import values
from apir.formats.documents import read_document
from apir.ir.mesh import MAX_RANKS
from apir.strategy import Strategy, with_options
from apir.tune.launch import metric as metrics
from apir.tune.launch.delivery import Delivery, Stage, read_stage
from apir.tune.launch.state import SCRIPT
from apir.tune.launch.text import arguments, text, variables
from apir.tune.search import EVERYTHING, Limits, Objective, Space, switches
from apir.tune.search.candidate import BUILT_IN, STRATEGY_FIELDS
from apir.tune.search.space import MODEL_SIZES

VERSION = 1
DEFAULT_TRIAL_SECONDS = 1800.0
TORCHRUN = (sys.executable, "-P", str(Path(__file__).with_name("torchrun.py")))
_KEYS = (
    "version", "command", "directory", "env", "launcher", "nodes", "devices_per_node", "master", "node_timeout",
    "batch_size", "model", "search", "flags", "job_config", "apir", "predict", "metric", "objective", "fastest",
    "limits", "prune", "trial", "final",
)  # fmt: skip
_NO_DEFAULT_AT_NONE = ("directory", "name", "search", "prune", "predict", "apir", "trial_time", "warmup")
_LIMITS = {"trials": values.count, "trial_time": values.seconds, "total_time": values.seconds, "memory": values.size}


@dataclass(frozen=True)
class Config:
    delivery: Delivery
    directory: Path
    env: Mapping[str, str]
    launcher: tuple[str, ...]
    nodes: int
    master: tuple[str, int] | None
    node_timeout: float
    space: Space
    uses_apir: bool
    predicts: bool
    metric: metrics.Metric
    objective: Objective
    limits: Limits
    prune: frozenset[str]
    trial: Stage
    final: Stage
    runs_final: bool
    writable: tuple[Path, ...]
    """Where a trial's writes last."""

    def identity(self) -> dict[str, Any]:
        """By key, all that decides what a trial measures."""
        space = self.space
        return self.delivery.identity() | {
            "env": self.env,
            "nodes": self.nodes,
            "devices_per_node": space.devices_per_node,
            "batch_size": space.batch_size,
            "search": space.choices,
            "apir": self.uses_apir,
            "metric": dataclasses.asdict(self.metric) | {"direction": self.objective.direction},
            "limits.memory": self.limits.memory,
            "trial": dataclasses.asdict(self.trial),
        }

    def policy(self) -> dict[str, Any]:
        """By key, what may change between two runs, at the cost of a note."""
        limits = self.limits
        return {
            "limits": [limits.trials, limits.trial_seconds, limits.total_seconds],
            "objective": [self.objective.goal, self.objective.fastest],
            "prune": sorted(self.prune),
            "model": self.space.model,
            "directory": str(self.directory),
            SCRIPT: self.delivery.script_digest(),
        }


def read_config(path: Path) -> Config:
    given, typed = read_document(path), read_document(path, typed=True)
    try:
        return _config(_filled("", given, _KEYS), typed, path.absolute().parent)
    except Error as error:
        raise Error(f"{path}: {error}") from None


def read_address(key: str, given: Any) -> tuple[str, int]:
    if not (found := re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]+)", text(key, given).strip())):
        values.refuse(key, given, "the first node's host and a port, as in first-node:29400")
    return found[1] or found[2], values.count(f"the port in {key}", found[3], most=65535)


def _filled(key: str, section: Any, known: Any) -> dict[str, Any]:
    """A key that is empty or `none` has its default, unless `none` could mean something else there."""
    table = {name: value for name, value in values.table(key, section, known).items() if value is not None}
    return {name: value for name, value in table.items() if values.word(value) != "none" or name in _NO_DEFAULT_AT_NONE}


def _config(given: dict[str, Any], typed: dict[str, Any], folder: Path) -> Config:
    """`given` has text for all numbers. Values that reach the job with a type come from `typed`."""
    values.check_version(given.get("version", VERSION), VERSION)
    directory = (folder / Path(text("directory", given.get("directory", "."))).expanduser()).resolve()
    if not directory.is_dir():
        raise Error(f"directory: there is no folder {directory}")
    nodes = values.count("nodes", given.get("nodes", 1), most=MAX_RANKS)
    space = _space(given, typed, nodes)
    trial, final = (read_stage(name, given.get(name), given.get(name) and typed[name]) for name in ("trial", "final"))
    delivery = Delivery(given, typed, space, directory, (trial, final))
    section = _filled("metric", given.get("metric"), metrics.KEYS)
    metric = metrics.read_metric(section)
    uses_apir = _uses_apir(given.get("apir", "auto"), metric, delivery, space)
    limits = {
        name: _LIMITS[name](f"limits.{name}", value)
        for name, value in _filled("limits", given.get("limits"), _LIMITS).items()
    }
    return Config(
        delivery=delivery,
        directory=directory,
        env=variables("env", given.get("env")),
        launcher=_launcher(arguments("launcher", given.get("launcher"))),
        nodes=nodes,
        master=read_address("master", given["master"]) if "master" in given else None,
        node_timeout=values.seconds("node_timeout", given.get("node_timeout", 120)),
        space=space,
        uses_apir=uses_apir,
        predicts=values.truth("predict", given.get("predict", True)) and uses_apir,
        metric=metric,
        objective=_objective(given, section, metric),
        limits=Limits(
            int(limits.get("trials", 0)) or None,
            limits.get("trial_time", DEFAULT_TRIAL_SECONDS),
            limits.get("total_time"),
            limits.get("memory"),
        ),
        prune=switches(given.get("prune")),
        trial=trial,
        final=final,
        runs_final=values.truth("final.run", (given.get("final") or {}).get("run") or False),
        writable=_writable((given.get("trial") or {}).get("writable"), directory),
    )


def _launcher(given: tuple[str, ...]) -> tuple[str, ...]:
    """Plain torchrun, with any options, is apir's own. Another way to meet is the user's choice of address."""
    is_torchrun = given[:1] == ("torchrun",) and not any("rdzv" in each or "standalone" in each for each in given)
    return (*TORCHRUN, *given[1:]) if is_torchrun or not given else given


def _writable(given: Any, directory: Path) -> tuple[Path, ...]:
    names = arguments("trial.writable", [given] if isinstance(given, str) else given)
    paths = tuple((directory / Path(name).expanduser()).resolve() for name in names)
    for path in (path for path in paths if not path.exists()):
        raise Error(f"trial.writable: there is no {path}")
    return paths


def _space(given: dict[str, Any], typed: dict[str, Any], nodes: int) -> Space:
    per_node = given.get("devices_per_node", "auto")
    if values.word(per_node) == "auto":
        per_node = torch.cuda.device_count() or 1
    per_node = values.count("devices_per_node", per_node, most=MAX_RANKS // nodes)
    batch_size = values.count("batch_size", given["batch_size"]) if "batch_size" in given else None
    sizes = _filled("model", given.get("model"), MODEL_SIZES)
    model = {name: values.count(f"model.{name}", size) for name, size in sizes.items()}
    if values.word(settings := given.get("search", "auto")) == "auto":
        settings = EVERYTHING
    elif "own" in (settings := values.table("search", settings)):
        settings["own"] = typed["search"]["own"]
    return Space(settings, nodes * per_node, batch_size, per_node, model)


def _objective(given: dict[str, Any], section: dict[str, Any], metric: metrics.Metric) -> Objective:
    direction = values.word(section.get("direction", "min"))
    direction = {"minimize": "min", "maximize": "max"}.get(direction, section.get("direction", "min"))
    name = text("metric.name", section.get("name", "metric" if metric.pattern else Objective.name))
    objective = Objective(given.get("objective", "speed"), direction, name, given.get("fastest", Objective.fastest))
    if not metric.pattern and objective.direction == "max":
        raise Error("metric.direction is max, but without metric.pattern the metric is the time of a step")
    return objective


def _uses_apir(given: Any, metric: metrics.Metric, delivery: Delivery, space: Space) -> bool:
    """Only an apir script can be timed without a pattern, or take a setting that has no flag or key."""
    unwired = [name for name in space.choices if name not in delivery.wired]
    for name in (name for name in unwired if name not in BUILT_IN):
        if name not in STRATEGY_FIELDS:
            raise Error(f"search.own.{name} would not reach the job; name it under flags or job_config.keys")
        for value in space.choices[name] or ():
            with_options(Strategy(), {name: values.loose(value)})
    needs = ["metric.pattern is not given"] * (not metric.pattern)
    needs += [f"search.{name} has no flag or key" for name in delivery.left_to_apir]
    if values.word(given) == "auto":
        if not needs and (fixed := ", ".join(delivery.fixed_and_unwired)):
            warn(f"no flag or key gives the job {fixed}; say apir: true for an apir script, or false if it is built in")
        return bool(needs)
    if not (uses_apir := values.truth("apir", given)) and needs:
        raise Error(f"apir is false, but {needs[0]}")
    return uses_apir
