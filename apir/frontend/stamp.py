"""A quick proof that objects are as they were: they still hold the very same objects."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from types import CellType, FunctionType
from typing import Any

from apir.frontend.fingerprint import Fingerprint, cell_contents, is_constant, is_plain_object

_FUNCTION_PARTS = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_CELL_CONTENTS = operator.attrgetter("cell_contents")


class Stamp:
    """For common kinds of objects it loops in C, which is many times faster than taking a new fingerprint."""

    def __init__(self, objects: Iterable[Any], known: Iterable[Any]) -> None:
        """All that `objects` refer to must be among them, or in `known`."""
        self._known = Fingerprint()
        self._groups: dict[Any, list[Any]] = defaultdict(list)
        for value in known:
            self._known.number(value)
        for value in objects:
            self._known.number(value)
            if not is_constant(value):
                self._groups[_group_of(value)].append(value)
        self._summary, self._referents = self._read()

    def holds(self) -> bool:
        try:
            summary, referents = self._read()
        except ValueError:  # A cell has been emptied.
            return False
        return summary == self._summary and all(map(operator.is_, referents, self._referents))

    def _read(self) -> tuple[list[Any], list[Any]]:
        groups = self._groups
        dicts: list[Any] = [*groups[dict], *map(vars, groups[object]), *filter(None, map(vars, groups[FunctionType]))]
        rest = Fingerprint(self._known)
        for value in groups[None]:
            rest.add_contents(value)
        referents = [
            *chain.from_iterable(chain(dicts, map(dict.values, dicts), groups[list])),
            *chain.from_iterable(map(_FUNCTION_PARTS, groups[FunctionType])),
            *map(_CELL_CONTENTS, groups[CellType]),
            *map(type, groups[object]),
        ]
        sizes = map(len, chain(groups[dict], map(vars, chain(groups[object], groups[FunctionType])), groups[list]))
        return [*sizes, rest.items, len(rest.objects)], referents


def _group_of(value: Any) -> Any:
    kind = type(value)
    if kind in (list, set):
        return list
    if kind in (dict, FunctionType) or (kind is CellType and cell_contents(value)):
        return kind
    return object if is_plain_object(kind) else None
