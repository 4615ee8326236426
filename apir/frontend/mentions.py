"""The names that a function's bytecode mentions."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from apir.frontend.guards import Read


class Mentions(NamedTuple):
    chains: list[tuple[str, ...]]
    """Each global that the code reads or writes, with the attributes that it takes from it."""
    names: frozenset[str]
    """All that might be the name of an attribute."""
    imports: list[str]
    compared: list[tuple[str, ...]]
    """The variables of each `a is b`."""


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    chains: list[tuple[str, ...]] = []
    imports, in_chain = [], False
    instructions = list(dis.get_instructions(code))
    for instruction in instructions:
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
    return Mentions(list(dict.fromkeys(chains)), frozenset(names), imports, list(_compared_variables(instructions)))


def _compared_variables(instructions: list[dis.Instruction]) -> Iterator[tuple[str, ...]]:
    loaded: tuple[str, ...] = ()
    for instruction in instructions:
        if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            loaded += instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            continue
        if instruction.opname == "IS_OP" and len(loaded) > 1:
            yield loaded[-2:]
        loaded = ()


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
