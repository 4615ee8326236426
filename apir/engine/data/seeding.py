"""Random numbers for loading, which depend on the place in the data and leave the process's own generators alone."""

from __future__ import annotations

import copy
import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar

import numpy
import torch

from apir.rng import GENERATOR_TYPES, default_generator, fork_rng, get_global_states, set_global_states

T = TypeVar("T")
_MOST_OBJECTS, _WIDEST = 4096, 64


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
        if type(value) in GENERATOR_TYPES:
            found[path] = value
        elif not isinstance(value, type | ModuleType):
            parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
            for name, item in itertools.islice(parts.items() if isinstance(parts, dict) else enumerate(parts), _WIDEST):
                if isinstance(name, str | int) and not isinstance(item, str | int | float) and id(item) not in seen:
                    seen.add(id(item))
                    pending.append((f"{path}.{name}", item))
    return found


def salts_of(generators: Mapping[str, Any]) -> dict[str, int]:
    """A number for the state of each, so that datasets which were given other seeds still give other samples."""
    return {
        path: seed_for(each.get_state().tolist() if isinstance(each, torch.Generator) else copy.deepcopy(each).random())
        for path, each in generators.items()
    }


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
    with fork_rng():
        seed_all(*key)
        items = iter(make())
        own = get_global_states()
    while True:
        with fork_rng():
            set_global_states(own)
            try:
                item = next(items)
            except StopIteration:
                return
            own = get_global_states()
        yield item
