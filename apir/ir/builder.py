"""Making ops. Result types are always inferred."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from apir.errors import Error, LimitError
from apir.ir.definition import Attrs, OpDef, lookup
from apir.ir.graph import UNKNOWN, Function, Location, Op, Value
from apir.ir.types import Stages


class Builder:
    """Inserts ops at one place in a function. New ops get its `location`, `is_backward` and `stages`."""

    def __init__(self, function: Function, before: Op | None = None) -> None:
        self.function, self._before = function, before or function.terminator
        self.location: Location = UNKNOWN
        self.is_backward = False
        self.stages: Stages = None

    @classmethod
    def before(cls, op: Op) -> Builder:
        return cls(_function_of(op), op).like(op)

    @classmethod
    def after(cls, op: Op) -> Builder:
        return cls(_function_of(op), op._next).like(op)

    def like(self, op: Op) -> Builder:
        """Give new ops the location, direction and stages of `op`."""
        self.location, self.is_backward, self.stages = op.location, op.is_backward, op.stages
        return self

    def create(self, definition: OpDef | str, operands: Sequence[Value] = (), attrs: Attrs | None = None) -> Op:
        """Make an op from its operands and attributes. Of several overloads with one name, the first that fits."""
        attrs = attrs or {}
        operand_types = tuple(operand.type for operand in operands)
        site = self.function.site(self.stages)
        failures = []
        for candidate in lookup(definition) if isinstance(definition, str) else [definition]:
            try:
                result_types = candidate.infer_meta(operand_types, attrs, site)
            except Error as error:
                failures.append(error)
                continue
            op = Op(candidate, operands, attrs, result_types, self.location, self.is_backward, self.stages)
            self.function.insert(op, self._before)
            return op
        where = f" at {self.location}" if self.location.file else ""
        failure = next((each for each in failures if isinstance(each, LimitError)), failures[0])
        raise type(failure)(f"{definition}{where}: {failure}") from failure.__cause__

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Make an op from arguments as PyTorch takes them. Returns its result, or a tuple if it has several."""
        failures = []
        for candidate in lookup(name):
            try:
                results = self.create(candidate, *candidate.bind(args, kwargs)).results
                return results[0] if len(results) == 1 else results
            except Error as error:
                failures.append(error)
        raise failures[0]

    @property
    def aten(self) -> _Namespace:
        """`builder.aten.mul(x, 2)` is `builder.call("aten.mul", x, 2)`."""
        return _Namespace(self, "aten")

    @property
    def dist(self) -> _Namespace:
        return _Namespace(self, "dist")

    def copy(self, op: Op, values: dict[Value, Value], attrs: Attrs | None = None) -> Op:
        """Make `op` again on the values that stand for its operands, and record what stands for its results."""
        made = self.create(op.definition, [values[operand] for operand in op.operands], attrs or op.attrs)
        for old, new in zip(op.results, made.results):
            values[old], new.name = new, old.name
        return made


class _Namespace:
    def __init__(self, builder: Builder, prefix: str) -> None:
        self._builder, self._prefix = builder, prefix

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._builder.call(f"{self._prefix}.{name}", *args, **kwargs)


def replace_op(op: Op, definition: OpDef | str, attrs: Attrs) -> None:
    """By one with the same operands, whose results take over the names and the uses."""
    made = Builder.before(op).create(definition, op.operands, attrs)
    for old, new in zip(op.results, made.results):
        new.name = old.name
        old.replace_uses_with(new)
    op.erase()


def _function_of(op: Op) -> Function:
    if op.function is None:
        raise Error(f"{op.name} at {op.location} has been erased")
    return op.function


class Rebuild:
    """A new function in the making, for a pass that changes types: `values` maps the old values to the new."""

    def __init__(self, old: Function, arg_types: Mapping[Value, Any] | None = None) -> None:
        self.old, self.new = old, Function(old.name, old.attrs, old.device)
        retyped = arg_types or {}
        self.values = {arg: self.new.add_arg(retyped.get(arg, arg.type), arg.name, arg.attrs) for arg in old.args}
        self.builder = Builder(self.new)

    def copy(self, op: Op) -> Op:
        return self.builder.like(op).copy(op, self.values)

    def finish(self) -> Function:
        for result, attrs in zip(self.old.results, self.old.result_attrs):
            self.new.add_result(self.values[result], attrs)
        return self.new


def reinfer_types(function: Function, arg_types: Mapping[Value, Any] | None = None) -> Function:
    """A copy whose types are all inferred again, in its regions too, from `arg_types` where those are given."""
    rebuild = Rebuild(function, arg_types)
    for op in function.ops:
        rebuild.builder.like(op).copy(op, rebuild.values, op.attrs_with(reinfer_types))
    return rebuild.finish()
