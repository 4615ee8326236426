"""Settings from outside a script, which replace its mesh and options: a search's candidate, or the best that it found.

The environment variable names a JSON or YAML file. With a `trial` in it, the job is being measured.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from apir.errors import Error
from apir.formats import values
from apir.formats.documents import read_document, write_document
from apir.ir.mesh import SETTINGS_VARIABLE, Mesh, for_this_job
from apir.strategy import Strategy, read_options, with_options

VERSION = 1


@dataclass(frozen=True)
class Settings:
    mesh: Mapping[str, int] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those of `apir.compile`. The others stay as the script gave them."""
    micro_batch_size: int | None = None
    """The rows of one data rank in one micro-batch. It overrides `microbatches`."""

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
                raise Error("micro_batch_size counts the rows of one data rank, so it needs a mesh")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_document(Path(path), {"version": VERSION, **dataclasses.asdict(self)})

    def mesh_for(self, own: Mesh) -> Mesh:
        """The script's other axes stay with one rank each, since its annotations may name them."""
        return own if self.mesh is None else Mesh(**dict.fromkeys(own, 1) | dict(self.mesh))


@dataclass(frozen=True)
class Order:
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


def current_settings() -> Settings | None:
    return _read(path)[0] if (path := os.environ.get(SETTINGS_VARIABLE)) else None


def current_order() -> Order | None:
    return _read(path)[1] if (path := os.environ.get(SETTINGS_VARIABLE)) else None


def running_mesh(own: Mesh) -> Mesh:
    """That of a model which the script compiles for `own`."""
    return own if (settings := current_settings()) is None else settings.mesh_for(own)


def loading_mesh(own: Mesh, running: Mesh) -> Mesh:
    """The script cuts its data by its own mesh, so only on that do the ranks' rows add up to the same whole batch."""
    if own == running:
        return running
    own = for_this_job(own)
    ranks = range(running.size)
    is_alike = own.size != running.size or all(own.data_rank_of(each) == running.data_rank_of(each) for each in ranks)
    return running if is_alike else own


@cache
def _read(path: str) -> tuple[Settings, Order | None]:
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
            return settings, Order(settings, **values.loose(trial) | rest)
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
