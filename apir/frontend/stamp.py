"""A quick proof that objects are as they were: they still hold the very same objects."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import chain
from types import CellType, FunctionType
from typing import Any

from apir.frontend.fingerprint import Fingerprint, cell_contents, is_constant, is_plain_object


class Stamp:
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
