"""Reading a pickle without importing or calling anything that it names."""

from __future__ import annotations

import pickle
from collections import OrderedDict
from typing import Any, ClassVar


class Inert:
    """A subclass stands for each class or function that a pickle names, and an instance for each call of one."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Inert:
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):
    """The one in Python. That in C fills a memo as long as any number in the stream says."""

    # A bytearray is filled before it is read.
    dispatch = {code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]}  # noqa: RUF012

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        return identity


def unpickled(stream: Any) -> Any:
    """The next pickle of the stream. Where that is damaged, any exception may come of it."""
    return _Unpickler(stream, encoding="utf-8").load()


def name_of(value: Any) -> str:
    """Of what the pickle named or called, or of its own type."""
    is_inert = isinstance(value, Inert) or (isinstance(value, type) and issubclass(value, Inert))
    return value.name if is_inert else type(value).__name__
