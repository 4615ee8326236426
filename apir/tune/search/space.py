"""The search space: candidates, which are choices of launch settings, from a table of lists, values and `auto`."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from apir.errors import Error
from apir.formats import values
from apir.ir.mesh import MAX_RANKS, Mesh
from apir.passes.memory.checkpoint_activations import LEVELS
from apir.planner.space import divisors
from apir.strategy import Strategy

AXES = ("dp", "fsdp", "tp", "pp", "sp", "ep")
OPTIONS = ("virtual_stages", "zero_stage", "micro_batch_size", "recompute", "sequence_parallel")
BUILT_IN = (*AXES, *OPTIONS)
STRATEGY_FIELDS = frozenset(field.name for field in dataclasses.fields(Strategy))
MAX_CANDIDATES = 50_000
EVERYTHING = {name: "auto" for name in BUILT_IN if name not in ("sp", "ep")}
_AUTO: dict[str, Sequence[Any]] = {
    "virtual_stages": (1, 2, 4),
    "zero_stage": (1, 2, 3),
    "recompute": (None, *LEVELS),
    "sequence_parallel": (False, True),
}
_AXIS_OF = {"virtual_stages": "pp", "zero_stage": "fsdp", "sequence_parallel": "tp"}
_cached_divisors = lru_cache(divisors)
_RESERVED = (*BUILT_IN, "microbatches", "batch_size", "data_size", "folder")


class Candidate:
    def __init__(self, settings: Mapping[str, Any], batch_size: int | None = None) -> None:
        """`settings` has only what is searched. For the rest, the attributes are apir's defaults."""
        self.settings, self.batch_size = dict(settings), batch_size
        self.dp, self.fsdp, self.tp, self.pp, self.sp, self.ep = (int(settings.get(name, 1)) for name in AXES)
        self.virtual_stages: int = settings.get("virtual_stages", 1)
        self.zero_stage: int = settings.get("zero_stage", 3)
        self.micro_batch_size: int | None = settings.get("micro_batch_size")
        self.recompute: str | None = settings.get("recompute")
        self.sequence_parallel: bool = settings.get("sequence_parallel", False)
        self.level = (None, *LEVELS).index(self.recompute)
        self.data_size = self.dp * self.fsdp * self.ep
        self.ranks = self.data_size * self.tp * self.pp * self.sp
        # As JSON, so that True is not 1.
        self.key = json.dumps(self.settings, sort_keys=True)
        self.extras = json.dumps({name: settings[name] for name in settings if name not in BUILT_IN}, sort_keys=True)

    @property
    def microbatches(self) -> int | None:
        if self.batch_size is None or self.micro_batch_size is None:
            return None
        return -(-self.batch_size // (self.data_size * self.micro_batch_size))

    @property
    def mesh(self) -> Mesh:
        return Mesh(**{name: size for name in AXES if (size := getattr(self, name)) > 1} or {"dp": 1})

    @property
    def options(self) -> dict[str, Any]:
        """The options of `apir.compile` that these settings stand for."""
        options: dict[str, Any] = {"schedule": "interleaved"} if self.virtual_stages > 1 else {}
        if self.microbatches is not None:
            options["microbatches"] = self.microbatches
        return options | {name: value for name, value in self.settings.items() if name in STRATEGY_FIELDS}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        """Without what is switched off or has no effect."""
        is_idle = {
            **dict.fromkeys(AXES, True),
            "virtual_stages": self.virtual_stages == 1,
            "zero_stage": self.settings.get("fsdp") == 1,
            "recompute": not self.recompute,
            "sequence_parallel": not self.sequence_parallel,
        }
        others = [f"{name}={values.text_of(value)}" for name, value in self.settings.items() if not is_idle.get(name)]
        axes = [f"{name}={size}" for name in AXES if (size := getattr(self, name)) > 1] or ["dp=1"]
        return " ".join(axes + others)

    def __repr__(self) -> str:
        return f"Candidate({self})"


class SearchSpace:
    def __init__(
        self,
        settings: Mapping[str, Any],
        devices: int,
        batch_size: int | None = None,
        devices_per_node: int | None = None,
        model: Mapping[str, int] | None = None,
    ) -> None:
        """A setting that is left out is not searched, but `dp` takes the devices that remain.

        `model` has the sizes, such as `heads`, that the job can only shard evenly.
        """
        self.devices, self.devices_per_node = devices, devices_per_node or devices
        self.batch_size, self.model = batch_size, dict(model or {})
        advice = f"choose from {', '.join(BUILT_IN)}, or put a setting of your own under own"
        given = {"dp": "auto"} | values.table("search", settings, (*BUILT_IN, "own"), advice)
        self.choices: dict[str, Sequence[Any] | None] = {
            name: _choices(name, given[name]) for name in BUILT_IN if name in given
        }
        """None stands for every size that fits."""
        for name, listed in sorted(values.table("search.own", given.get("own")).items()):
            self.choices[name] = _own_choices(name, listed)
        if self.choices.get("micro_batch_size", ()) is None and batch_size is None:
            raise Error("search.micro_batch_size is auto, which needs batch_size, the global batch size")
        everyone = (each for mesh in self._meshes() for each in self._settings(mesh))
        if len(found := list(itertools.islice(everyone, MAX_CANDIDATES + 1))) > MAX_CANDIDATES:
            raise Error(f"search has more than {MAX_CANDIDATES} candidates; give shorter lists, or values for auto")
        self._candidates = [Candidate(each, batch_size) for each in found]

    def candidates(self) -> list[Candidate]:
        """A mesh that does not match the devices is among them once, so that it gets its reason."""
        return list(self._candidates)

    def _meshes(self) -> Iterator[dict[str, int]]:
        named = [name for name in AXES if name in self.choices]
        listed = {name: sizes for name in named if (sizes := self.choices[name]) is not None}
        free = [name for name in named if name not in listed]
        for sizes in itertools.product(*listed.values()):
            rest, is_left = divmod(self.devices, math.prod(sizes))
            for shared in _factorizations(1 if is_left else rest, len(free)):
                mesh = dict(zip(listed, sizes)) | dict(zip(free, shared))
                yield {name: mesh[name] for name in named}

    def _settings(self, mesh: dict[str, int]) -> Iterator[dict[str, Any]]:
        if math.prod(mesh.values()) != self.devices:
            yield mesh
            return
        rest = {name: self._choices_on(mesh, name) for name in self.choices if name not in AXES}
        yield from (mesh | dict(zip(rest, chosen)) for chosen in itertools.product(*rest.values()))

    def _choices_on(self, mesh: dict[str, int], name: str) -> Sequence[Any]:
        if (choices := self.choices[name]) is None:
            return _cached_divisors(-(-(self.batch_size or 1) // Candidate(mesh).data_size))[::-1]
        # An option of an axis of size 1 changes nothing, so one value stands for all.
        if name in _AXIS_OF and mesh.get(_AXIS_OF[name]) == 1:
            return choices[:1] if name == "zero_stage" else _AUTO[name][:1]
        return choices


def _factorizations(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Every way to write `devices` as a product of so many sizes."""
    if axes < 2:
        yield (devices,) * axes
        return
    for size in reversed(divisors(devices)):
        yield from ((size, *rest) for rest in _factorizations(devices // size, axes - 1))


def _listed(key: str, given: Any) -> Sequence[Any]:
    listed = given if isinstance(given, list | tuple | range) else [given]
    if not 0 < len(listed) <= MAX_CANDIDATES:
        values.refuse(key, given, f"a value, or a list of 1 to {MAX_CANDIDATES}")
    return listed


def _choices(name: str, given: Any) -> Sequence[Any] | None:
    """In an order of their own, so that the order in a list makes no difference."""
    listed = _listed(key := f"search.{name}", given)
    if [values.word(each) for each in listed] == ["auto"]:
        return _AUTO.get(name)
    found = {_value(key, name, each) for each in listed}
    if name == "recompute":
        return [level for level in _AUTO[name] if level in found]
    return sorted(found, reverse=name in ("dp", "micro_batch_size"))


def _value(key: str, name: str, value: Any) -> Any:
    if name == "recompute":
        return None if values.word(value) in values.NOTHING else values.choice(key, value, ("none", *LEVELS))
    if name == "sequence_parallel":
        return values.truth(key, value)
    if values.number(value) is None:
        values.refuse(key, value, "a whole number, a list of them such as [1, 2], or auto")
    return values.count(key, value, most=3 if name == "zero_stage" else MAX_RANKS)


def _own_choices(name: str, given: Any) -> Sequence[Any]:
    if name in _RESERVED:
        advice = "put it directly under search" if name in BUILT_IN else "give yours another"
        raise Error(f"search.own.{name}: the search has a setting of that name; {advice}")
    if values.word(given) == "auto":
        values.refuse(f"search.own.{name}", given, "its values, which apir cannot know, or [auto] for that word")
    listed = values.plain_values(f"search.own.{name}", _listed(f"search.own.{name}", given))
    return list({repr(each): each for each in listed}.values())
