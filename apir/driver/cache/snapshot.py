"""The IR as bytes, which load many times faster than its text. They can name only the classes and functions below."""

from __future__ import annotations

import io
import pickle
import types
from typing import Any

import torch

from apir.ir.definition import OpDef, lookup
from apir.ir.dims import Dim, Factor
from apir.ir.graph import Function, Op, Value
from apir.ir.location import Location
from apir.ir.mesh import Axis, Mesh
from apir.ir.printer import WORDS, print_attr
from apir.ir.types import Partial, TensorType


class CannotCache(Exception):
    """Something has no form that is sure to mean the same in another process."""


def dumps(item: Any, definitions: set[OpDef] | None = None) -> bytes:
    """`definitions` gets those of all the ops in the item."""
    file = io.BytesIO()
    _Pickler(file, set() if definitions is None else definitions).dump(item)
    return file.getvalue()


def loads(data: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise CannotCache from error


def _flat(function: Function) -> tuple[Any, ...]:
    ops = function.ops
    values = [*function.args, *(result for op in ops for result in op.results)]
    number = {value: index for index, value in enumerate(values)}.__getitem__
    return (
        (function.name, function.attrs, function.device),
        [arg.type for arg in function.args],
        [
            (
                op.definition,
                [*map(number, op.operands)],
                (dict(op.attrs), op.result_types, op.location, op.is_backward, op.stages),
            )
            for op in ops
        ],
        [(value.name, value.attrs) for value in values],
        [*zip(map(number, function.results), function.result_attrs)],
    )


def _function(header: Any, arg_types: Any, ops: Any, details: Any, results: Any) -> Function:
    function = Function(*header)
    values: list[Value] = [function.add_arg(held) for held in arg_types]
    for definition, operands, rest in ops:
        op = Op(definition, [values[number] for number in operands], *rest)
        function.insert(op, function.terminator)
        values += op.results
    for value, (name, attrs) in zip(values, details):
        value.name, value.attrs = name, attrs
    for number, attrs in results:
        function.add_result(values[number], attrs)
    return function


def _definition(full_name: str) -> OpDef:
    return lookup(full_name)[0]


def _word(word: str) -> Any:
    return WORDS[word]


_CLASSES = frozenset([Axis, Dim, Factor, Location, Mesh, Partial, TensorType, complex])
_NAMED: dict[tuple[str, str], Any] = {
    (each.__module__, each.__name__): each for each in list[Any]([*_CLASSES, _function, _definition, _word])
}


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, definitions: set[OpDef]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._definitions = definitions

    def reducer_override(self, item: Any) -> Any:
        """Pickle asks this about all but numbers, text and the built-in containers."""
        if type(item) in _CLASSES:
            return NotImplemented
        if isinstance(item, type | types.FunctionType) and _NAMED.get((item.__module__, item.__name__)) is item:
            return NotImplemented
        if type(item) is Function:
            return _function, _flat(item)
        if isinstance(item, OpDef):
            self._definitions.add(item)
            return _definition, (item.full_name,)
        if isinstance(item, torch.dtype | torch.memory_format) and item in WORDS.values():
            return _word, (print_attr(item),)
        raise CannotCache(type(item).__name__)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _NAMED[module, name]
