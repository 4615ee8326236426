"""Mutable Python state, read and written in one way whatever holds it."""

from __future__ import annotations

import array
import random
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy
import torch
from torch import nn

from apir.frontend.fingerprint import cell_contents, is_namespace
from apir.frontend.sources import is_user_module
from apir.frontend.structure import attributes_of, is_opaque, set_attribute, slots_of, tensor_attributes
from apir.frontend.torch_internals import hooks_of, members_of
from apir.rng import get_state, set_state

Contents = dict[Any, Any]
MISSING: Any = object()
ARRAYS = (numpy.ndarray, bytearray, array.array)
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)


class Veil:
    """What a trace puts into a class for a while. It is no change of the model's."""

    covered: Any
    """The class's own entry, or `MISSING`."""


@dataclass(frozen=True, eq=False)
class Place:
    owner: Any
    what: str
    """For messages. `{}` stands for a key of the contents."""
    read: Callable[[], Contents]
    write: Callable[[Contents], None]
    is_generator: bool = False
    entries: Any = None
    """The dict that holds the contents, if there is one."""

    def put(self, key: Any, value: Any) -> None:
        """Set one entry, or remove it with `MISSING`. Where it can be done, the others are not touched."""
        if self.entries is not None:
            base: Any = OrderedDict if isinstance(self.entries, OrderedDict) else dict
            base.pop(self.entries, key, None) if value is MISSING else base.__setitem__(self.entries, key, value)
        elif type(self.owner) is list:
            self.owner[key : key + 1] = [] if value is MISSING else [value]
        else:
            self.write({name: item for name, item in (self.read() | {key: value}).items() if item is not MISSING})


def places_in(value: Any) -> Iterator[Place]:
    kind = type(value)
    if isinstance(value, nn.Module):
        what = f"the attribute {{}} of a {kind.__name__}"
        for entries in (vars(value), *members_of(vars(value))):
            yield _dict_place(value, what, entries)
        for hooks in hooks_of(vars(value)):
            yield _dict_place(value, f"the hooks of a {kind.__name__}", hooks)
    elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        yield _generator_place(value)
    elif isinstance(value, numpy.ndarray):
        yield Place(value, "a NumPy array", lambda: {0: value.copy()}, lambda new: numpy.copyto(value, new[0]))
    elif isinstance(value, bytearray | array.array):
        yield Place(value, "an array", lambda: {0: value[:]}, lambda new: value.__setitem__(slice(None), new[0]))
    elif isinstance(value, threading.local):
        yield _dict_place(value, "the attribute {} of a thread-local object", vars(value))
    elif isinstance(value, ContextVar):
        yield Place(value, "a context variable", lambda: {0: value.get(None)}, lambda new: value.set(new[0]) and None)
    elif isinstance(value, CellType):
        yield Place(value, "a variable of an enclosing function", partial(cell_contents, value), partial(_fill, value))
    elif isinstance(value, type):
        for each in value.__mro__:
            if is_user_module(each.__module__):
                yield _attribute_place(each, f"the class {each.__name__}", _class_entries, setattr)
    elif isinstance(value, torch.Tensor):
        yield _attribute_place(value, "a tensor", tensor_attributes, set_attribute)
    elif not is_opaque(kind):
        if isinstance(value, dict) and not is_namespace(value):
            yield _dict_place(value, f"the entry {{}} of a {kind.__name__}", value)
        elif isinstance(value, list | set | deque):
            yield Place(value, f"a {kind.__name__}", lambda: dict(enumerate(list(value))), partial(_refill, value))
        if kind.__dictoffset__ or slots_of(kind):
            name = f"the function {value.__name__}" if kind is FunctionType else f"a {kind.__name__}"
            yield _attribute_place(value, name, attributes_of, set_attribute)


def global_generators() -> list[Place]:
    return [_generator_place(random), _generator_place(numpy.random)]


def variable_place(namespace: dict[str, Any], name: str) -> Place:
    def write(contents: Contents) -> None:
        namespace.pop(name, None)
        namespace.update(contents)

    what = "the global variable {}" if "__name__" in namespace else "the attribute {} of a global object"
    return Place(
        namespace, what, lambda: {name: namespace[name]} if name in namespace else {}, write, entries=namespace
    )


def _generator_place(owner: Any) -> Place:
    what = "Python's" if owner is random or isinstance(owner, random.Random) else "NumPy's"
    return Place(owner, what, lambda: {0: get_state(owner)}, lambda new: set_state(owner, new[0]), is_generator=True)


def _dict_place(owner: Any, what: str, entries: Any) -> Place:
    base: Any = OrderedDict if isinstance(entries, OrderedDict) else dict

    def write(contents: Contents) -> None:
        base.clear(entries)
        for key, value in contents.items():
            base.__setitem__(entries, key, value)

    return Place(owner, what, lambda: dict(list(base.items(entries))), write, entries=entries)


def _attribute_place(owner: Any, name: str, read: Callable[[Any], Contents], assign: Callable[..., None]) -> Place:
    def write(contents: Contents) -> None:
        now = read(owner)
        for key in now.keys() - contents.keys():
            (type if isinstance(owner, type) else object).__delattr__(owner, key)
        for key, value in contents.items():
            if now.get(key, MISSING) is not value:
                assign(owner, key, value)

    entries = vars(owner) if read is attributes_of and not slots_of(type(owner)) else None
    return Place(owner, f"the attribute {{}} of {name}", partial(read, owner), write, entries=entries)


def _class_entries(kind: type) -> Contents:
    entries = ((name, x.covered if isinstance(x, Veil) else x) for name, x in vars(kind).copy().items())
    return {name: value for name, value in entries if not name.startswith("__") and value is not MISSING}


def _fill(cell: CellType, contents: Contents) -> None:
    if contents:
        cell.cell_contents = contents["value"]
    else:
        del cell.cell_contents


def _refill(collection: Any, contents: Contents) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(contents.values())
