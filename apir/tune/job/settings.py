"""Settings from outside a script, which replace its mesh and options: a search's candidate, or the best that it found.

APIR_SETTINGS names a JSON or YAML file. With a `trial` in it, the job is being measured. What the settings do not name
stays as the script gave it, if it still can.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from apir.errors import Error
from apir.formats import values
from apir.formats.documents import read_document, write_document
from apir.frontend.guards.invocation import names_of
from apir.frontend.structure import flatten, leaf_paths
from apir.ir.mesh import DATA_AXES, MAX_MICROBATCHES, STAGE_AXIS, Mesh, mesh_for_job
from apir.launchers import SETTINGS_VARIABLE
from apir.passes.sharding.microbatches import MICROBATCHES_PER_STAGE
from apir.schedule.builtin import DEFAULT_SCHEDULE, custom_schedule, placement_for, placement_of
from apir.strategy import Layouts, Strategy, options_for_passes, read_options, with_options

VERSION = 1
_KIN = {"zero-bubble": "zbv", "zbv": "zero-bubble"}


@dataclass(frozen=True)
class Settings:
    mesh: Mapping[str, int] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those of `apir.compile`. The others stay as the script gave them."""
    micro_batch_size: int | None = None
    """The samples of one data rank in one micro-batch. It overrides `microbatches`."""

    def __post_init__(self) -> None:
        for name, table in (("mesh", {} if self.mesh is None else self.mesh), ("options", self.options)):
            if not isinstance(table, Mapping) or not all(isinstance(key, str) for key in table):
                raise Error(f"{name} must hold names with values, not {table!r:.40}")
        if self.mesh is not None:
            object.__setattr__(self, "mesh", dict(Mesh(**self.mesh)))
        # Whether a schedule suits the number of virtual stages is known only beside the script's options.
        with_options(Strategy(schedule="gpipe"), {k: v for k, v in self.options.items() if k != "virtual_stages"})
        if self.micro_batch_size is not None:
            _check_count("micro_batch_size", self.micro_batch_size, 1)
            if self.mesh is None:
                raise Error("micro_batch_size counts the samples of one data rank, so it needs a mesh")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_document(Path(path), {"version": VERSION, **dataclasses.asdict(self)})

    def mesh_for(self, own: Mesh) -> Mesh:
        """The script's other axes stay with one rank each, since its annotations may name them."""
        return own if self.mesh is None else Mesh(**dict.fromkeys(own, 1) | dict(self.mesh))


@dataclass(frozen=True)
class TrialOrder:
    """A trial. The job reads and writes no checkpoints, and leaves its figures in `folder`."""

    settings: Settings
    folder: str | os.PathLike[str]
    warmup: int = 2
    steps: int = 5
    memory_limit: float | None = None
    """Bytes of tensors on each rank."""
    stop: bool = True
    """Whether the job exits once the steps are timed."""
    predict: Sequence[Settings] = ()
    """Candidates to predict, in place of training."""

    def __post_init__(self) -> None:
        _check_count("warmup", self.warmup, 0)
        _check_count("steps", self.steps, 1)
        if self.memory_limit is not None and not (type(self.memory_limit) in (int, float) and self.memory_limit > 0):
            raise Error(f"memory_limit={self.memory_limit!r}: give a positive number of bytes")
        object.__setattr__(self, "folder", os.path.abspath(self.folder))

    def save(self, path: str | os.PathLike[str]) -> None:
        trial = dataclasses.asdict(self)
        write_document(Path(path), {"version": VERSION, **trial.pop("settings"), "trial": trial})


@dataclass
class SettingsOverride:
    """What a compiled model keeps once settings have replaced its mesh and options."""

    own_mesh: Mesh
    """The one that the script gave, by which it cuts its data."""
    micro_batch_size: int | None = None
    surveyed: Strategy | None = None
    """The script's options, in a run that only predicts."""
    largest_batch: int = 0


def current_settings() -> Settings | None:
    return _read(path)[0] if (path := os.environ.get(SETTINGS_VARIABLE)) else None


def current_order() -> TrialOrder | None:
    return _read(path)[1] if (path := os.environ.get(SETTINGS_VARIABLE)) else None


def running_mesh(own: Mesh) -> Mesh:
    """That of a model which the script compiles for `own`."""
    return own if (settings := current_settings()) is None else settings.mesh_for(own)


def loading_mesh(own: Mesh, running: Mesh) -> Mesh:
    """The script cuts its data by its own mesh, so only there do the ranks' samples make the same global batch."""
    if own == running:
        return running
    own = mesh_for_job(own)
    ranks = range(running.size)
    is_alike = own.size != running.size or all(own.data_rank_of(each) == running.data_rank_of(each) for each in ranks)
    return running if is_alike else own


@cache
def _read(path: str) -> tuple[Settings, TrialOrder | None]:
    try:
        document = read_document(Path(path).expanduser())
        values.check_version(document.pop("version", VERSION), VERSION)
        if "settings" in document:
            raise Error("it is a search's summary; give best/settings.json, which lies beside it")
        trial = document.pop("trial", None)
        settings = _settings_from(document)
        if trial is None:
            return settings, None
        try:
            rest = {"folder": trial["folder"], "predict": list(map(_settings_from, trial["predict"]))}
            return settings, TrialOrder(settings, **values.loose(trial) | rest)
        except (TypeError, KeyError):
            raise Error("its trial is not as apir-tune writes one; leave it out") from None
    except Error as error:
        raise Error(f"{SETTINGS_VARIABLE}={path}: {error}") from None


def _settings_from(document: dict[str, Any]) -> Settings:
    names = [each.name for each in dataclasses.fields(Settings)]
    if unknown := [name for name in document if name not in names]:
        raise Error(f"there is no setting {unknown[0]!r}; the file holds {', '.join(names)}")
    options = read_options(values.table("options", document.get("options")))
    return Settings(**values.loose(document) | {"options": options})


def _check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise Error(f"{name}={value!r}: give a whole number of at least {least}")


def adapted(own: Mesh, strategy: Strategy, settings: Settings, is_trial: bool = False) -> tuple[Mesh, Strategy]:
    """Under `micro_batch_size`, `microbatches` waits for the batch."""
    mesh, options = settings.mesh_for(own), dict(settings.options)
    ranks = mesh.get(STAGE_AXIS, 1)
    if settings.micro_batch_size is not None:
        options["microbatches"] = None
    if "schedule" not in options:
        options |= _schedule(strategy, options, ranks, own.get(STAGE_AXIS, 1))
    elif "virtual_stages" not in options and not _suits(options["schedule"], strategy.virtual_stages):
        options["virtual_stages"] = None
    if is_trial and strategy.autotune:
        # Its own experiments would be timed too.
        options["autotune"] = False
    if "inputs" not in options:
        options["inputs"] = _on_all_data_axes(strategy.inputs, mesh)
    strategy = with_options(strategy, options)
    count = len(placement_for(options_for_passes(strategy), ranks))
    if "stages" not in options and strategy.stages is not None and len(strategy.stages) != count - 1:
        strategy = dataclasses.replace(strategy, stages=None)
    return mesh, strategy


def microbatch_count(mesh: Mesh, samples: int, size: int) -> int:
    """So that none has more than `size` samples."""
    local = math.ceil(samples / math.prod(axis.size for axis in mesh.data_axes))
    return min(max(math.ceil(local / size), 1), MAX_MICROBATCHES)


def cut_for(mesh: Mesh, strategy: Strategy, samples: int, size: int | None) -> Strategy:
    if size is None:
        return strategy
    count = microbatch_count(mesh, samples, size)
    return dataclasses.replace(strategy, microbatches=None if count == mesh.get(STAGE_AXIS, 1) == 1 else count)


def joined_count(mesh: Mesh, strategy: Strategy, batches: int, samples: int) -> int:
    """The micro-batches for so many joined batches, with `samples` in all: each is as small as in one batch alone."""
    stages = mesh.get(STAGE_AXIS, 1)
    each = strategy.microbatches or (MICROBATCHES_PER_STAGE * stages if stages > 1 else 1)
    return min(batches * each, microbatch_count(mesh, samples, 1))


def batch_size_of(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], strategy: Strategy
) -> tuple[int, list[Tensor]]:
    """A call's batch size and its tensors. It is where `inputs` says, or else the leading size of most tensors."""
    tree, leaves = flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    for glob, layout in strategy.inputs.items():
        for dim in (dim for dim, entry in enumerate(layout) if set(_names(entry)) & set(DATA_AXES)):
            paths = [path for leaf, path in zip(leaves, leaf_paths(tree)) if isinstance(leaf, Tensor)]
            for name, tensor in zip(names_of(forward, paths), tensors):
                if fnmatchcase(name, glob) and dim < tensor.dim():
                    return tensor.shape[dim], tensors
    sizes = [len(tensor) for tensor in tensors if tensor.dim() and len(tensor) > 1]
    return Counter(sizes).most_common(1)[0][0] if sizes else 1, tensors


def _schedule(strategy: Strategy, options: dict[str, Any], ranks: int, own_ranks: int) -> dict[str, Any]:
    name, virtual = strategy.schedule, options.get("virtual_stages", strategy.virtual_stages)
    if not isinstance(name, str):
        try:
            is_kept = options.get("microbatches", 0) is not None
            if is_kept and custom_schedule({**options, "schedule": name}, ranks):
                return {}
        except Error:
            pass
        name = DEFAULT_SCHEDULE
    if ranks == 1 < own_ranks:
        name, virtual = DEFAULT_SCHEDULE, options.get("virtual_stages")
    name = next((each for each in (name, _KIN.get(name)) if each and _suits(each, virtual)), "interleaved")
    return {"schedule": name, "virtual_stages": virtual}


def _suits(schedule: Any, virtual_stages: int | None) -> bool:
    try:
        return isinstance(schedule, str) and bool(placement_of(schedule, 1, virtual_stages))
    except Error:
        return False


def _on_all_data_axes(inputs: Layouts, mesh: Mesh) -> Layouts:
    """`inputs={"src": (None, "dp")}` says where the batch is, which `fsdp` must split too."""

    def widened(entry: Any, named: set[str]) -> Any:
        more = [axis.name for axis in mesh.data_axes if axis.name not in named]
        if not more or set(_names(entry)).isdisjoint(DATA_AXES):
            return entry
        names = [*_names(entry), *more]
        return (*(name for name in DATA_AXES if name in names), *(name for name in names if name not in DATA_AXES))

    return {
        glob: [widened(entry, {name for each in layout for name in _names(each)}) for entry in layout]
        for glob, layout in inputs.items()
    }


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
