"""Random numbers for loading, which depend on the place in the data and leave the process's own generators alone."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch

T = TypeVar("T")
States = tuple[Any, Any, Any]


def get_states() -> States:
    return torch.get_rng_state(), numpy.random.get_state(), random.getstate()


def set_states(states: States) -> None:
    torch.set_rng_state(states[0])
    numpy.random.set_state(states[1])
    random.setstate(states[2])


def seed_for(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def seed_all(*key: object) -> None:
    # NumPy's generator and PyTorch's are of one kind, so one seed would give them the same numbers.
    torch.default_generator.manual_seed(seed_for("torch", *key))
    numpy.random.seed(seed_for("numpy", *key) % 2**32)
    random.seed(seed_for("python", *key))


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    states = get_states()
    try:
        yield
    finally:
        set_states(states)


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
