"""What running code can get hold of by some names, found without running any of it."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import BuiltinMethodType, FrameType, MappingProxyType, MethodType, MethodWrapperType
from typing import Any

import numpy
import torch
from torch import nn

from apir.frontend.caches import CACHED_FUNCTION, results_in
from apir.frontend.fingerprint import ATOMS, is_namespace
from apir.frontend.structure import attributes_of, slots_of
from apir.frontend.torch_internals import members_of


def variables(frame: FrameType, names: Iterable[str]) -> list[Any]:
    own, others = frame.f_locals, frame.f_globals
    return [own[name] if name in own else others[name] for name in names if name in own or name in others]


def reach(roots: Iterable[Any], names: Collection[str]) -> list[Any]:
    """The roots, the contents of containers, and the attributes with those names, to any depth."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in found and type(value) not in ATOMS and type(value) is not float:
            found[id(value)] = value
            pending += contents_of(value)
            pending += attributes_named(value, names)
    return list(found.values())


def contents_of(value: Any) -> list[Any]:
    """What it gives to code that names no attribute."""
    kind = type(value)
    if issubclass(kind, dict):
        return [] if is_namespace(value) else list(dict.values(value))
    for base in (tuple, list, set, frozenset, deque):
        if issubclass(kind, base):
            return list(base.__iter__(value))
    if kind is MappingProxyType:
        return list(value.values())
    if kind is CACHED_FUNCTION:
        return results_in(value)
    if kind is numpy.ndarray:
        return [value.base]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind in (MethodType, BuiltinMethodType, MethodWrapperType):
        return [value.__self__]
    return [value.get(None)] if kind is ContextVar else [value()] if kind is weakref.ref else []


def attributes_named(value: Any, names: Collection[str]) -> list[Any]:
    found = [entries[name] for entries in tables_of(value) for name in names if name in entries]
    if ("__dict__" in names or "vars" in names) and type(value).__dictoffset__:
        found.append(vars(value))
    return [*found, type(value)] if "__class__" in names or "type" in names else found


def tables_of(value: Any) -> Iterator[Any]:
    """The mappings in which an attribute of the value may be found."""
    kind = type(value)
    if issubclass(kind, type):
        yield from map(vars, value.__mro__)
    elif not issubclass(kind, torch.Tensor):
        if slots_of(kind):
            yield attributes_of(value)
        elif kind.__dictoffset__ or issubclass(kind, threading.local):
            yield (entries := vars(value))
            if issubclass(kind, nn.Module) and "_modules" in entries:
                yield from members_of(entries)
        if kind.__module__ != "builtins":
            yield from map(vars, kind.__mro__[:-1])
