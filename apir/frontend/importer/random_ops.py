"""PyTorch's random ops as `rng.fill` and `rng.call`."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from apir.dialect.aten import aten_op
from apir.dialect.rng import FILL_METHODS
from apir.errors import Error
from apir.frontend.importer.functionalize import emit, inverse, memory_order
from apir.frontend.tracing.recorder import Geometry
from apir.ir.builder import Builder
from apir.ir.graph import Value
from apir.ir.interface import Role
from apir.ir.types import TensorType

aten = torch.ops.aten
_SEED_FACTOR = 2**40 + 5
"""It leaves 1 when divided by 4, so with an odd addend the seeds repeat only after 2**64 trips."""


def as_fill(op: Any, named: dict[str, Any]) -> tuple[str, tuple[Any, ...]] | None:
    """The tensor method that draws the same numbers, and its arguments, if the op only fills a tensor."""
    name = op.overloadpacket.__name__.removesuffix("_like")
    given = {**aten_op(op).parameters, **named}
    numbers = {key: value for key, value in given.items() if key not in ("self", "generator", "out")}
    if any(isinstance(value, Value) for value in numbers.values()):
        return None
    if name in FILL_METHODS:
        return name, tuple(numbers.values())
    if name in ("rand", "randn"):
        return ("uniform_" if name == "rand" else "normal_"), (0.0, 1.0)
    if name == "randint":
        return "random_", (given.get("low", 0), given["high"])
    if name == "normal":
        return "normal_", (given["mean"], given["std"])
    return ("bernoulli_", (given["p"],)) if op is aten.bernoulli.p else None


class RandomOps:
    """`source` is the function's random argument, once there is a draw. In exact mode `state` is its latest value."""

    def __init__(self, builder: Builder, is_exact: bool, device: torch.device) -> None:
        self._builder, self._is_exact, self._device = builder, is_exact, device
        self.source: Value | None = None
        self.state: Value | None = None
        self._numbers = itertools.count()

    def inside(self, builder: Builder) -> RandomOps:
        """For a region, which takes the source as an argument of its own."""
        draws = RandomOps(builder, self._is_exact, self._device)
        draws._numbers = self._numbers
        return draws

    def begin(self) -> Value:
        if self.source is None:
            kind = TensorType.of(torch.int64, ())
            if self._is_exact:
                kind = TensorType.of(torch.uint8, torch.Generator(self._device).get_state().shape)
            self.source = self._builder.function.add_arg(kind, "random", {"role": Role.RANDOM})
        return self.source

    def latest(self) -> Value:
        return self.state or self.begin()

    def for_next_trip(self) -> Value:
        """Each loop steps its seed in a way of its own, so that the trips of nested loops never share one."""
        if self._is_exact:
            return self.latest()
        scaled = emit(self._builder, aten.mul.Tensor, self.begin(), _SEED_FACTOR)[0]
        return emit(self._builder, aten.add.Tensor, scaled, 2 * next(self._numbers) + 1)[0]

    def check(self, named: dict[str, Any], result: Geometry) -> None:
        if named.get("generator") is not None:
            raise Error("it draws from a generator of its own. Leave out generator=, or draw outside the model")
        if self._is_exact and self._builder.is_backward:
            raise Error('it draws random numbers in backward, which rng="exact" cannot reproduce. Use rng="fast"')
        if self._is_exact and result.device.type != self._device.type:
            raise Error(f'with rng="exact" all random numbers must be drawn on {self._device.type}. Pass device=')

    def fill(self, method: str, args: tuple[Any, ...], like: Geometry) -> Value:
        attrs = {"method": method, "args": args, "size": like.shape, "dtype": like.dtype}
        if self._is_exact and not _is_contiguous(like):
            attrs["stride"] = like.stride
        return self._draw("rng.fill", [], attrs)[0]

    def call(self, op: Any, named: dict[str, Any], like: Geometry) -> tuple[Value, ...]:
        if not self._is_exact and (split := self._as_arithmetic(op, named, like)):
            return split
        definition, builder = aten_op(op), self._builder
        operands, attrs = definition.bind((), named)
        attrs = {"op": definition.full_name, **attrs}
        if not self._is_exact or _is_contiguous(like) or "dropout_p" in named:
            return self._draw("rng.call", operands, attrs)
        # Numbers are drawn in the order of memory, so draw them for operands whose dimensions are in that order.
        order = memory_order(like)
        if order is None:
            raise Error(f'rng="exact" cannot reproduce {op} on a tensor with gaps. Call contiguous() first')
        expanded = [emit(builder, aten.expand.default, operand, like.shape)[0] for operand in operands]
        drawn = self._draw("rng.call", [emit(builder, aten.permute.default, x, order)[0] for x in expanded], attrs)
        return tuple(emit(builder, aten.permute.default, each, inverse(order))[0] for each in drawn)

    def _as_arithmetic(self, op: Any, named: dict[str, Any], like: Geometry) -> tuple[Value, ...]:
        """A fill can be split, and other random ops cannot."""
        builder = self._builder
        if op is aten.native_dropout.default:
            kept = 1.0 - named["p"]
            mask = self.fill("bernoulli_", (kept,), like._replace(dtype=torch.bool))
            masked = emit(builder, aten.mul.Tensor, named["input"], mask)[0]
            return emit(builder, aten.mul.Tensor, masked, 1.0 / kept if kept else 0.0)[0], mask
        if op in (aten.bernoulli.default, aten.bernoulli.Tensor):
            chance = named.get("p", named["self"])
            precise = torch.promote_types(chance.type.dtype, torch.float32)
            uniform = self.fill("uniform_", (0.0, 1.0), like._replace(dtype=precise))
            below = emit(builder, aten.lt.Tensor, uniform, chance)[0]
            return emit(builder, aten._to_copy.default, below, dtype=like.dtype)
        return ()

    def _draw(self, name: str, operands: list[Value], attrs: dict[str, Any]) -> tuple[Value, ...]:
        if not self._is_exact:
            return self._builder.create(name, [self.begin(), *operands], {**attrs, "draw": next(self._numbers)}).results
        *drawn, self.state = self._builder.create(name, [self.latest(), *operands], attrs).results
        return tuple(drawn)


def _is_contiguous(geometry: Geometry) -> bool:
    order = memory_order(geometry)
    wide = [dim for dim in order or () if geometry.shape[dim] > 1]
    return 0 in geometry.shape or (order is not None and wide == sorted(wide))
