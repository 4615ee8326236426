"""Proving that Python state is untouched, many times faster than a new fingerprint would. Every call does that."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from apir.frontend.guards.fingerprint import Fingerprint, Focus, cell_contents, is_constant, is_plain_object
from apir.frontend.torch_internals import dict_version, hooks_of, members_of

_PARTS_OF_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_PARTS_OF_TENSOR = operator.attrgetter("shape", "dtype", "requires_grad")
_CONTENTS, _STRIDES = operator.attrgetter("cell_contents"), operator.methodcaller("stride")


class IdentityCheck:
    """It holds while the objects refer to the very same objects. Its loops all run in C."""

    def __init__(self, objects: Iterable[Any], known: Iterable[Any], dicts: Iterable[dict[Any, Any]] = ()) -> None:
        """All that counts of what `objects` refer to must be among them, or in `known`."""
        self._known, self._dicts = Fingerprint(), list(dicts)
        self._instances: list[Any] = []
        self._functions: list[FunctionType] = []
        self._cells: list[CellType] = []
        self._tensors: list[torch.Tensor] = []
        self._containers: list[Any] = []
        self._others: list[Any] = []
        for value in known:
            self._known.number(value)
        for value in objects:
            self._known.number(value)
            if not is_constant(value):
                self._remember(value)
        # Most are empty, which is far quicker to see than a version.
        self._empty_dicts = [each for each in self._dicts if not each]
        self._dicts = [each for each in self._dicts if each]
        self._bare = [each for each in self._instances if not vars(each)]
        self._with_attributes = [each for each in self._instances if vars(each)]
        self._instances = [each for each in self._instances if type(each) is not FunctionType]
        self._expected, self._referents = self._summary(), self._find_referents()

    def _remember(self, value: Any) -> None:
        kind = type(value)
        if kind is dict:
            self._dicts.append(value)
        elif kind in (list, set):
            self._containers.append(value)
        elif kind is CellType and cell_contents(value):
            self._cells.append(value)
        elif kind is FunctionType or is_plain_object(kind):
            self._instances.append(value)
            self._functions += [value] if kind is FunctionType else []
        elif issubclass(kind, nn.Module) and all(isinstance(each, dict) for each in _tables_of(value)):
            self._instances.append(value)
            self._dicts += _tables_of(value)
        elif issubclass(kind, torch.Tensor) and _is_dense(value):
            self._instances.append(value)
            self._tensors.append(value)
        else:
            self._others.append(value)

    def holds(self) -> bool:
        if any(self._empty_dicts) or any(map(vars, self._bare)):
            return False
        try:
            return self._summary() == self._expected and all(map(operator.is_, self._find_referents(), self._referents))
        except (ValueError, RuntimeError):  # A cell has been emptied, or a tensor has become sparse.
            return False

    def _summary(self) -> list[Any]:
        others = Fingerprint(self._known) if self._others else Fingerprint()
        for value in self._others:
            others.add_contents(value)
        return [
            *map(dict_version, chain(self._dicts, map(vars, self._with_attributes))),
            *map(len, self._containers),
            *map(_PARTS_OF_TENSOR, self._tensors),
            *map(_STRIDES, self._tensors),
            others.items,
            len(others.objects),
        ]

    def _find_referents(self) -> list[Any]:
        return [
            *map(type, self._instances),
            *chain.from_iterable(map(_PARTS_OF_FUNCTION, self._functions)),
            *map(_CONTENTS, self._cells),
            *chain.from_iterable(self._containers),
        ]


def _tables_of(module: nn.Module) -> tuple[Any, ...]:
    return *members_of(vars(module)), *hooks_of(vars(module))


def _is_dense(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided and not tensor.is_nested


class Outline:
    """A long tuple as part of a key. It is hashed once, and compared once with each equal one."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = tuple(items)

    @cached_property
    def _hash(self) -> int:
        return hash(self._items)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Outline) or (self._items is not other._items and self._items != other._items):
            return False
        self._items = other._items
        return True


class LastFingerprints:
    """One model's under each focus, for as long as nothing touches what they were made from."""

    PAUSE = 16
    """To prepare the check costs as much as a fingerprint, so after one that never held, this many calls go without."""

    def __init__(self) -> None:
        self._last: dict[Focus | None, tuple[Any, IdentityCheck, Fingerprint, Outline]] = {}
        self._pause = 0

    def get(
        self, focus: Focus | None, key: Any, dicts: Iterable[dict[Any, Any]], make: Callable[[], Fingerprint]
    ) -> tuple[Fingerprint, Outline]:
        """`key` and `dicts` are what `make` reads beside the objects that it lists."""
        if (last := self._last.get(focus)) is not None and last[0] == key and last[1].holds():
            self._pause = 0
            return last[2:]
        # A stale one would keep replaced weights alive.
        self._last = {other: each for other, each in self._last.items() if other is not focus and each[1].holds()}
        outline = Outline((made := make()).outline())
        if self._pause:
            self._pause -= 1
        else:
            check = IdentityCheck(made.objects, (), dicts)
            # Another thread may have written in between.
            if (again := make()).items == made.items and all(map(operator.is_, again.objects, made.objects)):
                self._last[focus], self._pause = (key, check, made, outline), self.PAUSE
        return made, outline
