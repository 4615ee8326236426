"""The candidates that a table of lists, values and `auto` stands for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from apir.errors import Error
from apir.formats import values
from apir.ir.mesh import MAX_RANKS
from apir.passes.memory.recompute import LEVELS
from apir.planner.space import divisors
from apir.tune.search.candidate import AXES, BUILT_IN, Candidate

MAX_CANDIDATES = 50_000
EVERYTHING = {name: "auto" for name in BUILT_IN if name not in ("sp", "ep")}
MODEL_SIZES = ("layers", "heads", "kv_heads", "hidden_size", "vocab_size", "sequence_length")
_AUTO: dict[str, Sequence[Any]] = {
    "virtual_stages": (1, 2, 4),
    "zero_stage": (1, 2, 3),
    "recompute": (None, *LEVELS),
    "sequence_parallel": (False, True),
}
_AXIS_OF = {"virtual_stages": "pp", "zero_stage": "fsdp", "sequence_parallel": "tp"}
_divisors = lru_cache(divisors)
_RESERVED = (*BUILT_IN, "microbatches", "batch_size", "data_size", "folder")


class Space:
    def __init__(
        self,
        settings: Mapping[str, Any],
        devices: int,
        batch_size: int | None = None,
        devices_per_node: int | None = None,
        model: Mapping[str, int] | None = None,
    ) -> None:
        """A setting that is left out is not searched, but `dp` takes the devices that remain.

        `model` has those of `MODEL_SIZES` that the job can only split evenly.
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
            raise Error("search.micro_batch_size is auto, which needs batch_size, the rows of the whole batch")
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
            for shared in _shares(1 if is_left else rest, len(free)):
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
            return _divisors(-(-(self.batch_size or 1) // Candidate(mesh).data_size))[::-1]
        # An option of an axis of size 1 changes nothing, so one value stands for all.
        if name in _AXIS_OF and mesh.get(_AXIS_OF[name]) == 1:
            return choices[:1] if name == "zero_stage" else _AUTO[name][:1]
        return choices


def _shares(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    if axes < 2:
        yield (devices,) * axes
        return
    for size in reversed(divisors(devices)):
        yield from ((size, *rest) for rest in _shares(devices // size, axes - 1))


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
