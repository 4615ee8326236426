"""The globals, closure values and class attributes that the user's code read, and whether they still hold."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from apir.frontend.fingerprint import ATOMS, Fingerprint
from apir.frontend.places import MISSING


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


class Guards:
    def __init__(self, reads: Iterable[Read], state: Fingerprint) -> None:
        values = [(read, read.value()) for read in reads]
        self._fixed = [(read, value) for read, value in values if _is_fixed(value)]
        self._deep = [read for read, value in values if not _is_fixed(value)]
        self._items = self.extend(state).items

    def extend(self, state: Fingerprint) -> Fingerprint:
        """The call's state, followed by what the reads give now."""
        extended = Fingerprint(state)
        for read in self._deep:
            extended.add(read.value())
        return extended

    def check(self, state: Fingerprint) -> Fingerprint | None:
        """The extended state, or None if a read gives something else now."""
        for read, expected in self._fixed:
            value = read.value()
            if value is not expected and not (type(value) is type(expected) and value == expected):
                return None
        extended = self.extend(state)
        return extended if extended.items == self._items else None


def _is_fixed(value: Any) -> bool:
    """Whether the value has nothing inside that can change."""
    if isinstance(value, FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return not value.__closure__ and not vars(value) and all(map(_is_fixed, defaults))
    return value is MISSING or type(value) in ATOMS or isinstance(value, type | ModuleType | BuiltinFunctionType)


class Mentions(NamedTuple):
    chains: list[tuple[str, ...]]
    """Each global that the code reads or writes, with the attributes that it takes from it."""
    names: frozenset[str]
    """All that might be the name of an attribute."""
    imports: list[str]


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    chains: list[tuple[str, ...]] = []
    imports, in_chain = [], False
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if kind in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
            chains.append((name,))
            in_chain = kind == "LOAD_GLOBAL"
        elif in_chain and kind in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            chains[-1] += (name,)
            in_chain = kind != "STORE_ATTR"
        elif kind != "EXTENDED_ARG":
            in_chain = False
            if kind == "IMPORT_NAME":
                imports.append(name)
    strings = [constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()]
    names = [name for name in (*code.co_names, *strings, code.co_name) if not name.startswith("__")]
    return Mentions(list(dict.fromkeys(chains)), frozenset(names), imports)


def steps(namespace: dict[str, Any], chain: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    """The class or dict that holds each name of the chain, for as long as no code has to run to get it."""
    holder: Any = namespace
    for name, following in zip(chain, (*chain[1:], None)):
        yield holder, name
        value = Read(holder, (name,)).value()
        if isinstance(value, type):
            holder = value
        elif type(value).__dictoffset__ and (isinstance(value, ModuleType) or following in vars(value)):
            holder = vars(value)
        else:
            return
