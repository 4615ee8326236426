"""Checks the attributes that say what a function, its arguments and its results stand for."""

from __future__ import annotations

from typing import Any

from apir.errors import Error
from apir.ir.definition import Attrs
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import Axis
from apir.ir.module import Module, Role
from apir.ir.printer import print_attr

# A type in a list stands for a list of them. Passes may add attributes of their own.
_KINDS: dict[str, Any] = {
    "role": str, "name": str, "aliases": [str], "of": int, "prefer": [Dim], "open": [Axis], "slot": str, "saved": str,
    "tangents": [int], "stage": int, "rank": int, "phase": str, "microbatches": [int], "virtual": int, "cuts": [int],
    "otherwise": [Dim], "rests": [Dim], "rests_over": Axis, "checkpoints": [int], "line": str, "async": bool,
    "may_raise": bool,
}  # fmt: skip
_ROLES = {
    "argument": (Role.INPUT, Role.PARAMETER, Role.BUFFER, Role.CONSTANT, Role.RANDOM, Role.TANGENT),
    "result": (Role.OUTPUT, Role.UPDATE, Role.GRADIENT, Role.RANDOM, Role.CHECK),
}


def check_kinds(attrs: Attrs) -> None:
    for name, value in attrs.items():
        match _KINDS.get(name):
            case [item] if type(value) is not tuple or any(type(each) is not item for each in value):
                raise Error(f"the attribute {name!r} takes a list of {item.__name__}, not {print_attr(value)}")
            case type() as kind if type(value) is not kind:
                raise Error(f"the attribute {name!r} takes {kind.__name__}, not {print_attr(value)}")


def check_options(options: Attrs) -> None:
    """The options that passes go through item by item. They check the items' meaning, and the other options."""
    for name in options.keys() & {"shard", "inputs"}:
        pairs = options[name]
        if type(pairs) is not tuple or not all(type(p) is tuple and [*map(type, p)] == [str, tuple] for p in pairs):
            example = '[["*.weight", ["tp", none]]]'
            raise Error(f"the option {name!r} lists globs with their layouts, like {example}; not {print_attr(pairs)}")
    names = options.get("stages") or ()
    if type(names) is not tuple or any(type(each) is not str for each in names):
        raise Error(f"the option 'stages' lists the names of modules, not {print_attr(names)}")


def check_meaning(function: Function, side: str, value: Value, attrs: Attrs) -> None:
    """`side` is `argument` or `result`."""
    check_kinds(attrs)
    role = attrs.get("role", _ROLES[side][0])
    if role not in _ROLES[side]:
        raise Error(f"the role of this {side} is one of {', '.join(_ROLES[side])}, not {role!r}")
    if role in (Role.TANGENT, Role.UPDATE, Role.GRADIENT):
        other, others = ("result", function.results) if role == Role.TANGENT else ("argument", function.args)
        if attrs.get("of") not in range(len(others)):
            raise Error(f"this {role} needs `of`, the number of its {other}; @{function.name} has {len(others)}")
        if (held := others[attrs["of"]].type).shape != value.type.shape:
            raise Error(f"this {role} is {value.type.replicated}, but its {other} is {held.replicated}")
    if side == "result" and role != Role.GRADIENT and "phase" not in function.attrs and _is_backward(value):
        raise Error('a backward op computes this result, so it needs {role = "gradient", of = ...}')
    for name in ("prefer", "otherwise", "rests"):
        if name in attrs and tuple(dim.size for dim in attrs[name]) != value.type.shape:
            raise Error(f"`{name}` must have the shape of {value.type.replicated}")
    if "phase" in function.attrs and not attrs.keys() & {"slot", "saved"}:
        raise Error(f"each {side} of a stage's or a rank's function needs the attribute 'slot' or 'saved'")


def check_wiring(module: Module, function: Function) -> None:
    """A stage's or a rank's function says when it runs, and reads only what the call or another function provides."""
    needed = {"phase", "rank", "microbatches", "at"} if "rank" in function.attrs else {"phase", "stage"}
    if missing := needed - function.attrs.keys():
        raise Error(f"once the pipeline is split, @{function.name} needs the attribute {min(missing)!r}")
    owner = "rank" if "rank" in needed else "stage"
    peers = [other for other in module.functions if other.attrs.get(owner) == function.attrs[owner]]
    provided = {_place(attrs) for other in peers for attrs in other.result_attrs}
    provided |= {("slot", f"arg{index}") for index in range(len(module.entry.args))}
    for kind, name in (_place(arg.attrs) for arg in function.args):
        if (kind, name) not in provided:
            raise Error(f"@{function.name} reads {kind} = {print_attr(name)}, which nothing provides")


def check_schedule(module: Module, run: Op) -> None:
    """Its order is checked when it runs."""
    steps = {f"{letter}{index}" for letter in "FB" for index in range(module.microbatches)}
    rows = [{str(step).partition("@")[0] for step in row} for row in run.attrs["schedule"] if type(row) is tuple]
    if len(rows) != module.stage_count or any({step for step in row if step[:1] != "W"} != steps for row in rows):
        raise Error('a schedule has a row for each stage, with "F0", "B0" and so on once for each micro-batch')


def _place(attrs: Attrs) -> tuple[str, str | None]:
    return ("saved", attrs["saved"]) if "saved" in attrs else ("slot", attrs.get("slot"))


def _is_backward(value: Value) -> bool:
    return value.producer is not None and value.producer.is_backward
