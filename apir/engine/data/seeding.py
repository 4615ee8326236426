"""Random numbers for loading, which depend on the place in the data and leave the process's own generators alone."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar

import numpy
import torch

from apir.kernels.randomness import default_generator
from apir.runtime.borrowing import borrowed, sources_for

T = TypeVar("T")
States = list[Any]
_KINDS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_MOST_OBJECTS, _WIDEST = 4096, 64


def get_states() -> States:
    return [source.get_state() for source in sources_for()]


def set_states(states: States) -> None:
    for source, state in zip(sources_for(), states):
        source.set_state(state)


def seed_for(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def seed_all(*key: object) -> None:
    # NumPy's generator and PyTorch's are of one kind, so one seed would give them the same numbers.
    default_generator(torch.device("cpu")).manual_seed(seed_for("torch", *key))
    numpy.random.seed(seed_for("numpy", *key) % 2**32)
    random.seed(seed_for("python", *key))


def generators_in(data: Any) -> dict[str, Any]:
    """By path, the generators that a dataset keeps in its attributes, or in those of its parts and transforms."""
    found, seen, pending = {}, {id(data)}, [("", data)]
    for path, value in itertools.islice(pending, _MOST_OBJECTS):
        if type(value) in _KINDS:
            found[path] = value
        elif not isinstance(value, type | ModuleType):
            parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
            for name, item in itertools.islice(parts.items() if isinstance(parts, dict) else enumerate(parts), _WIDEST):
                if isinstance(name, str | int) and not isinstance(item, str | int | float) and id(item) not in seen:
                    seen.add(id(item))
                    pending.append((f"{path}.{name}", item))
    return found


def salts_of(generators: Mapping[str, Any]) -> dict[str, int]:
    """A number for the state of each, so that datasets which were given other seeds still give other rows."""

    def draw(each: Any) -> Any:
        if isinstance(each, torch.Generator):
            return each.get_state().tolist()
        return copy.deepcopy(each).random()

    return {path: seed_for(draw(each)) for path, each in generators.items()}


@contextlib.contextmanager
def kept(generators: Mapping[str, Any]) -> Iterator[None]:
    """Those from `generators_in` are afterwards as they were."""
    with contextlib.ExitStack() as restore:
        for each in generators.values():
            if isinstance(each, torch.Generator):
                restore.callback(each.set_state, each.get_state())
            elif isinstance(each, random.Random):
                restore.callback(each.setstate, each.getstate())
            elif isinstance(each, numpy.random.RandomState):
                restore.callback(each.set_state, each.get_state(legacy=False))
            else:
                restore.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        yield


def seed_each(generators: Mapping[str, Any], salts: Mapping[str, int], *key: object) -> None:
    for path, each in generators.items():
        seed = seed_for(path, salts.get(path), *key)
        if isinstance(each, torch.Generator):
            each.manual_seed(seed)
        elif isinstance(each, random.Random | numpy.random.RandomState):
            each.seed(seed % 2**32)
        else:
            each.bit_generator.state = type(each.bit_generator)(seed).state


def isolated(make: Callable[[], Iterable[T]], *key: object) -> Iterator[T]:
    """The items of `make()`, which draws from a stream of its own."""
    with borrowed():
        seed_all(*key)
        items = iter(make())
        own = get_states()
    while True:
        with borrowed():
            set_states(own)
            try:
                item = next(items)
            except StopIteration:
                return
            own = get_states()
        yield item
