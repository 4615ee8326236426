"""The globals, closure values and class attributes that the user's code read, and whether they still hold."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from itertools import repeat
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

from apir.frontend.fingerprint import ATOMS, Fingerprint
from apir.frontend.places import MISSING
from apir.frontend.stamp import Stamp

_MADE_ANEW = (MethodType, BuiltinMethodType, str)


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


class Query(NamedTuple):
    """A call that reads a setting."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def value(self) -> Any:
        found = self.function(*self.args)
        if self.function is vars:
            return tuple(item for item in found.items() if not item[0].startswith("__"))
        return found

    def is_setting(self) -> bool:
        """Many of PyTorch's functions that are named like one ask about an operand, or make an object."""
        try:
            return bool(self.args) or type(self.value()) in (*ATOMS, float)
        except (TypeError, RuntimeError):
            return False


class Guards:
    def __init__(self, found: Collection[Read | Query], state: Fingerprint) -> None:
        reads = [each for each in found if type(each) is Read]
        # Most reads are one look-up that gives the same object each time, and those can be done in bulk.
        simple = {id(read) for read in reads if len(read.names) == 1 and read.value() is read.value()}
        in_dicts = [read for read in reads if id(read) in simple and type(read.root) is dict]
        in_classes = [read for read in reads if id(read) in simple and isinstance(read.root, type)]
        self._in_dicts, self._in_classes = (
            ([read.root for read in group], [read.names[0] for read in group]) for group in (in_dicts, in_classes)
        )
        in_bulk = set(map(id, in_dicts + in_classes))
        self._others: list[Read | Query] = [read for read in reads if id(read) not in in_bulk]
        self._others += [each for each in found if type(each) is Query and each.is_setting()]
        values = self._values()
        extended = _extend(state, values)
        self._items = extended.items
        self._remember(state, values, extended)

    def hold(self, state: Fingerprint) -> bool:
        """Whether the reads give what they gave, or its equal. If so, `objects` is brought up to date."""
        values = self._values()
        if (
            all(map(operator.is_, values[0], self._last[0]))
            and all(map(_is_same, values[1], self._last[1]))
            and all(state.objects[number] is each for number, each in self._shared.items())
            and self._stamp.holds()
        ):
            return True
        extended = _extend(state, values)
        if extended.items != self._items:
            return False
        self._remember(state, values, extended)
        return True

    def _values(self) -> tuple[list[Any], list[Any]]:
        missing = repeat(MISSING)
        in_bulk = [*map(dict.get, *self._in_dicts, missing), *map(getattr, *self._in_classes, missing)]
        return in_bulk, [read.value() for read in self._others]

    def _remember(self, state: Fingerprint, values: tuple[list[Any], list[Any]], extended: Fingerprint) -> None:
        count = len(state.objects)
        self.objects = extended.objects[count:]
        """What the reads reach, beyond the objects of the call's state."""
        self._shared = {number: state.objects[number] for number in extended.revisited if number < count}
        self._last, self._stamp = values, Stamp(self.objects, self._shared.values())


def _extend(state: Fingerprint, values: tuple[list[Any], list[Any]]) -> Fingerprint:
    extended = Fingerprint(state)
    for value in (*values[0], *values[1]):
        extended.add(value)
    return extended


def _is_same(now: Any, before: Any) -> bool:
    """Each look-up makes a bound method, or the text of an environment variable, anew."""
    return now is before or (type(now) is type(before) and type(now) in _MADE_ANEW and now == before)
