"""The options of `apir.compile`."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from apir.accelerators import own_device
from apir.errors import Error
from apir.formats import values
from apir.formats.address import parse_address
from apir.formats.documents import read_document, write_document
from apir.frontend.inner_tensors import flat_parameters
from apir.ir.dims import axis_names, layout_from_axes
from apir.ir.interface import Options
from apir.ir.mesh import MAX_MICROBATCHES, STAGE_AXIS, Mesh
from apir.ir.pass_manager import Pipeline, flatten
from apir.passes.memory.checkpoint_activations import CHOICES, is_level
from apir.passes.pipeline_text import read_pipeline, write_pipeline
from apir.passes.registry import known_passes
from apir.schedule.builtin import DEFAULT_SCHEDULE, placement_for, placement_of
from apir.schedule.schedule import Schedule

VERSION = 1
BACKENDS = ("eager", "inductor")
_REDUCE_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}
Layouts = Mapping[str, Sequence[str | Sequence[str] | None]]


@dataclass(frozen=True, kw_only=True)
class Strategy:
    shard: Layouts = dataclasses.field(default_factory=dict)
    inputs: Layouts = dataclasses.field(default_factory=dict)
    passes: Pipeline | None = None
    check: bool = False
    rng: str = "fast"
    microbatches: int | None = None
    schedule: str | Sequence[str | Sequence[str]] = DEFAULT_SCHEDULE
    virtual_stages: int | None = None
    stages: Sequence[str] | None = None
    zero_stage: int = 3
    sequence_parallel: bool = False
    memory: int | str | None = None
    recompute: str | float | None = None
    tile_mb: float | None = None
    bucket_mb: float | None = None
    hierarchical: bool = False
    reduce_dtype: torch.dtype | str | None = None
    device: torch.device | str | None = None
    timeout: float | None = None
    backend: str = "eager"
    autotune: bool | str = False

    def __post_init__(self) -> None:
        def demand(name: str, is_right: bool, advice: str) -> None:
            if not is_right:
                raise Error(f"{name}={getattr(self, name)!r:.200}: give {advice}")

        if isinstance(self.schedule, str):
            placement_of(self.schedule, 1, self.virtual_stages)
        else:
            object.__setattr__(self, "schedule", Schedule.parse(self.schedule).text())
        for name in ("check", "sequence_parallel", "hierarchical"):
            demand(name, isinstance(getattr(self, name), bool), "True or False")
        demand("zero_stage", type(self.zero_stage) is int and self.zero_stage in (1, 2, 3), "1, 2 or 3")
        demand("recompute", self.recompute is None or is_level(self.recompute), f"None, {CHOICES}")
        if self.memory is not None:
            is_size = type(self.memory) in (int, float, str)
            demand("memory", is_size, 'bytes, or a size such as "20GiB"')
            object.__setattr__(self, "memory", max(values.size("memory", self.memory), 1))
        if self.reduce_dtype is not None:
            dtype = _REDUCE_DTYPES.get(str(self.reduce_dtype).removeprefix("torch."))
            demand("reduce_dtype", dtype is not None, f"one of {', '.join(_REDUCE_DTYPES)}")
            object.__setattr__(self, "reduce_dtype", dtype)
        demand("backend", self.backend in BACKENDS, '"eager" or "inductor"')
        if not isinstance(self.autotune, bool):
            parse_address(self.autotune)
        demand("rng", self.rng in ("fast", "exact"), '"fast" or "exact"')
        count = self.microbatches
        is_count = count is None or (type(count) is int and 1 <= count <= MAX_MICROBATCHES)
        demand("microbatches", is_count, f"a whole number from 1 to {MAX_MICROBATCHES}")
        for name, unit in (("bucket_mb", "mebibytes"), ("tile_mb", "mebibytes"), ("timeout", "seconds")):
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
        document = read_document(Path(path))
        try:
            return strategy_from(document)
        except Error as error:
            raise Error(f"{path}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the options that differ from their defaults to a .json, .yaml or .yml file."""
        write_document(Path(path), document_of(self))


def strategy_from(document: Mapping[str, Any]) -> Strategy:
    options = dict(document)
    values.check_version(options.pop("version", VERSION), VERSION)
    return with_options(Strategy(), read_options(options))


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """From a file, as people type them. An option that is left empty has its default."""
    defaults, options = vars(Strategy()), {}
    for name, value in given.items():
        is_none = values.word(value) in (values.NOTHING if name == "recompute" else ("none",))
        if name in defaults and (value is None or (is_none and not defaults[name])):
            options[name] = defaults[name]
        elif name in ("shard", "inputs") and isinstance(value, Mapping):
            options[name] = {glob: _read_layout(axes) for glob, axes in value.items()}
        elif isinstance(value, str):
            options[name] = _read_option(name, value)
        else:
            options[name] = value
    return options


def _read_option(name: str, text: str) -> Any:
    if name == "passes":
        return read_pipeline(text, known_passes())
    if name in ("check", "sequence_parallel", "hierarchical", "autotune"):
        return values.TRUTHS.get(values.word(text), text)
    if not isinstance(value := values.loose(text), str):
        return value
    if name == "timeout":
        return values.seconds(name, text)
    if name in ("bucket_mb", "tile_mb"):
        return values.size(name, text) / 2**20
    word = values.word(text)
    return {"recompute": word.replace("-", "_"), "schedule": word.replace("_", "-")}.get(name, word)


def _read_layout(axes: Any) -> Any:
    if not isinstance(axes, list):
        return axes
    return [None if values.word(each) in ("none", "null") else each for each in axes]


def document_of(strategy: Strategy) -> dict[str, Any]:
    defaults = vars(Strategy())
    options = {name: value for name, value in vars(strategy).items() if value != defaults[name]}
    if strategy.passes is not None:
        known = known_passes()
        if unknown := [each.name for each in flatten(strategy.passes) if known.get(each.name) is not type(each)]:
            raise Error(f"cannot save the pass {unknown[0]}: only built-in and installed passes load by name")
        options["passes"] = write_pipeline(strategy.passes)
    for name in options.keys() & {"device", "reduce_dtype"}:
        options[name] = str(options[name]).removeprefix("torch.")
    return json.loads(json.dumps({"version": VERSION, **options}))


def with_options(strategy: Strategy, options: Mapping[str, Any]) -> Strategy:
    known = [field.name for field in dataclasses.fields(Strategy)]
    for name in (name for name in options if name not in known):
        close = difflib.get_close_matches(str(name), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
        raise Error(f"there is no option {name!r}; {hint}")
    return dataclasses.replace(strategy, **options)


def strategy_of(strategy: Strategy | None, options: dict[str, Any]) -> Strategy:
    if strategy is not None and not isinstance(strategy, Strategy):
        raise Error(f"strategy must be an apir.Strategy, not a {type(strategy).__name__}; try apir.Strategy.load(path)")
    return with_options(strategy or Strategy(), options)


def check_names(model: nn.Module, mesh: Mesh, strategy: Strategy) -> None:
    parameters = flat_parameters(model, remove_duplicate=False)
    for glob, axes in strategy.shard.items():
        if not (names := [name for name in parameters if fnmatchcase(name, glob)]):
            raise Error(f"shard={{{glob!r}: ...}} matches no parameter; their names are like {list(parameters)[:3]}")
        for name in names:
            layout_from_axes(mesh, parameters[name].shape, axes, f"shard={{{glob!r}: {axes}}}, for {name}")
    for glob, axes in strategy.inputs.items():
        layout_from_axes(mesh, [1] * len(axes), axes, f"inputs={{{glob!r}: {axes}}}")
    count = len(placement_for(options_for_passes(strategy), mesh.get(STAGE_AXIS, 1)))
    if strategy.stages is not None:
        modules = dict(model.named_modules(remove_duplicate=False))
        if unknown := [name for name in strategy.stages if name not in modules]:
            raise Error(f"stages={list(strategy.stages)}: the model has no module {unknown[0]!r}")
        if len(strategy.stages) != count - 1:
            raise Error(
                f"stages={list(strategy.stages)}: {count} stages need {count - 1} names, one for each but the first"
            )


BUILT_FOR = "_built_for"
"""An attribute of a parameter from `apir.deferred_init` while it is on the meta device: the device that it had."""


def device_for(model: nn.Module, mesh: Mesh, strategy: Strategy, inputs: Sequence[Tensor] = ()) -> torch.device:
    if strategy.device is not None:
        return own_device(strategy.device)
    first = next(itertools.chain(model.parameters(), model.buffers(), inputs), None)
    if first is not None and first.is_meta:
        known = (vars(each).get(BUILT_FOR) if each.is_meta else each.device for each in model.parameters())
        return next(filter(None, known), mesh.device)
    return torch.device("cpu") if first is None else first.device


def options_for_passes(strategy: Strategy) -> Options:
    options = vars(strategy) | {"shard": tuple(strategy.shard.items()), "inputs": tuple(strategy.inputs.items())}
    unused = ("passes", "check", "rng", "device", "timeout", "autotune", "memory")
    given = {name: value for name, value in options.items() if name not in unused and value not in (None, (), False)}
    return cast(Options, given | ({"recompute": 0} if strategy.recompute == 0 else {}))


def _layout(option: str, glob: str, axes: Any) -> tuple[str | tuple[str, ...] | None, ...]:
    entries = axis_names(len(axes) if isinstance(axes, list | tuple) else 0, axes, f"{option}={{{glob!r}: ...}}")
    return tuple(entry[0] if len(entry) == 1 else entry or None for entry in entries)
