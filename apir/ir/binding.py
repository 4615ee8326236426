"""Giving dynamic sizes their values."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from apir.errors import Error
from apir.ir.dims import Dim, Factor
from apir.ir.graph import Function
from apir.ir.mesh import MICROBATCH_AXIS
from apir.ir.module import Module
from apir.ir.sizes import Size, SizeTable, Symbol, Values, value_of
from apir.ir.types import TensorType


def bind(item: Any, values: Values) -> Any:
    """A size, a type or an attribute, with numbers for its symbols."""
    match item:
        case Size():
            return value_of(item, values)
        case Dim() if isinstance(item.size, Size):
            return Dim.of([Factor(value_of(size, values), axes) for size, axes in each] for each in item.segments)
        case TensorType() if item.is_dynamic:
            return replace(item, dims=bind(item.dims, values))
        case Function():
            return item.copy(lambda part: bind(part, values))
        case dict() | MappingProxyType():
            return {name: bind(each, values) for name, each in item.items()}
        case tuple() | list() if not hasattr(item, "_fields"):
            return tuple(bind(each, values) for each in item)
    return item


def values_for(module: Module, types: Sequence[TensorType], tensors: Sequence[Any]) -> dict[Symbol, int]:
    """The values with which these types of the module describe these tensors."""
    if (table := module.sizes) is None:
        return {}
    shapes = [(held.shape, getattr(each, "shape", ())) for held, each in zip(types, tensors) if held.is_dynamic]
    if (values := table.solve(shapes)) is None:
        conditions = [*(f"{symbol} >= 2" for symbol in table.free), *map(str, table.conditions)]
        raise Error(
            f"the shapes {[list(given) for _, given in shapes]} do not fit {[list(shape) for shape, _ in shapes]} "
            f"where {', '.join(conditions)}"
        )
    return values


def bind_module(module: Module, values: Values) -> Module:
    """A copy for one call's sizes, with the same ops in the same order. It is for reading, not for further passes."""
    if (table := module.sizes) is None:
        return module
    bound = copy.copy(module)
    bound.functions = bind_functions(module.functions, table, values)
    return bound


def bind_functions(functions: Sequence[Function], table: SizeTable, values: Values) -> list[Function]:
    """A rank's function becomes one for each size of micro-batch."""
    bound = []
    for function in functions:
        alike: dict[tuple[int, ...], list[int]] = {}
        for index in function.attrs.get("microbatches", (0,)):
            lengths = table.with_shard_lengths(values, index)
            alike.setdefault(tuple(lengths[symbol] for symbol in table.shard_lengths), []).append(index)
        for indices in alike.values():
            bound.append(bind(function, table.with_shard_lengths(values, indices[0])))
            if len(alike) > 1:
                at = dict(function.attrs["at"]) | {MICROBATCH_AXIS: indices[0]}
                bound[-1].name += f".{indices[0]}"
                bound[-1].attrs |= {"microbatches": tuple(indices), "at": tuple(sorted(at.items()))}
    return bound
