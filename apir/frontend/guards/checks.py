"""The guards on the globals, closure values and class attributes that the user's code read, checked at every call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, repeat
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from apir.frontend.guards.fingerprint import (
    ATOMS,
    MISSING,
    SCALARS,
    Fingerprint,
    cell_contents,
    is_constant,
    is_plain_object,
)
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
        self._values, self._ends = list(self._look_up()), self._last_entries()

    def hold(self) -> bool:
        return all(map(operator.is_, self._look_up(), self._values)) and self._last_entries() == self._ends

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
        if following == "__dict__":
            return
        if isinstance(value, type):
            holder = value
        elif type(value).__dictoffset__ and (isinstance(value, ModuleType) or following in vars(value)):
            holder = vars(value)
        else:
            return


class IdentityCheck:
    """Proves that objects still refer to the very same objects, many times faster than a new fingerprint would."""

    def __init__(self, objects: Iterable[Any], known: Iterable[Any]) -> None:
        """All that `objects` refer to must be among them, or in `known`."""
        self._known = Fingerprint()
        self._functions: list[tuple[Any, ...]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._instances: list[tuple[Any, type, dict[str, Any]]] = []
        self._containers: list[Any] = []
        self._others: list[Any] = []
        for value in known:
            self._known.number(value)
        for value in objects:
            self._known.number(value)
            if not is_constant(value):
                self._remember(value)
        self._sizes = list(map(len, self._containers))
        filled = list(filter(None, self._containers))
        self._views = [*filled, *(each.values() for each in filled if isinstance(each, dict))]
        self._referents, self._summary = list(chain.from_iterable(self._views)), self._summary_of_others()

    def _remember(self, value: Any) -> None:
        kind = type(value)
        if kind in (list, set, dict):
            self._containers.append(value)
        elif kind is FunctionType:
            self._functions.append((value, value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)))
            self._containers.append(vars(value))
        elif kind is CellType and cell_contents(value):
            self._cells.append((value, value.cell_contents))
        elif is_plain_object(kind):
            self._instances.append((value, kind, vars(value)))
            self._containers.append(vars(value))
        else:
            self._others.append(value)

    def holds(self) -> bool:
        for function, code, defaults, keywords, attributes in self._functions:
            if function.__code__ is not code or function.__dict__ is not attributes:
                return False
            if function.__defaults__ is not defaults or function.__kwdefaults__ is not keywords:
                return False
        try:
            for cell, contents in self._cells:
                if cell.cell_contents is not contents:
                    return False
        except ValueError:  # It has been emptied.
            return False
        return (
            all(type(value) is kind and vars(value) is attributes for value, kind, attributes in self._instances)
            and list(map(len, self._containers)) == self._sizes
            and all(map(operator.is_, [*chain.from_iterable(self._views)], self._referents))
            and self._summary_of_others() == self._summary
        )

    def _summary_of_others(self) -> tuple[list[Any], int]:
        found = Fingerprint(self._known)
        for value in self._others:
            found.add_contents(value)
        return found.items, len(found.objects)
