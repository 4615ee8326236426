"""Seeding, drawing from and rewinding the global random generators, unseen by the other threads."""

from __future__ import annotations

import copy
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import get_worker_info

from apir.kernels.randomness import default_generator, own_generator


class Source(NamedTuple):
    """A global generator, as the calling thread has it."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    apart: Callable[[], AbstractContextManager[None]] | None
    """Inside it, this thread's draws and those of the others have no effect on each other."""

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards the generator is as if this thread had not touched it."""
        with ExitStack() as stack:
            if self.apart is not None and threading.active_count() > 1 and get_worker_info() is None:
                stack.enter_context(self.apart())
            else:
                stack.callback(self.set_state, self.get_state())
            yield


def sources_for(device: torch.device | None = None) -> list[Source]:
    """An accelerator's generator is not set apart: its fused kernels and checkpointing go to it directly."""
    cpu = torch.device("cpu")
    sources = [_PYTHON.source(), _NUMPY.source(), _of_torch(cpu, partial(own_generator, cpu))]
    return sources if device is None or device.type == "cpu" else [*sources, _of_torch(device, None)]


@contextmanager
def borrowed(device: torch.device | None = None) -> Iterator[None]:
    """Those of Python, NumPy, the CPU and the device."""
    with ExitStack() as stack:
        for source in sources_for(device):
            stack.enter_context(source.borrowed())
        yield


def _of_torch(device: torch.device, apart: Callable[[], AbstractContextManager[None]] | None) -> Source:
    return Source(
        lambda: default_generator(device).get_state(), lambda state: default_generator(device).set_state(state), apart
    )


class _Switch:
    """For a module whose functions are methods of one generator. While that is borrowed, they choose by thread.

    The first borrower gets the generator itself, since its code may hold a method, as after `from random import
    random`. The other threads go on with a copy, and a further borrower gets one of its own.
    """

    def __init__(self, module: ModuleType, real: Any, get_state: Callable[[Any], Any], setter: str) -> None:
        self._entries, self._real, self._get_state, self._setter = vars(module), real, get_state, setter
        self._originals = {
            name: each
            for name, each in self._entries.items()
            if getattr(each, "__self__", None) is real or name == "seed"
        }
        self._switched = {name: self._choosing(name) for name in self._originals}
        self._others, self._spare = real, copy.deepcopy(real)
        self._borrowers: dict[int, Any] = {}
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def source(self) -> Source:
        return Source(self._state, self._choosing(self._setter), self._apart)

    def _current(self) -> Any:
        return self._borrowers.get(threading.get_ident(), self._others)

    def _state(self) -> Any:
        with self._lock:
            return self._get_state(self._current())

    def _choosing(self, name: str) -> Callable[..., Any]:
        @wraps(getattr(self._real, name))
        def call(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return getattr(self._current(), name)(*args, **kwargs)

        return MethodType(call, self._real)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._borrowers:
            with self.source()._replace(apart=None).borrowed():
                yield
            return
        with self._lock:
            self._replace(self._originals, self._switched)
            if self._others is self._real:
                self._others, self._borrowers[thread] = self._copy_into_spare(), self._real
            else:
                self._borrowers[thread] = copy.deepcopy(self._others)
        try:
            yield
        finally:
            with self._lock:
                if self._borrowers.pop(thread) is self._real:
                    getattr(self._real, self._setter)(self._get_state(self._others))
                    self._others = self._real
                if not self._borrowers:
                    self._replace(self._switched, self._originals)

    def _copy_into_spare(self) -> Any:
        try:
            getattr(self._spare, self._setter)(self._get_state(self._real))
        except ValueError:
            # `numpy.random.set_bit_generator` has changed its kind.
            self._spare = copy.deepcopy(self._real)
        return self._spare

    def _replace(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        self._entries.update({name: new[name] for name, each in old.items() if self._entries[name] is each})


_PYTHON = _Switch(random, random.random.__self__, random.Random.getstate, "setstate")  # type: ignore[attr-defined]
_NUMPY = _Switch(
    numpy.random,
    numpy.random.rand.__self__,  # type: ignore[attr-defined]
    lambda generator: generator.get_state(legacy=False),
    "set_state",
)
