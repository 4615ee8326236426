"""What the code of a model's constructors and initializers says that they do.

On the meta device a constructor's initialization has no effect, and through `.data` or `trunc_normal_` it leaves no
trace either.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from apir.materialize.slots import Slot, slots_of

INITIALIZERS = ("reset_parameters", "_reset_parameters", "_init_weights")
"""The methods by which a module initializes itself, in PyTorch and in Hugging Face's libraries."""
_TRUSTED = {"torch", "transformers", "numpy", "apir", *sys.stdlib_module_names}
"""Their modules keep to the conventions."""
_METHODS = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_METHODS -= {"requires_grad_", "share_memory_", "detach_"}
_FUNCTIONS = {name for name in dir(nn.init) if name.endswith("_") and not name.startswith("_")}
_CASTS = {"to", "half", "bfloat16", "float", "double", "contiguous"}
_QUERIES = {"shape", "size", "dtype", "device", "numel"}
_ROUTINES = (FunctionType, MethodType, staticmethod, classmethod)
_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_")


class _Statement(NamedTuple):
    where: str
    names: list[str]
    """The globals and attributes that it reads."""
    end: dis.Instruction
    ends_on_self: bool
    has_call: bool
    calls_variable: bool
    """Whether it starts with a call of a local variable, or of what `getattr` gives."""
    has_text_index: bool


def initialized_by_constructors(model: nn.Module) -> dict[Slot, str]:
    """The tensors that a constructor may have set otherwise than the initializers will, each with the line."""
    found: dict[Slot, str] = {}
    for module in model.modules():
        for owner, statements in _constructors(module):
            slots, base = slots_of(module), super(owner, type(module))
            uncalled = {} if _calls_initializer(statements) else _initializers(type(module))
            added = [function for name, function in uncalled.items() if function is not getattr(base, name, None)]
            # An initializer that the constructor does not call was written to say the same again.
            again = (each for function in added for each in _statements_of(function, type(module)))
            repeated = {slot for each in again for slot in _targets(each, slots, False)}
            inherits = len(added) < len(uncalled)
            for each in statements:
                found |= {slot: each.where for slot in _targets(each, slots, inherits) if slot not in repeated}
    return found


def resets_again(module: nn.Module) -> bool:
    """Whether its constructor calls an initializer, which that of a base class or a child may have called already."""
    return any(_calls_initializer(statements) for _, statements in _constructors(module))


def _calls_initializer(statements: list[_Statement]) -> bool:
    return any(name in (*INITIALIZERS, "post_init") for each in statements for name in each.names)


def _initializers(kind: type) -> dict[str, Any]:
    return {name: getattr(kind, name) for name in INITIALIZERS if hasattr(kind, name)}


def _targets(statement: _Statement, slots: list[Slot], inherits_initializer: bool) -> list[Slot]:
    names, end = set(statement.names), statement.end
    stored = end.argval if end.opname == "STORE_ATTR" else None
    attributes = {slot.attribute for slot in slots}
    if stored in attributes and "Parameter" in names and not names & {"empty", "empty_like", "Tensor"}:
        if statement.ends_on_self:
            return [slot for slot in slots if slot.name == stored and inherits_initializer]
        return _named(slots, names | {stored})
    if {"Embedding", "from_pretrained"} <= names:
        return _named([slot for slot in slots if isinstance(slot.module, nn.Embedding)], {str(stored)})
    is_write = (
        names & (_FUNCTIONS if "init" in names else _FUNCTIONS - _METHODS)
        or (names & {"data", *attributes} and names & _METHODS)
        or (stored == "data" and not statement.ends_on_self and not names & _CASTS)
        or ("data" in names and end.opname in ("STORE_SUBSCR", "STORE_SLICE") and not statement.has_text_index)
        or (statement.calls_variable and end.opname == "POP_TOP" and names & attributes and not names & _QUERIES)
        or (statement.names[-1:] == ["data"] and names & attributes and end.opname == "STORE_FAST")
    )
    return _named(slots, names) if is_write else []


def _named(slots: list[Slot], names: set[str]) -> list[Slot]:
    """Those whose paths have most of the names. With none, it could be any."""
    counts = {slot: len(names.intersection(slot.name.split("."))) for slot in slots}
    most = max(counts.values(), default=0)
    fully_named = {slot for slot in slots if all(part in names or part.isdigit() for part in slot.name.split("."))}
    return [slot for slot in slots if counts[slot] == most or slot in fully_named]


def _constructors(module: nn.Module) -> list[tuple[type, list[_Statement]]]:
    kind: Any = type(module)
    return _constructors_of_class(kind)


@lru_cache(maxsize=256)
def _constructors_of_class(kind: type) -> list[tuple[type, list[_Statement]]]:
    found = [(owner, _statements_of(vars(owner).get("__init__"), kind)) for owner in kind.__mro__]
    return [(owner, statements) for owner, statements in found if statements]


def _statements_of(start: Any, kind: type) -> list[_Statement]:
    """Also those of the methods and functions that it uses, except the initializers, which apir runs."""
    found, functions = [], [start]
    for each in functions:
        unbound: Any = getattr(each, "__func__", each)
        function = inspect.unwrap(unbound) if isinstance(unbound, FunctionType) else None
        if not isinstance(function, FunctionType) or str(function.__module__).partition(".")[0] in _TRUSTED:
            continue
        for statement in _statements(function.__code__):
            found.append(statement)
            if statement.has_call and not any(name.endswith("_hook") for name in statement.names):
                functions += [used for used in _used(statement, function, kind) if used not in functions]
    return found


def _used(statement: _Statement, function: FunctionType, kind: type) -> Iterator[Any]:
    scope, before = dict(function.__globals__), None
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            scope[name] = cell.cell_contents
    for name in statement.names:
        before = vars(before).get(name) if isinstance(before, ModuleType) else scope.get(name)
        for each in (before, inspect.getattr_static(kind, name, None)):
            if isinstance(each, _ROUTINES) and name not in (*INITIALIZERS, "forward"):
                yield each


def _statements(code: CodeType) -> Iterator[_Statement]:
    names: list[str] = []
    on_self, has_call, steps = False, False, list[dis.Instruction]()
    for each in dis.get_instructions(code):
        if each.opname.startswith(_ENDS):
            line = each.positions.lineno if each.positions else code.co_firstlineno
            start = {step.opname.removesuffix("_BORROW") for step in steps[:2]}
            calls_variable = start == {"PUSH_NULL", "LOAD_FAST"} or names[:1] == ["getattr"]
            is_text = bool(steps) and steps[-1].opname == "LOAD_CONST" and isinstance(steps[-1].argval, str)
            yield _Statement(f"{code.co_filename}:{line}", names, each, on_self, has_call, calls_variable, is_text)
            names, has_call, steps = [], False, []
        elif each.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
            if each.argval != "data" or (each.opname == "LOAD_ATTR" and not on_self):
                names.append(each.argval)
        elif isinstance(each.argval, CodeType) and not any(name.endswith("_hook") for name in code.co_names):
            yield from _statements(each.argval)
        steps += [] if each.opname.startswith((*_ENDS, "RESUME", "NOP")) else [each]
        has_call |= each.opname.startswith("CALL")
        # From Python 3.13, one instruction may load two variables.
        on_self = each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and each.argrepr.split(", ")[-1] == "self"
