"""The Python expression for one op of a rank's program."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from apir.dialect.aten import AtenOp
from apir.dialect.collectives import AsPartial, Cast, Collective, Idle, Slice, Start, Wait
from apir.dialect.control import Cond, Control, While
from apir.dialect.deferred import Deferred
from apir.dialect.experts import Permutation, Routed, Sort, unwrapped
from apir.dialect.inplace import OUT_VARIANTS, InPlace, Update
from apir.dialect.kernels import Blocked, Fused, KernelOp, is_over_microbatches
from apir.dialect.local import identity, kernel, strides_needed
from apir.dialect.pipe import Receive, Send, Share
from apir.dialect.rng import Fill, RandomCall
from apir.dialect.tiles import Concat, Sum, Take, Tiles
from apir.errors import Error
from apir.ir.definition import Attrs, Types
from apir.ir.dims import Dim, Factor
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import Axis
from apir.ir.printer import print_attr
from apir.ir.sizes import Size
from apir.ir.traits import Trait
from apir.ir.types import TensorType

IMPORTS = """\
import torch

from apir.codegen.inductor import kernel_for, tanh
from apir.dialect.groups import Sorting
from apir.dialect.local import with_unit_last_stride
from apir.dialect.torch_internals import kernel_of
from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Axis
from apir.ir.types import TensorType
from apir.kernels import blocks, fused, matmul, randomness, tiles, updates
from apir.runtime import control
"""
_NO_SIZES = (type(None), bool, float, complex, str, torch.dtype, torch.memory_format)


class Code(str):
    """Text that is an expression already."""


_DEVICE = Code("device")


class Expression(NamedTuple):
    code: str
    items: Sequence[bool] | None = None
    """If it gives a sequence, which of its items are the op's results."""


class Expressions:
    """Writes expressions, and collects the constants that they name."""

    def __init__(self) -> None:
        self.constants: dict[str, str] = {}
        self.regions: list[Function] = []
        """The functions that the expressions call."""

    def of(self, op: Op, operands: Sequence[str], key: str) -> Expression:
        """`key` is the same for this op in every function of its phase."""
        args = [Code(operand) for operand in operands]
        every, what = [True] * len(op.results), describe(op)
        match op.definition:
            case AtenOp() as definition:
                return self._aten(definition, args, op.operand_types, op.attrs, op.site.device)
            case Collective() if is_over_microbatches(op):
                attrs = _without(op.attrs, "axis")
                method = "rank.accumulate" if "reduction" in attrs else "rank.collect"
                return Expression(self.call(method, [*args, key], **attrs))
            case KernelOp() as definition:
                return Expression(self.call(definition.function, args, **op.attrs))
            case Update():
                inner, inner_attrs = Update.inner(op.attrs)
                assert isinstance(inner, AtenOp)
                positional, named = inner.schema.call_arguments(args, inner_attrs)
                function = inner.full_name.replace("aten.", "updates.")
                return Expression(self.call(function, [Code("rank.undo_log"), *positional], **named))
            case InPlace():
                inner, inner_attrs = InPlace.inner(op.attrs)
                variant, (index,) = OUT_VARIANTS[inner.full_name], op.attrs["overwrites"]
                is_op = variant.function.startswith("torch.ops.")
                function = self._constant("out", f"kernel_of({variant.function})") if is_op else variant.function
                return Expression(self.call(function, args, **inner_attrs, **{variant.keyword: args[index]}))
            case Slice():
                return Expression(self.call("rank.slice", args, **op.attrs))
            case Cast():
                return Expression(self.call(f"{args[0]}.to", [op.attrs["dtype"]], copy=True))
            case Start():
                method, attrs = op.name.replace("dist.", "rank."), _without(op.attrs, "repeat")
                return Expression(self.call(method, args, **attrs, what=what), every)
            case Collective():
                method = op.name.replace("dist.", "yield from rank.")
                return Expression(self.call(method, args, **op.attrs, what=what))
            case Wait():
                return Expression(self.call("yield from rank.wait", args), every)
            case Send():
                return Expression(self.call("rank.send", [*args, op.attrs["to"], what]))
            case Receive():
                arguments = [op.result.type.shape, op.result.type.dtype, op.attrs["source"], what]
                return Expression(self.call("yield from rank.recv", arguments))
            case Tiles():
                bodies = [self._region(op, region) for region in op.regions]
                options = {name: op.attrs[name] for name in ("axis", "starts") if name in op.attrs}
                return Expression(self.call("yield from tiles.loop", [Code("rank"), args, *bodies], **options), every)
            case Take():
                return Expression(self.call("saved['trip'].take", [*args, op.attrs["dim"], op.attrs["layout"]]))
            case Sum() | Concat():
                assert op.function is not None
                attrs = _without(op.attrs, "axis") | (
                    {"dtype": op.result.type.dtype} if "reduction" in op.attrs else {}
                )
                method, number = op.name.replace("tile", "saved['trip']"), op.function.results.index(op.result)
                return Expression(self.call(method, [*args, number], **attrs))
            case Control():
                run, options = control_call(op)
                runner = Code(f"control.OnRank(rank, slots, {what!r})")
                regions = [self._region(op, region) for region in op.regions]
                return Expression(self.call(f"yield from control.{run}", [runner, args, *regions], **options), every)
            case AsPartial():
                return Expression(f"control.first_share({args[0]}, rank.coordinates[{op.attrs['axis'].name!r}])")
            case Blocked():
                runner = Code(f"control.OnRank(rank, slots, {what!r}).call")
                blanks = [(held.shape, held.dtype) for held in op.result_types]
                arguments = [runner, self._region(op, op.attrs["body"]), args, blanks]
                code = self.call("yield from blocks.run_blocked", arguments, **_without(op.attrs, "body"))
                return Expression(code, every)
            case Fused():
                source = _KernelSource(op.attrs["body"], op.attrs["dynamic"])
                found = self.call("kernel_for", [source.text, op.site.device, op.attrs["dynamic"]])
                arguments = [str(op.location), _DEVICE, *args, *source.sizes]
                return Expression(self.call(self._constant("kernel", found), arguments), every)
            case Routed():
                return self._routed(op, args)
            case Sort():
                return Expression(self.call("Sorting", [*args, op.attrs["experts"]]))
            case Permutation():
                return Expression(self.call(op.name.replace("experts", args[1]), args[:1]))
            case Share():
                return Expression(args[0])
            case Idle():
                fills = [(held, identity(op.attrs["reduction"], held.dtype)) for held in op.result_types]
                calls = [self._new("torch.full", [held.shape, fill], held) for held, fill in fills]
                return Expression(", ".join(calls), every if len(calls) > 1 else None)
            case Fill() if "piece_of" in op.attrs:
                attrs = _without(op.attrs, "piece_of")
                where = [_DEVICE, op.attrs["piece_of"], Code("rank.coordinates"), Code("rank.draws_full")]
                return Expression(self.call("randomness.fill_shard", [*args, *where], **attrs), every)
            case Fill():
                return Expression(self.call("randomness.fill", [*args, _DEVICE], **op.attrs), every)
            case RandomCall() as definition:
                return Expression(self._random_call(op, definition, args), every)
        raise Error(f"{op.name} at {op.location} cannot run on a rank; an earlier pass must replace it")

    def literal(self, value: Any) -> str:
        match value:
            case Code():
                return value
            case float() if not math.isfinite(value):
                return f"float({print_attr(value)!r})"
            case complex():
                return self.call("complex", [value.real, value.imag])
            case None | bool() | int() | float() | str() | torch.dtype() | torch.memory_format():
                return repr(value)
            case Size():
                python = re.sub(r"\$(\w+)", r"sizes['\1']", repr(value).replace(" floordiv ", " // "))
                return self._constant("size", python)
            case Axis():
                return self._constant("axis", self.call("Axis", value))
            case Factor():
                return self.call("Factor", value)
            case Dim():
                return self._constant("dim", self.call("Dim", [value.segments]))
            case TensorType():
                return self._constant("type", self.call("TensorType", [value.dtype, value.dims]))
            case tuple() | list():
                return f"({', '.join(map(self.literal, value))}{',' * (len(value) == 1)})"
        raise Error(f"{value!r} cannot be an attribute")

    def _aten(
        self, definition: AtenOp, args: Sequence[Code], types: Types, attrs: Attrs, device: str, /, **sized: Any
    ) -> Expression:
        form = {"any": "{}", "unit_last": "with_unit_last_stride({})", "contiguous": "{}.contiguous()"}
        operands = [Code(form[strides_needed(definition)].format(arg)) for arg in args]
        positional, named = definition.schema.call_arguments(operands, {**attrs, **sized}, _DEVICE)
        returned = definition.returned(types, attrs, device)
        items = [item is not None for item in returned.items] if returned.is_sequence else None
        return Expression(self.call(self._kernel(definition), positional, **named), items)

    def _kernel(self, definition: AtenOp) -> str:
        op, path = kernel(definition), "torch.ops"
        for part in str(op).split("."):
            path = f"{path}.{part}" if _is_name(part) else f"getattr({path}, {part!r})"
        return self._constant(str(op).removesuffix(".default"), f"kernel_of({path})")

    def _random_call(self, op: Op, definition: RandomCall, args: Sequence[Code]) -> str:
        (inner, attrs), names = definition.inner(op.attrs), [Code(f"x{index}") for index in range(len(args) - 1)]
        positional, named = inner.schema.call_arguments(names, attrs, _DEVICE)
        draw = Code(f"lambda {', '.join(names)}: {self.call(self._kernel(inner), positional, **named)}")
        arguments = [args[0], _DEVICE, op.attrs.get("draw"), draw, args[1:]]
        if count := definition.independent_dims(op.operand_types, op.attrs):
            where = [op.attrs.get("piece_of", op.result.type), Code("rank.coordinates"), Code("rank.draws_full")]
            return self.call("randomness.call_on_shard", [*arguments, count, *where])
        return self.call("randomness.call", [*arguments, op.attrs.get("strides")])

    def _routed(self, op: Op, args: Sequence[Code]) -> Expression:
        """The route knows the rows' number and their experts. Only grouped kernels are called on no rows."""
        (definition, types, attrs), routes = unwrapped(op), args[0]
        assert isinstance(definition, AtenOp)
        if Trait.GROUPED in definition.traits:
            return Expression(self.call(definition.name.replace("apir", f"{routes}.runs"), args[1:-2]))
        sized = {name: (Code(f"len({routes})"), *attrs[name][1:]) for name in op.attrs.get("sized", ())}
        code, items = self._aten(definition, args[1:], types, attrs, op.site.device, **sized)
        empties = (self._new("torch.empty", [(0, *held.shape[1:])], held) for held in op.result_types)
        listed = ", ".join(next(empties) if is_result else "None" for is_result in items or [True])
        return Expression(f"{code} if len({routes}) else {listed if items is None else f'[{listed}]'}", items)

    def call(self, function: str, args: Sequence[Any], /, **kwargs: Any) -> str:
        named = [
            f"{name}={self.literal(value)}" if _is_name(name) else f"**{{{name!r}: {self.literal(value)}}}"
            for name, value in kwargs.items()
        ]
        return f"{function}({', '.join([*map(self.literal, args), *named])})"

    def _new(self, factory: str, args: Sequence[Any], held: TensorType) -> str:
        return self.call(factory, args, dtype=held.dtype, device=_DEVICE)

    def _region(self, op: Op, region: Function) -> Code:
        """It becomes a function that takes its arguments from `saved`, and leaves its results there."""
        function = region.copy()
        function.name = f"region{len(self.regions)}"
        function.attrs["phase"] = "backward" if op.is_backward else "forward"
        for index, arg in enumerate(function.args):
            arg.attrs = {"saved": f"arg{index}"}
        function.result_attrs = [{"saved": f"result{index}"} for index in range(len(function.results))]
        self.regions.append(function)
        return Code(f"run_{function.name}")

    def _constant(self, stem: str, code: str) -> str:
        stem = re.sub(r"\W", "_", stem, flags=re.ASCII)
        return self.constants.setdefault(code, f"{stem}_{len(self.constants)}")


class _KernelSource:
    """The Python text of one fused kernel. It names no layer and no source line, so that equal bodies share it.

    With `is_dynamic` the text is the same for all sizes, and takes those in attributes as arguments.
    """

    def __init__(self, body: Function, is_dynamic: bool) -> None:
        values = [*body.args, *(result for op in body.ops for result in op.results)]
        self.sizes: list[int] = []
        self._names = {value: Code(f"v{number}") for number, value in enumerate(values)}
        self._is_dynamic, self._writer = is_dynamic, Expressions()
        statements = [self._statement(op) for op in body.ops]
        parameters = ["device", *(self._names[arg] for arg in body.args), *(f"n{i}" for i in range(len(self.sizes)))]
        lines = [
            f"def kernel({', '.join(parameters)}):",
            f"# {', '.join(map(self._describe, body.args))} -> {', '.join(map(self._describe, body.results))}",
            *statements,
            f"return {self._writer.literal([self._names[result] for result in body.results])}",
        ]
        self.text = "\n    ".join(lines)

    def _describe(self, value: Value) -> str:
        return f"{value.type.dtype} in {len(value.type.shape)} dimensions" if self._is_dynamic else str(value.type)

    def _statement(self, op: Op) -> str:
        definition = op.definition
        if isinstance(definition, KernelOp):
            return f"{self._names[op.result]} = {definition.function}({self._names[op.operands[0]]})"
        assert isinstance(definition, AtenOp)
        form = "{}" if strides_needed(definition) == "any" else "{}.contiguous()"
        operands = [Code(form.format(self._names[operand])) for operand in op.operands]
        attrs = {name: value if name.startswith("dim") else self._lifted(value) for name, value in op.attrs.items()}
        positional, named = definition.schema.call_arguments(operands, attrs, _DEVICE)
        returned = definition.returned(op.operand_types, op.attrs, op.site.device)
        names = (self._names[result] for result in op.results)
        targets = ", ".join("_" if item is None else next(names) for item in returned.items)
        call = self._writer.call(f"torch.ops.{kernel(definition)}", positional, **named)
        return f"[{targets}] = {call}" if returned.is_sequence else f"{targets} = {call}"

    def _lifted(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._lifted, value))
        if not self._is_dynamic or isinstance(value, _NO_SIZES):
            return value
        self.sizes.append(value)
        return Code(f"n{len(self.sizes) - 1}")


def control_call(op: Op) -> tuple[str, dict[str, Any]]:
    """The function of `runtime.control` that runs the op, and what it takes beside a runner, operands and regions."""
    blanks = tuple((held.shape, held.dtype) for held in op.result_types)
    if isinstance(op.definition, Deferred):
        return "deferred", {}
    if isinstance(op.definition, While):
        return "loop", {"carried": op.attrs["carried"], "stacks": len(blanks) - 1 - op.attrs["carried"]}
    if isinstance(op.definition, Cond):
        wires = op.definition.wires(op.attrs, len(op.operands))
        return "cond", {"wires": tuple((tuple(wire.takes), tuple(wire.gives)) for wire in wires), "blanks": blanks}
    return "loop_backward", {"carried": op.attrs["carried"], "stacks": op.attrs["stacks"], "blanks": blanks}


def _without(attrs: Attrs, name: str) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key != name}


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def describe(op: Op) -> str:
    name = op.name.partition(".")[2].removesuffix("_start")
    axis = op.attrs.get("axis")
    return f"{name} over {axis.name} at {op.location}" if isinstance(axis, Axis) else f"{name} at {op.location}"
