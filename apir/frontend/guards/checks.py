"""The guards on the globals, closure values and class attributes that the user's code read, checked at every call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator
from itertools import repeat
from types import ModuleType
from typing import Any, NamedTuple

import torch

from apir.frontend.guards.fingerprint import (
    ATOMS,
    MISSING,
    SCALARS,
    Fingerprint,
)
from apir.frontend.guards.identity import IdentityCheck
from apir.frontend.torch_internals import dict_version
from apir.overrides import table_of


class Read(NamedTuple):
    """A chain of names, like `settings.loss.scale`, that starts in a dict of globals or in a class."""

    root: Any
    names: tuple[str, ...]

    def value(self) -> Any:
        value = self.root
        for name in self.names:
            if isinstance(value, type):
                value = getattr(value, name, MISSING)
            else:
                value = (value if value is self.root else getattr(value, "__dict__", {})).get(name, MISSING)
        return value

    def holder(self) -> Any:
        """The dict or class that has the number which it gives, or None if code computes that."""
        *_, (holder, name) = steps(self.root, self.names)
        if isinstance(holder, type):
            holder = next((each for each in holder.__mro__ if name in vars(each)), None)
            return holder if holder is not None and type(vars(holder)[name]) in SCALARS else None
        return holder


class Query(NamedTuple):
    """A call that reads a setting."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def value(self) -> Any:
        found = self.function(*self.args)
        if self.function is vars:
            return tuple(each for item in found.items() if not item[0].startswith("__") for each in item)
        return found

    def is_setting(self) -> bool:
        """Many of PyTorch's functions that are named like one ask about an operand, or make an object."""
        try:
            return bool(self.args) or type(self.value()) in (*ATOMS, float)
        except (TypeError, RuntimeError):
            return False


class Guards:
    def __init__(self, found: Collection[Read | Query], state: Fingerprint) -> None:
        self._reads = [each for each in found if type(each) is Read]
        self._queries = [each for each in found if type(each) is Query and each.is_setting()]
        extended = self._extend(state)
        self._items = extended.outline()
        self._remember(state, extended)

    def hold(self, state: Fingerprint) -> bool:
        """Whether the reads give what they gave, or its equal, but for `scalars`. If so, all is up to date."""
        if (
            self._entries.hold()
            and all(_is_same(query.value(), answer) for query, answer in zip(self._queries, self._answers))
            and all(state.objects[number] is each for number, each in self._shared.items())
            and self._identities.holds()
        ):
            return True
        extended = self._extend(state)
        if extended.outline() != self._items:
            return False
        self._remember(state, extended)
        return True

    def _extend(self, state: Fingerprint) -> Fingerprint:
        extended = Fingerprint(state)
        for read in self._reads:
            if type(value := read.value()) in SCALARS and (holder := read.holder()) is not None:
                extended.add_entry(holder, read.names[-1], value)
            else:
                extended.add(value)
        for query in self._queries:
            extended.add(query.value())
        return extended

    def _remember(self, state: Fingerprint, extended: Fingerprint) -> None:
        count = len(state.objects)
        self.objects = extended.objects[count:]
        """What the reads reach, beyond the objects of the call's state."""
        self.scalars = extended.scalars
        self._shared = {number: state.objects[number] for number in extended.revisited if number < count}
        self._entries, self._answers = _Entries(self._reads), [each.value() for each in self._queries]
        self._identities = IdentityCheck(self.objects, self._shared.values())


class _Entries:
    """A quick proof that reads give the very same objects: each dict that they go through has the entry that it had."""

    def __init__(self, reads: Collection[Read]) -> None:
        entries: dict[tuple[int, str], Any] = {}
        classes: dict[type, Any] = {}
        for read in reads:
            for end, name in enumerate(read.names):
                owner = Read(read.root, read.names[:end]).value()
                if isinstance(owner, type):
                    lineage = (*owner.__mro__, *type(owner).__mro__)
                    classes.update((each, table_of(each)) for each in lineage if each.__module__ != "builtins")
                    owner = next((each for each in lineage if name in vars(each)), owner)
                entries[id(owner), name] = owner if type(owner) is dict and not end else table_of(owner)
        self._holders, self._names = list(entries.values()), [name for _, name in entries]
        self._tables = list(classes.values())
        self._dicts = list({id(each): each for each in (*self._holders, *self._tables)}.values())
        self._versions = list(map(dict_version, self._dicts))
        self._values, self._ends = list(self._look_up()), self._last_entries()

    def hold(self) -> bool:
        if (versions := list(map(dict_version, self._dicts))) != self._versions:
            if not all(map(operator.is_, self._look_up(), self._values)) or self._last_entries() != self._ends:
                return False
            self._versions = versions
        return True

    def _look_up(self) -> Iterator[Any]:
        return map(dict.get, self._holders, self._names, repeat(MISSING))

    def _last_entries(self) -> list[Any]:
        """A new attribute of a class comes last, and may hide an inherited one."""
        return list(map(next, map(dict.__reversed__, self._tables)))


def _is_same(now: Any, before: Any) -> bool:
    if type(now) is tuple and type(before) is tuple:
        return len(now) == len(before) and all(map(operator.is_, now, before))
    return now is before or (type(now) is type(before) and type(now) in (str, int) and now == before)


def steps(namespace: Any, chain: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    """The class or dict that holds each name of the chain, for as long as no code has to run to get it."""
    holder: Any = namespace
    for name, following in zip(chain, (*chain[1:], None)):
        yield holder, name
        value = Read(holder, (name,)).value()
        # `torch.ops` adds each op at its first lookup, which would fail the guard at the second call.
        if following == "__dict__" or value is torch.ops:
            return
        if isinstance(value, type):
            holder = value
        elif type(value).__dictoffset__ and (isinstance(value, ModuleType) or following in vars(value)):
            holder = vars(value)
        else:
            return
