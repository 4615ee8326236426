"""A hashable summary of Python state: all that a trace can depend on, and no tensor's contents."""

from __future__ import annotations

import hashlib
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy
import torch
from torch import nn

from apir.errors import Error
from apir.frontend.sources import is_user_file
from apir.frontend.structure import MAX_DEPTH, attributes_of, is_opaque, slots_of
from apir.frontend.torch_internals import BOOKKEEPING, derived_attributes, hooks_of, members_of

MAX_ITEMS = 2_000_000
ATOMS = frozenset({type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size})


class Fingerprint:
    """Equal `items` mean equal state, and then `objects` lists corresponding objects in the same order."""

    def __init__(self, earlier: Fingerprint | None = None) -> None:
        self.items: list[Any] = []
        self.objects: list[Any] = list(earlier.objects) if earlier else []
        self.numbers: dict[int, int] = dict(earlier.numbers) if earlier else {}
        """Each object's place in `objects`, by `id`."""
        self._depth = 0

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS:
            self.items += (kind, value)
        elif kind is float:
            self.items += (kind, value.hex())
        elif (number := self.numbers.get(id(value))) is not None:
            self.items += ("again", number)
        else:
            if kind is not tuple and kind is not MethodType:
                self._number(value)
            self._depth += 1
            if self._depth > MAX_DEPTH or len(self.items) > MAX_ITEMS:
                raise Error(
                    f"the Python state that the model can reach is nested more than {MAX_DEPTH} deep or has more than "
                    f"{MAX_ITEMS} items (at a {kind.__name__}); keep such data in a tensor, or outside the model"
                )
            _method_for(kind)(self, value)
            self._depth -= 1

    def add_root(self, model: nn.Module, with_hooks: bool) -> None:
        self._number(model)
        self._module(model, BOOKKEEPING | {"forward"}, with_hooks)

    def _number(self, value: Any) -> None:
        self.numbers[id(value)] = len(self.objects)
        self.objects.append(value)

    def _module(self, module: nn.Module, skipped: frozenset[str] = BOOKKEEPING, with_hooks: bool = True) -> None:
        state, items, add = module.__dict__, self.items, self.add
        items.append(type(module))
        hooks = hooks_of(state)
        if any(hooks) or isinstance(module, nn.RNNBase):
            skipped = skipped | derived_attributes(module)
            if with_hooks and any(hooks):
                add(tuple(tuple(each.values()) for each in hooks))
        for name in state:
            if name not in skipped:
                value = state[name]
                if type(value) in ATOMS:
                    items += (name, type(value), value)
                else:
                    items.append(name)
                    add(value)
        for members in members_of(state):
            items.append(len(members))
            for name, member in members.items():
                items.append(name)
                add(member)

    def _tensor(self, tensor: torch.Tensor) -> None:
        self.items += (tensor.shape, tensor.dtype, tensor.requires_grad)

    def _uninitialized(self, _: torch.Tensor) -> None:
        raise Error("the model has a lazy module that is not initialized; call the model once before compiling it")

    def _each(self, kind: type, values: Iterable[Any]) -> None:
        self.items.append(kind)
        for value in values:
            self.add(value)
        self.items.append("end")

    def _entries(self, kind: type, entries: dict[Any, Any]) -> None:
        items = self.items
        items += (kind, len(entries))
        for key, value in list(entries.items()):
            if type(key) is str and type(value) in ATOMS:
                items += (key, type(value), value)
            else:
                self.add(key)
                self.add(value)

    def _dict(self, value: dict[Any, Any]) -> None:
        if value is sys.modules or "__builtins__" in value:
            self.items.append(id(value))
        else:
            self._entries(dict, value)
            self._object(value)

    def _collection(self, value: Any) -> None:
        self._each(list, value)
        self._object(value)

    def _object(self, value: Any) -> None:
        self._entries(type(value), attributes_of(value))

    def _function(self, function: FunctionType) -> None:
        # By its code, so that a lambda made anew for each call is the same lambda.
        self.items += (function.__code__, id(function.__globals__))
        if is_user_file(function.__code__.co_filename):
            parts = (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function) or None)
        else:
            parts = (vars(function).get("__wrapped__"), None, None, None)
        self._each(FunctionType, parts)

    def _cell(self, cell: CellType) -> None:
        self._each(CellType, cell_contents(cell).values())

    def _array(self, array: Any) -> None:
        self.items += (type(array), array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest())

    def _opaque(self, value: Any) -> None:
        self.items += (type(value), value if type(value).__hash__ else _Identity(value))


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def cell_contents(cell: CellType) -> dict[str, Any]:
    try:
        return {"value": cell.cell_contents}
    except ValueError:
        return {}


def _by_fields(*names: str) -> Callable[[Fingerprint, Any], None]:
    return lambda self, value: self._each(type(value), [getattr(value, name, None) for name in names])


_METHODS: list[tuple[Any, Callable[[Fingerprint, Any], None]]] = [
    (nn.parameter.UninitializedTensorMixin, Fingerprint._uninitialized),
    (torch.Tensor, Fingerprint._tensor),
    (nn.Module, Fingerprint._module),
    (is_opaque, Fingerprint._opaque),
    (dict, Fingerprint._dict),
    (tuple | list | set | frozenset | deque, Fingerprint._collection),
    (FunctionType, Fingerprint._function),
    (CellType, Fingerprint._cell),
    (MethodType, _by_fields("__func__", "__self__")),
    (partial, _by_fields("func", "args", "keywords")),
    (property, _by_fields("fget")),
    (slice, _by_fields("start", "stop", "step")),
    (numpy.ndarray | numpy.generic, Fingerprint._array),
    (int | float | str | bytes, Fingerprint._opaque),
    (lambda kind: kind.__dictoffset__ or slots_of(kind), Fingerprint._object),
]


@lru_cache(maxsize=4096)
def _method_for(kind: Any) -> Callable[[Fingerprint, Any], None]:
    for test, method in _METHODS:
        if test(kind) if test is is_opaque or isinstance(test, FunctionType) else issubclass(kind, test):
            return method
    return Fingerprint._opaque
