"""The options of `apir.compile`."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from apir.errors import Error
from apir.ir.annotation import axis_names
from apir.ir.pipeline import Pipeline
from apir.passes.pipeline_text import read_pipeline, write_pipeline
from apir.passes.plan_axes import MAX_MICROBATCHES
from apir.passes.registry import known_passes
from apir.passes.schedules import DEFAULT_SCHEDULE, check_schedule_name
from apir.runtime.documents import read_document, write_document

VERSION = 1
Layouts = Mapping[str, Sequence[str | Sequence[str] | None]]


@dataclass(frozen=True, kw_only=True)
class Strategy:
    shard: Layouts = dataclasses.field(default_factory=dict)
    inputs: Layouts = dataclasses.field(default_factory=dict)
    passes: Pipeline | None = None
    check: bool = False
    rng: str = "fast"
    microbatches: int | None = None
    schedule: str = DEFAULT_SCHEDULE
    stages: Sequence[str] | None = None
    bucket_mb: float | None = None
    device: torch.device | str | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        def demand(name: str, is_right: bool, advice: str) -> None:
            if not is_right:
                raise Error(f"{name}={getattr(self, name)!r}: give {advice}")

        check_schedule_name(self.schedule)
        demand("check", isinstance(self.check, bool), "True or False")
        demand("rng", self.rng in ("fast", "exact"), '"fast" or "exact"')
        count = self.microbatches
        is_count = count is None or (type(count) is int and 1 <= count <= MAX_MICROBATCHES)
        demand("microbatches", is_count, f"a whole number from 1 to {MAX_MICROBATCHES}")
        for name, unit in (("bucket_mb", "mebibytes"), ("timeout", "seconds")):
            value = getattr(self, name)
            demand(name, value is None or (type(value) in (int, float) and value > 0), f"a positive number of {unit}")
        for name in ("shard", "inputs"):
            layouts = getattr(self, name)
            is_table = isinstance(layouts, Mapping) and all(isinstance(glob, str) for glob in layouts)
            demand(name, is_table, 'a dict from names to layouts, like {"*.up.weight": ("tp", None)}')
            object.__setattr__(self, name, {glob: _layout(name, glob, axes) for glob, axes in layouts.items()})
        if self.stages is not None:
            are_names = isinstance(self.stages, list | tuple) and all(isinstance(each, str) for each in self.stages)
            demand("stages", are_names, "a list of module names")
            object.__setattr__(self, "stages", tuple(self.stages))
        if self.passes is not None and not isinstance(self.passes, Pipeline):
            demand("passes", isinstance(self.passes, list | tuple), "a pipeline, such as apir.default_passes()")
            object.__setattr__(self, "passes", Pipeline(self.passes))
        if self.device is not None:
            try:
                object.__setattr__(self, "device", torch.device(self.device))
            except (RuntimeError, TypeError):
                demand("device", False, 'a device such as "cpu" or "cuda:0"')

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Strategy:
        """Read a .json, .yaml or .yml file."""
        options = read_document(Path(path))
        try:
            if (version := options.pop("version", VERSION)) != VERSION:
                raise Error(f"it has version {version!r}, and this release of apir reads version {VERSION}")
            if isinstance(options.get("passes"), str):
                options["passes"] = read_pipeline(options["passes"], known_passes())
            return with_options(cls(), options)
        except Error as error:
            raise Error(f"{path}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the options that differ from their defaults to a .json, .yaml or .yml file."""
        defaults = vars(Strategy())
        options = {name: value for name, value in vars(self).items() if value != defaults[name]}
        if self.passes is not None:
            known = known_passes()
            if unknown := [each.name for each in self.passes if known.get(each.name) is not type(each)]:
                raise Error(f"cannot save the pass {unknown[0]}: only built-in and installed passes load by name")
            options["passes"] = write_pipeline(self.passes)
        if self.device is not None:
            options["device"] = str(self.device)
        write_document(Path(path), json.loads(json.dumps({"version": VERSION, **options})))


def with_options(strategy: Strategy, options: Mapping[str, Any]) -> Strategy:
    known = [field.name for field in dataclasses.fields(Strategy)]
    for name in (name for name in options if name not in known):
        close = difflib.get_close_matches(str(name), known, 1)
        raise Error(
            f"there is no option {name!r}; "
            + (f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}")
        )
    return dataclasses.replace(strategy, **options)


def options_for_passes(strategy: Strategy) -> dict[str, Any]:
    """As `Module.options`."""
    options = {
        "shard": tuple(strategy.shard.items()),
        "inputs": tuple(strategy.inputs.items()),
        **{name: getattr(strategy, name) for name in ("microbatches", "schedule", "stages", "bucket_mb")},
    }
    return {name: value for name, value in options.items() if value not in (None, ())}


def _layout(option: str, glob: str, axes: Any) -> tuple[str | tuple[str, ...] | None, ...]:
    entries = axis_names(len(axes) if isinstance(axes, list | tuple) else 0, axes, f"{option}={{{glob!r}: ...}}")
    return tuple(entry[0] if len(entry) == 1 else entry or None for entry in entries)
