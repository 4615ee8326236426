"""What a function can read and write, from the names in its bytecode and the objects that they lead to."""

from __future__ import annotations

import dis
import re
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FrameType, MappingProxyType, MethodType, MethodWrapperType
from typing import Any, Literal, NamedTuple

import numpy
import torch
from torch import nn

from apir.frontend.guards.fingerprint import ATOMS, CACHED_FUNCTION, is_namespace, results_in
from apir.frontend.structure import attributes_of, slots_of
from apir.frontend.torch_internals import members_of

_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_DEREF")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_SETS_ATTRIBUTES = ("setattr", "delattr", "__setattr__", "__delattr__")
_SETS_ITEMS = (
    "__setitem__", "__delitem__", "setitem", "delitem", "iadd", "shuffle", "_count_elements", "heappush", "heappop",
    "heappushpop", "heapreplace", "heapify", "insort", "insort_left", "insort_right",
    "fill", "put", "copyto", "place", "putmask", "at", "fill_diagonal", "put_along_axis", "partition",
)  # fmt: skip
"""Functions that change a container or an array in C."""
MUTATORS = frozenset({
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "discard", "clear",
    "add", "update", "setdefault", "sort", "reverse", "rotate", "move_to_end", "__setitem__", "__delitem__",
    "difference_update", "intersection_update", "symmetric_difference_update",
    "byteswap", "frombytes", "fromlist", "fromunicode", "fill", "put", "partition", "resize", "itemset", "setfield",
})  # fmt: skip


class NameLoad(NamedTuple):
    names: tuple[str, ...]
    owner: tuple[str, ...] | None
    """The variable and the attributes that lead to it: empty for a variable, and None after any other expression."""
    is_indexed: bool
    """Whether a literal key follows, as in `options["scale"]`."""


class StateWrite(NamedTuple):
    kind: Literal["attribute", "item", "in place", "global", "name", "cell"]
    names: frozenset[str]
    """Those on its lines, by some of which it finds its target."""
    key: str | None = None
    variable: str | None = None
    """The one that holds the key. With neither, the key can be any."""


class CodeInfo(NamedTuple):
    chains: list[tuple[str, ...]]
    """Each global that the code reads or writes, with the attributes that it takes from it."""
    names: frozenset[str]
    """All that might be the name of an attribute."""
    imports: list[str]
    compared: list[tuple[str, ...]]
    """The variables of each `a is b`."""
    asks_for_a_class: bool
    """Whether it takes the `__class__` of anything but `self`."""
    loads: dict[int, NameLoad]
    writes: dict[int, StateWrite]
    """Both are by the instruction's offset."""
    loaded: frozenset[str]
    passed_on: frozenset[str]
    """The globals that it does something else with than to call them, or to test an instance."""


@lru_cache(maxsize=4096)
def analyze(code: CodeType) -> CodeInfo:
    offsets, instructions, prefixes = defaultdict[int, list[int]](list), [], []
    for each in dis.get_instructions(code):
        prefixes.append(each.offset)
        if each.opname != "EXTENDED_ARG":
            offsets[each.offset], prefixes = prefixes, []
            instructions.append(each)
    constants = [each for given in code.co_consts for each in (given if type(given) is tuple else [given])]
    strings = [name for each in constants if isinstance(each, str) for name in _names_in(each)]
    loads = {at: load for offset, load in _loads(instructions) for at in offsets[offset]}
    return CodeInfo(
        list(dict.fromkeys(_chains(instructions))),
        frozenset((*code.co_names, *strings, code.co_name)),
        [each.argval for each in instructions if each.opname == "IMPORT_NAME"],
        list(_compared_variables(instructions)),
        any(load.names == ("__class__",) and load.owner not in ((), ("self",)) for load in loads.values()),
        loads,
        {at: write for offset, write in _writes(code, instructions) for at in offsets[offset]},
        frozenset(name for load in loads.values() for name in load.names),
        frozenset(_globals_passed_on(instructions)),
    )


def _globals_passed_on(instructions: list[dis.Instruction]) -> Iterator[str]:
    tested = False
    for each in instructions:
        if each.opname == "LOAD_GLOBAL" and "NULL" in each.argrepr:
            tested = each.argval == "isinstance"
        elif each.opname in _LOADS_GLOBAL and not tested:
            yield each.argval
        elif each.opname.startswith("CALL"):
            tested = False


def _names_in(text: str) -> list[str]:
    """As `getattr`, `attrgetter` and `format` take them."""
    dotted = [text] if text.replace(".", "_").isidentifier() else re.findall(r"{\w*\.([\w.]+)", text)
    return [name for each in dotted for name in each.split(".")]


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """Newer Pythons fuse two instructions into one, which has both names."""
    given = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return tuple(each for each in given if isinstance(each, str))


def _chains(instructions: list[dis.Instruction]) -> list[tuple[str, ...]]:
    chains: list[tuple[str, ...]] = []
    in_chain = False
    for instruction in instructions:
        kind, name = instruction.opname, instruction.argval
        if kind in (*_LOADS_GLOBAL, "STORE_GLOBAL", "DELETE_GLOBAL"):
            chains.append((name,))
            in_chain = kind in _LOADS_GLOBAL
        elif in_chain and kind in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            chains[-1] += (name,)
            in_chain = kind != "STORE_ATTR"
        else:
            in_chain = False
    return chains


def _compared_variables(instructions: list[dis.Instruction]) -> Iterator[tuple[str, ...]]:
    loaded: tuple[str, ...] = ()
    for instruction in instructions:
        if instruction.opname.startswith(_LOADS_VARIABLE):
            loaded += _names(instruction)
            continue
        if instruction.opname == "IS_OP" and len(loaded) > 1:
            yield loaded[-2:]
        loaded = ()


def _loads(instructions: list[dis.Instruction]) -> Iterator[tuple[int, NameLoad]]:
    """But for those that only ask whether there is a value."""
    chain: tuple[str, ...] | None = None
    for at, each in enumerate(instructions[:-1]):
        second, third = instructions[at + 1], instructions[min(at + 2, len(instructions) - 1)]
        is_variable = any(kind in each.opname for kind in (*_LOADS_VARIABLE, *_LOADS_GLOBAL))
        is_load = is_variable or each.opname in (*_LOADS_ATTRIBUTE, "LOAD_CONST", "IMPORT_FROM")
        is_constant = second.opname == "LOAD_CONST"
        only_asks = (
            second.opname.endswith("_NONE")
            or (second.opname, each.argval) == ("CONTAINS_OP", "modules")
            or (is_constant and third.opname == "IS_OP")
        )
        owner = () if is_variable else chain if each.opname in _LOADS_ATTRIBUTE and not each.is_jump_target else None
        chain = None if owner is None else (*owner, *_names(each)[-1:])
        if is_load and not only_asks and _names(each):
            is_indexed = is_constant and isinstance(second.argval, str) and third.opname.startswith("BINARY_")
            is_indexed |= second.argval == "get" and third.opname == "LOAD_CONST" and isinstance(third.argval, str)
            yield each.offset, NameLoad(_names(each), owner, is_indexed)


def _writes(code: CodeType, instructions: list[dis.Instruction]) -> Iterator[tuple[int, StateWrite]]:
    by_line, first_at = defaultdict[int, set[str]](set), dict[Any, int]()
    for index, each in enumerate(instructions):
        by_line[_lines(each).start].update(_names(each))
        first_at.setdefault(each.positions, index)
    for each in instructions:
        kind, lines = each.opname, _lines(each)
        is_setter = kind.startswith("LOAD_") and kind != "LOAD_CONST" and each.argval in _SETS_ATTRIBUTES + _SETS_ITEMS
        # A method that is passed on may be called from C, where no profiler sees it.
        is_setter |= kind == "LOAD_ATTR" and each.argval in MUTATORS and "NULL" not in each.argrepr
        is_setter |= (
            kind in ("KW_NAMES", "LOAD_CONST")
            and type(given := code.co_consts[each.arg or 0]) is tuple
            and "out" in given
        )
        if not (is_setter or kind.startswith(("STORE_", "DELETE_", "BINARY_OP"))) or "_FAST" in kind:
            continue
        # A call's arguments may be on the lines that follow, and the start of a chain on those before.
        reachable = range(lines.start, lines.stop + 3) if is_setter else range(lines.start - 3, lines.stop)
        is_complete = not is_setter and any(by_line[line] & {*code.co_varnames, *code.co_freevars} for line in lines)
        names = frozenset[str]().union(*(by_line[line] for line in (lines if is_complete else reachable)))
        names |= set(code.co_varnames[:1] if "super" in names else ())
        if is_setter and each.argval in _SETS_ATTRIBUTES:
            is_forwarded = code.co_name == each.argval and code.co_argcount > 1
            yield each.offset, StateWrite("attribute", names, variable=code.co_varnames[1] if is_forwarded else None)
        elif is_setter or kind.endswith("_SLICE") or (kind == "BINARY_OP" and each.argrepr == "|="):
            yield each.offset, StateWrite("item", names)
        elif kind.endswith("_SUBSCR"):
            index = first_at[each.positions]
            key = instructions[index - 1]
            is_direct = not instructions[index].is_jump_target and len(_names(key)) > 0
            literal = _names(key)[-1] if is_direct and key.opname == "LOAD_CONST" and type(key.argval) is str else None
            variable = _names(key)[-1] if is_direct and key.opname.startswith(_LOADS_VARIABLE) else None
            yield each.offset, StateWrite("item", names, literal, variable)
        elif kind == "BINARY_OP" and each.argrepr.endswith("="):
            yield each.offset, StateWrite("in place", names)
        elif kind.endswith("_ATTR"):
            yield each.offset, StateWrite("attribute", names, each.argval)
        elif kind.endswith("_GLOBAL"):
            yield each.offset, StateWrite("global", names, each.argval)
        elif kind.endswith("_NAME"):
            yield each.offset, StateWrite("name", names, each.argval)
        elif kind.endswith("_DEREF") and each.argval in code.co_freevars:
            yield each.offset, StateWrite("cell", names)


def _lines(instruction: dis.Instruction) -> range:
    where = instruction.positions
    return range(where.lineno, (where.end_lineno or where.lineno) + 1) if where and where.lineno else range(0)


def variables(frame: FrameType, names: Iterable[str]) -> list[Any]:
    own, others = frame.f_locals, frame.f_globals
    return [own[name] if name in own else others[name] for name in names if name in own or name in others]


def reachable(roots: Iterable[Any], names: Collection[str]) -> list[Any]:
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
        # Those of a compiled `forward` lead to all its programs.
        found += [] if str(type(value).__module__).startswith("apir.") else [vars(value)]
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
