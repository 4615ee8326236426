"""Replacing a function of a module or class for one thread. All other threads go on calling the original."""

from __future__ import annotations

import builtins
import contextlib
import gc
import inspect
import threading
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

_LOCK = threading.Lock()
_ABSENT: Any = object()


class Override:
    """Stands for the calling thread's replacement, or else the original, even where that is a class such as `type`."""

    def __init__(self, original: Any, own_entry: Any) -> None:
        self._original, self._own_entry = original, own_entry
        self._by_thread: dict[int, Any] = {}
        if isinstance(original, type):
            # A metaclass calls `type.__new__`, which would find this object's own.
            vars(self)["__new__"] = original.__new__

    def _current(self) -> Any:
        return self._by_thread.get(threading.get_ident(), self._original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._by_thread.get(threading.get_ident(), self._original)(*args, **kwargs)
        return self if result is self._original else result  # For `type(kind) is type`.

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._current().__get__(instance, owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original if callable(self._original) else self._current(), name)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._original)

    def __subclasscheck__(self, kind: Any) -> bool:
        return kind is self or issubclass(kind, self._original)

    def __mro_entries__(self, _: Any) -> tuple[Any]:
        return (self._original,)

    def __getitem__(self, item: Any) -> Any:
        return self._original[item]

    def __or__(self, other: Any) -> Any:
        return self._original | other

    __ror__ = __or__


class _PropertyOverride(Override):
    def __set__(self, instance: Any, value: Any) -> None:
        self._current().__set__(instance, value)


@contextlib.contextmanager
def overridden(holder: Any, name: str, replacement: Any) -> Iterator[None]:
    """`holder` is a class, a module, or a dict of globals, in which a builtin can be overridden too."""
    entries, thread = holder if isinstance(holder, dict) else vars(holder), threading.get_ident()
    with _LOCK:
        override: Any = entries.get(name, _ABSENT)
        if not isinstance(override, Override):
            kind = _PropertyOverride if isinstance(override, property) or name == "__class__" else Override
            override = kind(original_of(holder, name), override)
            _assign(holder, name, override)
        outer, override._by_thread[thread] = override._by_thread.get(thread, _ABSENT), replacement
    try:
        yield
    finally:
        with _LOCK:
            override._by_thread[thread] = outer
            if outer is _ABSENT:
                del override._by_thread[thread]
            if entries.get(name, _ABSENT) is override and not override._by_thread:
                _assign(holder, name, override._own_entry)


def original_of(holder: Any, name: str) -> Any:
    if isinstance(holder, dict):
        found = holder[name] if name in holder else getattr(builtins, name)
    elif name == "__class__":
        found = vars(object)[name]
    else:
        found = inspect.getattr_static(holder, name)
    return found._original if isinstance(found, Override) else found


def own_entry(namespace: dict[str, Any], name: str) -> dict[str, Any]:
    """A dict of the one entry that the globals have under the name, or of none, whatever overrides it."""
    found = namespace.get(name, _ABSENT)
    found = found._own_entry if isinstance(found, Override) else found
    return {} if found is _ABSENT else {name: found}


def table_of(owner: Any) -> dict[str, Any]:
    """A class shows its dict only through a proxy, which is read-only and several times slower."""
    table = getattr(owner, "__dict__", {})
    return gc.get_referents(table)[0] if type(table) is MappingProxyType else table


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, dict):
        holder.pop(name) if value is _ABSENT else holder.update({name: value})
    elif name == "__class__":  # To `setattr`, that would be the metaclass.
        _assign(table_of(holder), name, value)
        holder.__doc__ = holder.__doc__  # Any assignment makes Python forget what it has looked up in the class.
    else:
        delattr(holder, name) if value is _ABSENT else setattr(holder, name, value)
