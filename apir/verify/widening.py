"""A copy of a module that computes in float64, where rounding is too small to be taken for a fault."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from apir.dialect.rng import Draw
from apir.errors import Error
from apir.ir.builder import Builder
from apir.ir.definition import Attrs
from apir.ir.graph import Function, Location, Op, Value
from apir.ir.module import Module
from apir.ir.types import TensorType

_READS_BITS = ("aten.view.dtype", "aten.view_copy.dtype")


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def rounding_of(dtype: torch.dtype) -> float:
    """The relative error of a dtype; 0 for one that is wide or exact."""
    return 0.0 if dtype == wide(dtype) else torch.finfo(dtype).eps


class Precisions:
    """The floating-point dtypes that a module uses at each source location."""

    def __init__(self, module: Module) -> None:
        self._at: dict[Location, set[torch.dtype]] = {}
        for op in module.walk():
            self._at.setdefault(op.location, set()).update(_floats((*op.operands, *op.results)))
        self.all = _floats(module.entry.args).union(*self._at.values())

    def new_narrowings(self, later: Module) -> set[Op]:
        """The ops of a later module that round to a dtype coarser than any that their source line had."""
        return {
            op
            for op in later.walk()
            for dtype in _floats(op.results)
            if (operands := _floats(op.operands))
            and not any(_holds(dtype, had) for had in (*operands, *self._at.get(op.location, self.all)))
        }


def _floats(values: Sequence[Value]) -> set[torch.dtype]:
    return {value.type.dtype for value in values if value.type.dtype.is_floating_point}


def _holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    return torch.finfo(dtype).eps <= torch.finfo(other).eps and torch.finfo(dtype).max >= torch.finfo(other).max


class Copy:
    """`module` is a copy of the original with each dtype changed by `convert`. The ops in `rounded` still round."""

    def __init__(
        self, original: Module, convert: Callable[[torch.dtype], torch.dtype] = wide, rounded: Collection[Op] = ()
    ) -> None:
        self.convert, self._rounded = convert, rounded
        self.rounding = 0.0
        """That of the coarsest dtype in which an op of the copy still computes."""
        self.own_ops: list[Op] = []
        """The copies of the original's ops, without the casts around them."""
        functions = [self._function(function) for function in original.functions]
        self.module = Module(original.mesh, functions[0])
        self.module.functions, self.module.microbatches = functions, original.microbatches
        self.module.options, self.module.guarantees = original.options.copy(), list(original.guarantees)

    def _function(self, old: Function) -> Function:
        new = Function(old.name, self._attrs(old.attrs), old.device)
        values = {arg: new.add_arg(self._attr(arg.type), arg.name, self._attrs(arg.attrs)) for arg in old.args}
        builder = Builder(new)
        for op in old.ops:
            self.own_ops.append(self._op(builder.like(op), op, [values[operand] for operand in op.operands]))
            for before, after in zip(op.results, self.own_ops[-1].results):
                after = _cast(builder, after, before.type.dtype) if op in self._rounded else after
                values[before] = after = _cast(builder, after, self.convert(before.type.dtype))
                after.name = before.name
        for result, attrs in zip(old.results, old.result_attrs):
            new.add_result(values[result], self._attrs(attrs))
        return new

    def _op(self, builder: Builder, op: Op, operands: list[Value]) -> Op:
        # A draw keeps its dtype, since the numbers drawn depend on it.
        is_draw = isinstance(op.definition, Draw)
        wanted = [self._attr(result.replicated) for result in op.result_types]
        if not is_draw and op.definition.full_name not in _READS_BITS:
            for converted, attrs in self._attempts(builder, op, operands):
                try:
                    types = op.definition.infer_meta(tuple(value.type for value in converted), attrs, op.site)
                except Error:
                    continue
                if [result.replicated for result in types] == wanted:
                    self.rounding = max([self.rounding, *(rounding_of(result.dtype) for result in types)])
                    return builder.create(op.definition, converted, attrs)
        if not is_draw:
            self.rounding = max([self.rounding, *map(rounding_of, _floats((*op.operands, *op.results)))])
        narrow = [_cast(builder, value, before.type.dtype) for value, before in zip(operands, op.operands)]
        return builder.create(op.definition, narrow, op.attrs)

    def _attempts(self, builder: Builder, op: Op, operands: list[Value]) -> Iterator[tuple[list[Value], Attrs]]:
        attrs = self._attrs(op.attrs)
        yield operands, attrs
        # What is left gets PyTorch's default dtype: a factory, or arithmetic on integers.
        if "dtype" in (op.definition.parameters or ()):
            yield operands, attrs | {"dtype": self.convert(op.results[0].type.dtype)}
        elif not _floats(operands):
            yield [_cast(builder, value, torch.float64) for value in operands], attrs

    def _attrs(self, attrs: Attrs) -> dict[str, Any]:
        return {name: self._attr(value) for name, value in attrs.items()}

    def _attr(self, value: Any) -> Any:
        if isinstance(value, Function):
            return self._function(value)
        if isinstance(value, TensorType):
            return replace(value, dtype=self.convert(value.dtype))
        if type(value) is tuple:
            return tuple(map(self._attr, value))
        return self.convert(value) if isinstance(value, torch.dtype) else value


def _cast(builder: Builder, value: Value, dtype: torch.dtype) -> Value:
    op = "dist.cast" if value.type.partials else "aten._to_copy"
    return value if value.type.dtype == dtype else builder.create(op, [value], {"dtype": dtype}).result
