"""Objects that no guard covers, such as iterators and shared memory, and noticing that code is about to use one."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType, MethodType, ModuleType
from typing import Any

from torch import nn

from apir.frontend.allowed import LOCKS, problem_with_object
from apir.frontend.guards import Query, Read
from apir.frontend.mentions import Load, Mentions
from apir.frontend.reach import attributes_named, contents_of, reach, tables_of, variables
from apir.frontend.sources import is_followed_module
from apir.frontend.structure import is_opaque


class Hazards:
    """The model may hold them, as long as the code that runs leaves them alone."""

    def __init__(self) -> None:
        self._problems: dict[int, str] = {}
        """By `id`, for each hazard and for whatever gives one to code that names nothing."""
        self._names: set[str] = set()
        """Those of the attributes, keys and globals that hold one of these."""
        self._objects: list[Any] = []
        self._scanned = self._reads = 0

    def __bool__(self) -> bool:
        return bool(self._problems)

    def problem_with(self, value: Any) -> str | None:
        if self and type(value) in (tuple, MethodType):  # These are made anew, so no fingerprint lists them.
            return next((x for x in map(self.problem_with, contents_of(value)) if x and x is not LOCKS), None)
        return self._problems.get(id(value))

    def adopt(self, objects: list[Any], reads: Iterable[Read | Query]) -> None:
        self._objects += objects
        if found := {id(each): problem for each in objects if (problem := problem_with_object(each))}:
            self._problems |= found
            self._scanned = self._reads = 0
        if not self:
            return
        fresh, self._scanned = self._objects[self._scanned :], len(self._objects)
        holders, known = [(each, held) for each in reversed(fresh) if (held := _given_freely(each))], 0
        while known != len(self._problems):
            known = len(self._problems)
            for each, held in holders:
                if id(each) not in self._problems and (problem := self.problem_with(held)):
                    self._problems[id(each)] = problem
        for each in (each for each in fresh if not is_opaque(type(each))):
            for entries in [each] if type(each) is dict else _own_tables(each):
                self._names.update(key for key, value in list(entries.items()) if self.problem_with(value))
        reads = list(reads)
        self._names.update(
            x.names[-1] for x in reads[self._reads :] if type(x) is Read and self.problem_with(x.value())
        )
        self._reads = len(reads)

    def names_in(self, frame: FrameType, found: Mentions) -> set[str]:
        """Those by which a function that is starting may come to one."""
        own = {name for name, value in frame.f_locals.items() if self.problem_with(value)}
        return (own | self._names) & found.loaded

    def held_by(self, owners: Iterable[Any]) -> Any:
        """A hazard among their attributes, or None."""
        held = (each for owner in owners for entries in _own_tables(owner) for each in list(entries.values()))
        return next((each for each in held if self.problem_with(each) not in (None, LOCKS)), None)

    def used_by(self, load: Load, frame: FrameType, found: Mentions, returned: list[Any]) -> Any:
        """The hazard that the instruction is about to load, or None. `returned` is what calls on its line gave."""
        if load.owner == ():
            values = variables(frame, load.names)
        else:
            if load.owner is None:
                near = reach([*variables(frame, found.loaded), *returned], found.names)
                owners = [each for each in near if not isinstance(each, ModuleType)]
            else:
                owners = variables(frame, load.owner[:1])
                for name in load.owner[1:]:
                    owners = [each for owner in owners for each in attributes_named(owner, (name,))] + returned
            values = [value for owner in owners for value in attributes_named(owner, load.names)]
            values += [each[name] for each in owners if type(each) is dict for name in load.names if name in each]
        # The key that follows is a load of its own.
        values = [each for each in values if not (load.is_indexed and type(each) is dict) or problem_with_object(each)]
        return next((each for each in values if self.problem_with(each)), None)


def _own_tables(value: Any) -> list[dict[str, Any]]:
    return [each for each in tables_of(value) if type(each) is dict]


def _given_freely(value: Any) -> tuple[Any, ...]:
    """A library's methods are not followed, so they may hand out any attribute of their object."""
    kind = type(value)
    is_plain = kind.__module__ in ("builtins", "types", "argparse") or issubclass(kind, nn.Module)
    if is_plain or is_opaque(kind) or is_followed_module(kind.__module__):
        return tuple(contents_of(value))
    return *contents_of(value), *(each for entries in _own_tables(value) for each in entries.values())
