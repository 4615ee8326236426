"""The typed parts of a module that are no ops: its options, and what its functions' arguments and results stand for.

Each is a dict of attributes. The classes here give the type of every key that apir knows, to mypy and to the verifier
alike. A user's pass may add keys of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum, auto
from functools import cache
from types import UnionType
from typing import Any, Literal, TypedDict, get_args, get_origin, get_type_hints

import torch

from apir.errors import Error
from apir.ir.definition import Attrs
from apir.ir.dims import Dim
from apir.ir.graph import Function, Value
from apir.ir.mesh import Axis
from apir.ir.printer import print_attr
from apir.ir.sizes import hint

Side = Literal["argument", "result"]
GlobLayouts = tuple[tuple[str, tuple[Any, ...]], ...]


class Options(TypedDict, total=False):
    """The fields of `apir.Strategy` that passes read, and what the driver adds. Passes check the values' ranges."""

    shard: GlobLayouts
    inputs: GlobLayouts
    microbatches: int
    schedule: str | tuple[Any, ...]
    virtual_stages: int
    stages: tuple[str, ...]
    zero_stage: int
    sequence_parallel: bool
    recompute: str | float
    tile_mb: float
    bucket_mb: float
    hierarchical: bool
    reduce_dtype: torch.dtype | str
    backend: str
    defer: bool
    """Gradients stay unreduced, as under `apir.no_sync`."""
    parts: int
    """Only for a submodule: how many of its size make up the model. Others run between its forward and backward."""
    ranks: tuple[int, ...]
    """The ranks to lower. The default is all."""
    tangents: tuple[int, ...]
    """The tangent arguments that `defer-outputs` and `prune-backward` have kept. The default is all."""
    computed_outputs: tuple[int, ...]
    """The results that the caller is known to read, which `defer-outputs` leaves alone."""


class Role(StrEnum):
    """What an argument or a result of the entry function stands for. The defaults are `input` and `output`."""

    INPUT = auto()
    PARAMETER = auto()
    BUFFER = auto()
    CONSTANT = auto()
    RANDOM = auto()
    """As an argument, the seed or the generator's state; as a result, the state afterwards."""
    TANGENT = auto()
    """The gradient that arrives for the result numbered `of`."""

    OUTPUT = auto()
    UPDATE = auto()
    """The new contents of the argument numbered `of`."""
    GRADIENT = auto()
    """The gradient of the argument numbered `of`."""
    CHECK = auto()
    """The number of elements that fail a check of values. Unless it is 0, the other results mean nothing."""


# `async` is a keyword, so the class syntax cannot declare it.
class ValueAttrs(TypedDict("_Async", {"async": bool}, total=False), total=False):
    """The attributes of an argument or a result."""

    role: str
    of: int
    name: str
    aliases: tuple[str, ...]
    line: str
    branch: int
    prefer: tuple[Dim, ...]
    otherwise: tuple[Dim, ...]
    open: tuple[Axis, ...]
    rests: tuple[Dim, ...]
    rests_over: Axis
    pinned: bool
    read_by_backward: bool
    channels_last: bool
    deferred: bool
    rebinds: bool
    """On an update that replaces the buffer by a new tensor, and leaves the old one as it was."""
    table: str
    """On the indices of a lookup whose gradient is sparse. The argument numbered `of` takes that of the rows."""
    padding: int
    slot: str
    saved: str
    shared: bool
    tangents: tuple[int, ...]


class FunctionAttrs(TypedDict, total=False):
    checkpoints: tuple[int, ...]
    cuts: tuple[int, ...]
    may_raise: bool
    stage: int
    virtual: int
    phase: str
    rank: int
    microbatches: tuple[int, ...]
    tangents: tuple[int, ...]


_ROLES = {
    "argument": (Role.INPUT, Role.PARAMETER, Role.BUFFER, Role.CONSTANT, Role.RANDOM, Role.TANGENT),
    "result": (Role.OUTPUT, Role.UPDATE, Role.GRADIENT, Role.RANDOM, Role.CHECK),
}
_DESCRIPTIONS: dict[Any, str] = {GlobLayouts: 'globs with their layouts, like [["*.weight", ["tp", none]]]'}


def check_attrs(attrs: Attrs, schema: type, what: str = "attribute") -> None:
    """`schema` is `ValueAttrs`, `FunctionAttrs` or `Options`."""
    fields = _fields(schema)
    for name, value in attrs.items():
        if name in fields and not _predicate(fields[name])(value):
            raise Error(f"the {what} {name!r} takes {_describe(fields[name])}, not {_show(value)}")


def check_options(options: Attrs) -> None:
    given = {name: value for name, value in options.items() if value is not None or name in ("shard", "inputs")}
    check_attrs(given, Options, "option")


def check_value(function: Function, side: Side, value: Value, attrs: Attrs) -> None:
    """Check the attributes of one argument or result against the function."""
    check_attrs(attrs, ValueAttrs)
    role = attrs.get("role", _ROLES[side][0])
    if role not in _ROLES[side]:
        raise Error(f"the role of this {side} is one of {', '.join(_ROLES[side])}, not {str(role)!r}")
    if role in (Role.TANGENT, Role.UPDATE, Role.GRADIENT):
        other, others = ("result", function.results) if role == Role.TANGENT else ("argument", function.args)
        if attrs.get("of") not in range(len(others)):
            raise Error(f"this {role} needs `of`, the number of its {other}; @{function.name} has {len(others)}")
        # Two expressions may stand for one dynamic size.
        if [*map(hint, (paired := others[attrs["of"]].type).shape)] != [*map(hint, value.type.shape)]:
            raise Error(f"this {role} is {value.type.replicated}, but its {other} is {paired.replicated}")
    for name in ("prefer", "otherwise", "rests"):
        if name in attrs and tuple(dim.size for dim in attrs[name]) != value.type.shape:
            raise Error(f"`{name}` must have the shape of {value.type.replicated}")
    if "phase" in function.attrs and not attrs.keys() & {"slot", "saved"}:
        raise Error(f"each {side} of a stage's or a rank's function needs the attribute 'slot' or 'saved'")


@cache
def _fields(schema: type) -> dict[str, Any]:
    return get_type_hints(schema)


@cache
def _predicate(kind: Any) -> Callable[[Any], bool]:
    if kind is Any:
        return lambda value: True
    if get_origin(kind) is None:
        kinds = (int, float) if kind is float else kind
        return lambda value: isinstance(value, kinds) and (kind is bool or type(value) is not bool)
    parts = [_predicate(each) for each in get_args(kind) if each is not ...]
    if get_origin(kind) is UnionType:
        return lambda value: any(fits(value) for fits in parts)
    if ... in get_args(kind):
        return lambda value: type(value) in (tuple, list) and all(map(parts[0], value))
    return lambda value: type(value) is tuple and len(value) == len(parts) and all(f(v) for f, v in zip(parts, value))


def _describe(kind: Any) -> str:
    if kind in _DESCRIPTIONS or get_origin(kind) is None:
        return _DESCRIPTIONS.get(kind) or kind.__name__
    if get_origin(kind) is UnionType:
        return " or ".join(map(_describe, get_args(kind)))
    return "a list" if get_args(kind)[0] is Any else f"a list of {_describe(get_args(kind)[0])}"


def _show(value: Any) -> str:
    try:
        return print_attr(value)
    except Error:
        return repr(value)
