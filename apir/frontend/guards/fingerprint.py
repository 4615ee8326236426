"""A hashable summary of Python state: all that a trace can depend on, and no tensor's contents."""

from __future__ import annotations

import array
import enum
import functools
import gc
import hashlib
import logging
import operator
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from decimal import Decimal
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    SimpleNamespace,
)
from typing import Any

import numpy
import torch
from torch import nn

from apir.errors import Error
from apir.frontend.graph_break import GraphBreak
from apir.frontend.structure import MAX_DEPTH, attributes_of, is_opaque, is_users_attribute, per_class, slots_of
from apir.frontend.torch_internals import BOOKKEEPING, FLAT_WEIGHTS, derived_attributes, hooks_of, members_of
from apir.frontend.user_code import CodeOrigin, origin_of

MAX_ITEMS = 2_000_000
ATOMS = frozenset({type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size})
SCALARS = frozenset({int, float, numpy.float64})
_FIXED = ATOMS - SCALARS
_LONGEST_LIST_OF_SCALARS = 64
MISSING: Any = object()
Scalar = tuple[int, Any, Any, Any]
"""A number that could be replaced: its place among the items, what holds it, its key there, and its value."""
Arrangement = tuple[tuple[int, str], ...]
CACHED_FUNCTION = type(functools.cache(len))


class Focus:
    """For some classes, the only attributes of their instances that a trace has read."""

    def __init__(self, names: Iterable[tuple[type, tuple[str, ...]]]) -> None:
        self.names = dict(names)


focus_on = lru_cache(maxsize=256)(Focus)
"""Equal ones are the same object."""


class Fingerprint:
    """Equal `items` mean equal state, and then `objects` lists corresponding objects in the same order."""

    def __init__(self, earlier: Fingerprint | None = None) -> None:
        self.focus: Focus | None = earlier.focus if earlier else None
        self.items: list[Any] = []
        self.scalars: list[Scalar] = []
        self.objects: list[Any] = list(earlier.objects) if earlier else []
        self.numbers: dict[int, int] = dict(earlier.numbers) if earlier else {}
        """Each object's place in `objects`, by `id`."""
        self.revisited: set[int] = set()
        self.derived: set[int] = set()
        """The weights that hooks make anew. Whether they need a gradient counts only where an old one is read."""
        self._depth = 0

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS:
            self.items += (kind, value)
        elif kind in SCALARS:
            self.items += (kind, value.hex())
        elif (key := id(value)) in self.numbers:
            self.items += ("again", self.numbers[key])
            self.revisited.add(self.numbers[key])
        else:
            if kind is not tuple and kind is not MethodType:
                self.numbers[key] = len(self.objects)
                self.objects.append(value)
            self._depth += 1
            if self._depth > MAX_DEPTH or len(self.items) > MAX_ITEMS:
                raise GraphBreak(
                    f"the Python state that the model can reach is nested more than {MAX_DEPTH} deep or has more than "
                    f"{MAX_ITEMS} items (at a {kind.__name__}); keep such data in a tensor, or outside the model"
                )
            _method_for(kind)(self, value)
            self._depth -= 1

    def add_entry(self, holder: Any, key: Any, value: Any) -> None:
        if type(value) in SCALARS:
            self.scalars.append((len(self.items) + 1, holder, key, value))
        self.add(value)

    def outline(self) -> list[Any]:
        """The items without the values of `scalars`."""
        items = self.items.copy()
        for scalar in self.scalars:
            items[scalar[0]] = None
        return items

    def put_behind(self, earlier: Fingerprint) -> None:
        """So that it describes the state of the one that it continues too."""
        count = len(earlier.items)
        self.scalars = earlier.scalars + [(at + count, holder, key, value) for at, holder, key, value in self.scalars]
        self.items = earlier.items + self.items
        self.revisited |= earlier.revisited
        self.derived |= earlier.derived

    def _attribute_names(self, kind: type, state: dict[str, Any]) -> tuple[str, ...]:
        read = self.focus.names.get(kind) if self.focus else None
        return tuple(state if read is None else filter(state.__contains__, read))

    def add_contents(self, value: Any) -> None:
        _method_for(type(value))(self, value)

    def add_root(self, model: nn.Module, with_hooks: bool) -> None:
        self.number(model)
        self._module(model, BOOKKEEPING | {"forward"}, with_hooks)

    def number(self, value: Any) -> None:
        self.numbers[id(value)] = len(self.objects)
        self.objects.append(value)

    def _module(self, module: nn.Module, skipped: frozenset[str] = BOOKKEEPING, with_hooks: bool = True) -> None:
        state, items = module.__dict__, self.items
        items.append(type(module))
        if issubclass(type(module), nn.RNNBase):
            skipped = skipped | FLAT_WEIGHTS
        if with_hooks and any(hooks := hooks_of(state)):
            self.add(tuple(tuple(each.values()) for each in hooks))
            derived = [name for name in sorted(derived_attributes(module)) if name in state]
            skipped = skipped.union(derived)
            for weight in (state[name] for name in derived):
                items += (weight.shape, weight.dtype)
                self.derived.add(len(self.objects))
                self.number(weight)
        names = _names_without(self._attribute_names(type(module), state), skipped)
        items.append(names)
        # Every call of the model runs these loops for every module, so they call `add` only where they must.
        for name in names:
            if (kind := type(value := state.get(name))) in _FIXED:
                items += (kind, value)
            else:
                self.add_entry(state, name, value)
        for members in members_of(state):
            if not members:
                items.append(())
                continue
            items.append(keys := tuple(members))
            for key in keys:
                if (member := members.get(key)) is None:
                    items.append(None)
                else:
                    self.add(member)

    def _script_module(self, _: torch.jit.ScriptModule) -> None:
        raise Error("a TorchScript module cannot be captured; compile the module that it was made from")

    def _tensor(self, tensor: torch.Tensor) -> None:
        self.items += geometry_of(tensor)
        self.add_without_sizes(tensor)

    def add_without_sizes(self, tensor: torch.Tensor) -> None:
        items = self.items
        items += (tensor.dtype, tensor.requires_grad)
        for name, value in tensor.__dict__.items():
            if is_users_attribute(name, kind := type(value)):
                if kind in ATOMS:
                    items += ((name,), kind, value)
                else:
                    items.append((name,))
                    self.add(value)

    def _uninitialized(self, tensor: torch.Tensor) -> None:
        """It has no shape yet. That is an error only once the model uses it."""
        self.items.append(type(tensor))

    def _each(self, kind: type, values: Iterable[Any]) -> None:
        items = self.items
        items.append(kind)
        for value in values:
            if type(value) in ATOMS:
                items += (type(value), value)
            else:
                self.add(value)
        items.append("end")

    def _entries(self, kind: type, entries: dict[Any, Any], holder: Any) -> None:
        items = self.items
        items += (kind, len(entries))
        for key, value in list(entries.items()):
            if type(key) is str and type(value) in _FIXED:
                items += (key, type(value), value)
            else:
                self.add(key)
                if holder is None:
                    self.add(value)
                else:
                    self.add_entry(holder, key, value)

    def _dict(self, value: dict[Any, Any]) -> None:
        if is_namespace(value):
            self.items.append(id(value))
        else:
            # A subclass may show other entries than it has.
            self._entries(type(value), value, value if type(value) in (dict, OrderedDict, defaultdict) else None)
            if type(value) is not dict:
                self._object(value)

    def _collection(self, value: Any) -> None:
        if type(value) is list and len(value) <= _LONGEST_LIST_OF_SCALARS:
            self.items += (list, len(value))
            for index, item in enumerate(value.copy()):
                self.add_entry(value, index, item)
            return
        self._each(type(value), list(value))
        if type(value) not in (tuple, list, set):
            self.items.append(value.maxlen if isinstance(value, deque) else None)
            self._object(value)

    def _object(self, value: Any) -> None:
        kind = type(value)
        if slots_of(kind) or not kind.__dictoffset__:
            is_simple = not kind.__dictoffset__ and not issubclass(kind, dict)
            self._entries(kind, attributes_of(value), value if is_simple else None)
        else:
            state = vars(value)
            self._entries(kind, {name: state.get(name) for name in self._attribute_names(kind, state)}, state)

    def _function(self, function: FunctionType) -> None:
        # By its code, so that a lambda made anew for each call is the same lambda.
        self.items += (function.__code__, id(function.__globals__))
        if origin_of(function.__code__.co_filename) in (CodeOrigin.USER, CodeOrigin.FOLLOWED):
            parts = (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function) or None)
        else:
            parts = (vars(function).get("__wrapped__"), vars(function).get("registry"), None, None)
        self._each(FunctionType, parts)

    def _cell(self, cell: CellType) -> None:
        self._entries(CellType, cell_contents(cell), cell)

    def _getter(self, getter: Any) -> None:
        count = len(self.scalars)
        self._each(type(getter), getter.__reduce__())
        del self.scalars[count:]  # They are in copies.

    def _array(self, value: Any) -> None:
        numbers = numpy.asarray(value)
        if numbers.dtype.hasobject:
            self._each(type(value), numbers.flat)
        self.items += (type(value), numbers.shape, numbers.dtype, hashlib.sha256(numbers.tobytes()).digest())

    def _number(self, value: Any) -> None:
        """By its text too, since numbers that are equal can differ, as 0j and -0j do."""
        self.items += (repr(value), value)
        self._object(value)

    def _opaque(self, value: Any) -> None:
        is_hashable = type(value).__hash__ is not None and type(value) is not memoryview
        self.items += (type(value), value if is_hashable else Identity(value))


class Identity:
    """A key for an object that cannot be hashed."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@lru_cache(maxsize=4096)
def _names_without(names: tuple[str, ...], skipped: frozenset[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in skipped)


def geometry_of(tensor: torch.Tensor) -> tuple[Any, Any]:
    return tensor.shape, tensor.layout is torch.strided and not tensor.is_nested and tensor.stride()


def cell_contents(cell: CellType) -> dict[str, Any]:
    try:
        return {"value": cell.cell_contents}
    except ValueError:
        return {}


def is_namespace(entries: dict[Any, Any]) -> bool:
    """Such a dict leads to everything, so only the entries that code mentions are followed."""
    return entries is sys.modules or "__builtins__" in entries


def is_constant(value: Any) -> bool:
    """Whether the object's own part of a fingerprint can never change."""
    kind = type(value)
    return (
        kind in (property, frozenset, BuiltinMethodType)
        or _method_for(kind) is Fingerprint._opaque
        or (kind is dict and is_namespace(value))
    )


def is_plain_object(kind: Any) -> bool:
    """Whether an instance is summed up by its type and its `__dict__`."""
    return _method_for(kind) is Fingerprint._object and not slots_of(kind)


def has_hidden_state(kind: Any) -> bool:
    """Whether an instance can change with no change to its fingerprint, as one of a class that is written in C can."""
    method = _method_for(kind)
    in_c = (each for each in kind.__mro__[:-1] if isinstance(vars(each).get("__new__"), BuiltinMethodType))
    return method is Fingerprint._opaque or (method is Fingerprint._object and bool({*in_c} - {SimpleNamespace}))


def _by(parts: Callable[[Any], Iterable[Any]]) -> Callable[[Fingerprint, Any], None]:
    return lambda self, value: self._each(type(value), parts(value))


def _by_fields(*names: str) -> Callable[[Fingerprint, Any], None]:
    return _by(lambda value: [getattr(value, name, None) for name in names])


_METHODS: list[tuple[Any, Callable[[Fingerprint, Any], None]]] = [
    (nn.UninitializedParameter | nn.UninitializedBuffer, Fingerprint._uninitialized),
    (torch.Tensor, Fingerprint._tensor),
    (torch.jit.ScriptModule, Fingerprint._script_module),
    (nn.Module, Fingerprint._module),
    (enum.Enum, _by(lambda each: [each._name_, each._value_, *[x for x in vars(each).items() if x[0][0] != "_"]])),
    (logging.Logger, _by(operator.attrgetter("name", "level", "disabled"))),
    (is_opaque, Fingerprint._opaque),
    (CACHED_FUNCTION, _by(lambda cached: [cached.__wrapped__, *results_in(cached)])),
    (operator.attrgetter | operator.itemgetter | operator.methodcaller, Fingerprint._getter),
    (dict, Fingerprint._dict),
    (tuple | list | set | frozenset | deque, Fingerprint._collection),
    (FunctionType, Fingerprint._function),
    (CellType, Fingerprint._cell),
    (MethodType, _by_fields("__func__", "__self__")),
    (partial, _by_fields("func", "args", "keywords")),
    (property, _by_fields("fget")),
    (slice, _by_fields("start", "stop", "step")),
    (BuiltinMethodType, _by_fields("__qualname__", "__module__", "__self__")),
    (MethodWrapperType, _by_fields("__qualname__", "__self__")),
    (staticmethod | classmethod, _by_fields("__func__")),
    (MappingProxyType, _by(lambda proxy: list(proxy.items()))),
    (type({}.keys()) | type({}.values()) | type({}.items()), _by(list)),
    (threading.local, _by(lambda local: [vars(local)])),
    (ContextVar, _by(lambda variable: [variable.get(...), variable.name])),
    (weakref.ref, _by(lambda reference: [reference()])),
    (numpy.ndarray | numpy.generic | bytearray | array.array, Fingerprint._array),
    (int | float | complex | Decimal | str | bytes, Fingerprint._number),
    (lambda kind: kind.__dictoffset__ or slots_of(kind), Fingerprint._object),
]


@per_class
def _method_for(kind: Any) -> Callable[[Fingerprint, Any], None]:
    for test, method in _METHODS:
        if test(kind) if test is is_opaque or isinstance(test, FunctionType) else issubclass(kind, test):
            return method
    return Fingerprint._opaque


def arrangement_of(tensor: torch.Tensor) -> Arrangement:
    """What a trace can tell of the strides, whatever the sizes: how each dimension follows the one inside it."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return ()
    found, expected = [], 1
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(tensor.stride()) if tensor.shape[dim] > 1):
        found.append((dim, "dense" if stride == expected else "gap" if stride else "repeat"))
        expected = stride * tensor.shape[dim] if stride else expected
    return tuple(found)


def results_in(cached: Any) -> list[Any]:
    """Those in a `functools` cache, oldest first. A hit runs no Python, so they count as state.

    Only the garbage collector is told of them.
    """
    held = gc.get_referents(cached)
    if cached.cache_info().currsize == 0:
        return []
    if cached.cache_info().maxsize is None:
        return list(next(each for each in held if type(each) is dict).values())
    # Each entry shows as its key, its result and the class of its link, and the dict of links follows them.
    links = [at for at, each in enumerate(held) if type(each) is type and each.__name__ == "_lru_list_elem"][:-1]
    results = {id(held[at - 2]): held[at - 1] for at in links}
    return [results.get(id(key)) for key in list(held[links[-1] + 1])]
