"""Following the user's code as it is traced, to learn what state it can read and change."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from apir.frontend.effects import Snapshot, tensors_in
from apir.frontend.fingerprint import Fingerprint
from apir.frontend.guards import Read
from apir.frontend.mentions import mentions, steps
from apir.frontend.outside import builtin_may_act, builtin_sends, code_sends
from apir.frontend.places import Place, global_generators, places_in, variable_place
from apir.frontend.sources import is_user_file, is_user_module, running_line
from apir.frontend.structure import READ_BY_NAME
from apir.ir.location import Location

_CACHED_FUNCTION = type(functools.cache(len))
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
_SEEDS_PYTHON = random.Random.seed.__code__
_LOGS = logging.Logger.handle.__code__
_SPELLS_A_SYMBOL = torch.SymInt.__repr__.__code__
_SEEDING = ("manual_seed", "seed", "set_state", "set_offset")
_DRAWS_ENTROPY = (
    "it takes random numbers from the operating system, which would be frozen at their first values. "
    "Draw them outside the model and pass them in, or use torch's"
)
_SENDS = "it prints, or writes to a file or queue. Return the value, and do that outside"


class Watcher:
    """Before a function of the user's first runs, all that it mentions joins `reads` and each of the `snapshots`."""

    def __init__(self, state: Fingerprint, refuse: Callable[[str], Exception]) -> None:
        self.state, self._refuse = Fingerprint(state), refuse
        self.reads: dict[tuple[int, tuple[str, ...]], Read] = {}
        self.user_calls = 0
        self.compares_tensors = False
        self.logs: set[Location] = set()
        self.is_guessing = False
        """Whether values are made up, so that the code may go where the real call does not."""
        self.original = Snapshot(global_generators())
        self.snapshots = [self.original]
        self._functions: set[tuple[int, int]] = set()
        self._names = {"forward", "__call__"}
        self._holders: list[tuple[Any, set[str]]] = []
        """Classes and dicts of attributes, each with those of its names that no code has mentioned yet."""
        self._iterators: set[int] = set()
        self._caches: dict[int, Any] = {}
        self._comparing: dict[int, list[tuple[str, ...]]] = {}
        self._polluted: list[Any] = []
        self._import: FrameType | None = None
        self._adopted = 0
        self._adopt_objects()

    def snapshot(self) -> Snapshot:
        """Of the state as it is now, and of what is found later as it is then."""
        self.snapshots.append(Snapshot(self.original.contents))
        return self.snapshots[-1]

    def watch(self, value: Any) -> None:
        self.state.add(value)
        self._adopt_objects()

    def keep(self, places: Iterable[Place]) -> None:
        places = list(places)
        for snapshot in self.snapshots:
            snapshot.extend(places)

    def restore(self) -> None:
        self.original.restore()
        for cached in self._polluted:
            cached.cache_clear()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):
                previous.enable()

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call":
            if code.co_name == "_find_and_load":
                self._import = frame
            elif is_user_file(code.co_filename):
                self.user_calls += 1
                if (key := (id(code), id(frame.f_globals))) not in self._functions:
                    self._functions.add(key)
                    self._learn(code, frame.f_globals)
            elif code_sends(code):
                raise self._refuse(_SENDS)
            elif code is _LOGS and not frame.f_locals["self"].name.startswith("torch."):
                # Libraries mostly log hints, and only once.
                self.logs.update(line for line in [running_line()] if "-packages" + os.sep not in line.file)
            elif code is _READS_ENVIRONMENT:
                name = frame.f_locals["key"]
                self.reads[id(os.environ), (name,)] = Read(os.environ, (name,))
            elif code is _SEEDS_PYTHON and frame.f_locals["a"] is None:
                raise self._refuse(_DRAWS_ENTROPY)
            elif code is _SPELLS_A_SYMBOL and frame.f_back and is_user_file(frame.f_back.f_code.co_filename):
                raise self._refuse("it makes text of a size, which takes its value")
        elif event == "return":
            # A cache must not keep tensors that have no data.
            if id(code) in self._caches and tensors_in(arg):
                self._polluted.append(self._caches[id(code)])
            for names in self._comparing.get(id(code), ()):
                self.compares_tensors |= all(isinstance(frame.f_locals.get(name), torch.Tensor) for name in names)
        elif event == "c_call":
            self._on_builtin(frame, arg)

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        name = function.__name__
        if name in _SEEDING and isinstance(function.__self__, torch.Generator):
            raise self._refuse("it seeds a random generator. Do that outside the model")
        if function is os.urandom:
            raise self._refuse(_DRAWS_ENTROPY)
        if builtin_sends(function, frame) or (self.is_guessing and builtin_may_act(function)):
            raise self._refuse(_SENDS)
        may_advance = function is next and self._iterators and is_user_file(frame.f_code.co_filename)
        if may_advance and self._iterators & set(map(id, self._named_by(frame))):
            raise self._refuse("it advances an iterator that outlives the call. Pass the item in as an argument")

    def _named_by(self, frame: FrameType) -> Iterator[Any]:
        yield from frame.f_locals.values()
        for contents in self.original.contents.values():
            yield from (contents[name] for name in frame.f_code.co_names if name in contents)

    def _learn(self, code: CodeType, namespace: dict[str, Any]) -> None:
        found = mentions(code)
        self._names |= found.names
        if found.compared:
            self._comparing[id(code)] = found.compared
        for chain in found.chains:
            self._read(namespace, chain)
        for name in found.imports:
            self.state.add(sys.modules.get(name))
        self._adopt_objects()

    def _read(self, root: Any, chain: tuple[str, ...]) -> None:
        path = list(steps(root, chain))
        read = Read(root, chain[: len(path)])
        if self.reads.setdefault((id(root), read.names), read) is read:
            for holder, name in path:
                if isinstance(holder, type):
                    self.state.add(holder)
                else:
                    self.keep([variable_place(holder, name)])
            self.state.add(read.value())

    def _adopt_objects(self) -> None:
        while True:
            for holder, unread in self._holders:
                for name in sorted(unread & self._names):
                    unread.remove(name)
                    self._read(holder, (name,))
            if self._adopted == len(self.state.objects):
                return
            fresh, self._adopted = self.state.objects[self._adopted :], len(self.state.objects)
            for value in fresh:
                self._adopt(value)

    def _adopt(self, value: Any) -> None:
        self.keep(places_in(value))
        if isinstance(value, ModuleType):
            if is_user_module(value.__name__):
                self._holders.append((vars(value), set(vars(value))))
        elif isinstance(value, type):
            own = [vars(each) for each in value.__mro__ if is_user_module(each.__module__)]
            self._holders.append((value, set().union(*own, ["forward"] if issubclass(value, torch.nn.Module) else [])))
        elif not isinstance(value, torch.Tensor):
            self.state.add(type(value))
            if isinstance(value, READ_BY_NAME):
                self._holders.append((vars(value), set(vars(value))))
            if isinstance(value, Iterator):
                self._iterators.add(id(value))
            if isinstance(value, _CACHED_FUNCTION) and hasattr(value.__wrapped__, "__code__"):
                self._caches[id(value.__wrapped__.__code__)] = value
