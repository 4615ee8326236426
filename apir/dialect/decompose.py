"""Ops written in other ops: ordinary PyTorch functions, traced into the IR or run on sharded tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch

from apir.dialect.aten import AtenOp, aten_op
from apir.dialect.base import replicated_types, without_layout
from apir.dialect.schema import overloads
from apir.dialect.torch_internals import OpOverload, TorchDispatchMode, isolated, library_decomposition
from apir.dialect.torch_sizes import assuming, bridge_for, to_torch
from apir.errors import Error
from apir.ir.builder import Builder
from apir.ir.definition import Attrs, Types, attrs_from, attrs_key
from apir.ir.graph import Function, Value

Expansion = Callable[..., Any]
_F = TypeVar("_F", bound=Expansion)
_MAX_DEPTH = 16

DECOMPOSITIONS: dict[OpOverload, Expansion] = {}


def decomposition(*ops: Any) -> Callable[[_F], _F]:
    """`canonicalize` always replaces these ops by the function, unless it returns `NotImplemented`."""

    def register(function: _F) -> _F:
        DECOMPOSITIONS.update(dict.fromkeys(overloads(ops), function))
        return function

    return register


def expand(expansion: Expansion, definition: AtenOp, operands: Types, attrs: Attrs, device: str) -> Function:
    """A rule's `when_split` function, in canonical ops."""
    traced = _trace(expansion, definition, replicated_types(operands), attrs_key(without_layout(attrs)), device, 0)
    if traced is None:
        raise Error(f"the expansion of {definition} returned NotImplemented")
    return traced


def inline(function: Function, builder: Builder, operands: Sequence[Value]) -> list[Value]:
    values = dict(zip(function.args, operands))
    for op in function.ops:
        builder.copy(op, values)
    return [values[result] for result in function.results]


def canonical_form(definition: AtenOp, operands: Types, attrs: Attrs, device: str, depth: int = 0) -> Function | None:
    """The op in simpler ops, or None if it stays. PyTorch's decomposition serves only if it ends in ops with rules."""
    own = DECOMPOSITIONS.get(definition.op)
    call = (definition, replicated_types(operands), attrs_key(without_layout(attrs)), device, depth)
    if own and (traced := _trace(own, *call)):
        return traced
    if definition.has_rule(operands, attrs, device) or not (library := library_decomposition(definition.op)):
        return None
    try:
        traced = _trace(library, *call)
    except Error:
        # With numbers for sizes it might work, and the op would not have to run replicated.
        if any(operand.is_dynamic for operand in operands):
            raise
        return None
    inner = [(op.definition, op) for op in traced.ops] if traced else []
    ruled = all(isinstance(each, AtenOp) and each.has_rule(op.operand_types, op.attrs, device) for each, op in inner)
    return traced if ruled else None


@lru_cache(maxsize=2**12)
def _trace(
    expansion: Expansion, definition: AtenOp, operands: Types, key: tuple[Any, ...], device: str, depth: int
) -> Function | None:
    if depth > _MAX_DEPTH:
        raise Error(f"the decomposition of {definition} does not end")
    attrs = {name: to_torch(value) for name, _, value in key}
    function = Function(definition.name, device=device)
    recorder = _Recorder(function, depth + 1)
    with isolated(), assuming(bridge_for((*(operand.shape for operand in operands), key))):
        tensors = [recorder.tensor_for(function.add_arg(operand)) for operand in operands]
        args, kwargs = definition.schema.call_arguments(tensors, attrs)
        with torch.device("meta"), recorder:
            try:
                returned = expansion(*args, **kwargs)
            except Error:
                raise
            except Exception as error:
                raise Error(f"the expansion of {definition} raised {error!r}") from error
    if returned is NotImplemented:
        return None
    expected = definition.returned(operands, attrs_from(key), device)
    for tensor, wanted in zip(expected.results_in(returned), expected.types):
        result = recorder.value_for(tensor)
        if result.type != wanted:
            raise Error(f"the expansion of {definition} gives {result.type} in place of {wanted}")
        function.add_result(result)
    function.erase_dead_ops()
    return function


class _Recorder(TorchDispatchMode):
    """Turns each op on its placeholder tensors into an op of the IR."""

    def __init__(self, function: Function, depth: int) -> None:
        super().__init__()
        self._builder, self._depth = Builder(function), depth
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}

    def tensor_for(self, value: Value) -> torch.Tensor:
        tensor = torch.empty(to_torch(value.type.shape), dtype=value.type.dtype, device="meta")
        self._values[id(tensor)] = tensor, value
        return tensor

    def value_for(self, tensor: Any) -> Value:
        if id(tensor) not in self._values:
            raise Error("an expansion may use only its arguments and what ops make of them")
        return self._values[id(tensor)][1]

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        definition, device = aten_op(op), self._builder.function.device
        tensors, attrs = definition.bind(args, kwargs or {})
        operands = [self.value_for(tensor) for tensor in tensors]
        call = (tuple(operand.type for operand in operands), attrs, device)
        returned = definition.returned(*call)
        if not any(returned.items):
            raise Error(f"an expansion cannot use {definition}, which returns no tensor")
        if simpler := canonical_form(definition, *call, self._depth):
            results = iter(inline(simpler, self._builder, operands))
        else:
            results = iter(self._builder.create(definition, operands, attrs).results)
        items = [item and self.tensor_for(next(results)) for item in returned.items]
        return items if returned.is_sequence else items[0]
