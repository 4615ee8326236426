"""What each tensor of a trace depends on, and for those that need no weights, the steps that compute them ahead."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from apir.dialect.aten import aten_op
from apir.dialect.torch_internals import OpOverload
from apir.dialect.torch_sizes import from_torch
from apir.frontend.prologue import HOST, Ref, Step
from apir.frontend.tracing.dynamic_shapes import summary
from apir.frontend.tracing.fake_tensors import FakeArg, FakeArgs
from apir.ir.interface import Role
from apir.ir.traits import Trait

aten = torch.ops.aten
MAX_ELEMENTS = 2**20
"""A flag is cheaper than bringing a floating-point tensor with more to the host."""
_READ_NO_DATA = (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided)
_READ_A_SHAPE = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like)


class On(enum.Flag):
    INPUTS = enum.auto()
    STATE = enum.auto()
    """Buffers, and other tensors that outlive the call."""
    SIZES = enum.auto()
    """Dynamic ones."""
    FLOATS = enum.auto()
    """Several of an input's, so that no two calls will agree on a float that comes from them."""
    LARGE = enum.auto()
    META = enum.auto()
    """An input without values."""
    UNFILLED = enum.auto()
    """A buffer that has yet to get its values."""
    DRAWS = enum.auto()
    PROGRAM = enum.auto()
    """Weights, or ops that the host should not repeat."""


NOTHING = On(0)
NOT_AHEAD = On.META | On.UNFILLED | On.DRAWS | On.PROGRAM


@dataclass
class Memory:
    """What a tensor shares with its views."""

    on: On = NOTHING
    last_write: Step | None = None
    writes: int = 0


@dataclass
class Traced:
    """One tensor."""

    ref: Ref | None
    memory: Memory
    made_on: On

    @property
    def on(self) -> On:
        return self.made_on | self.memory.on

    @property
    def is_ahead(self) -> bool:
        return not self.on & NOT_AHEAD

    @property
    def needs(self) -> list[Step]:
        assert self.ref is not None
        return [self.ref.step, *filter(None, [self.memory.last_write])]


class Dependence:
    """It reads the graph only when it is asked, so a model that reads no value pays nothing."""

    def __init__(self, graph: fx.Graph, fake_args: FakeArgs, has_values: Callable[[torch.Tensor], bool]) -> None:
        self._graph, self._fake_args, self._has_values = graph, fake_args, has_values
        self.sources: list[Any] = []
        """What the steps without a function stand for: a `FakeArg`, or an object of the model's."""
        self._order = itertools.count()
        self._tensors: dict[fx.Node, Traced] = {}
        self._ops: dict[fx.Node, tuple[Step | None, On, Memory | None]] = {}
        self._numbers: dict[Step, int] = {}
        self._expressions: dict[str, int] = {}

    def __getitem__(self, node: fx.Node) -> Traced:
        self.catch_up()
        return self._tensors[node]

    def catch_up(self) -> None:
        new = itertools.takewhile(lambda x: x not in self._tensors and x not in self._ops, reversed(self._graph.nodes))
        for node in reversed(list(new)):
            if node.op == "placeholder":
                self._tensors[node] = self._argument(node)
            elif node.target is operator.getitem:
                source: Any = node.args
                call, index = source
                step, on, memory = self._ops[call]
                self._tensors[node] = Traced(Ref(step, index) if step else None, memory or Memory(), on)
            else:
                self._ops[node] = self._op(node)

    def now(self) -> int:
        return next(self._order)

    def step(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], writes: bool = False) -> Step:
        """The arguments have a `Traced` for each tensor."""
        needs: list[Step] = []

        def to_ref(item: Any) -> Any:
            if type(item) is Traced:
                needs.extend(item.needs)
                return item.ref
            return HOST if type(item) is torch.device else item

        own_args, own_kwargs = fx.node.map_aggregate((args, kwargs), to_ref)
        step = Step(self.now(), function, own_args, own_kwargs, needs, writes)
        text = fx.node.map_aggregate((args, kwargs), lambda x: self.number(x) if type(x) is Traced else x)
        self._numbers[step] = self._expressions.setdefault(repr((function, text)), len(self._numbers))
        return step

    def source(self, source: Any) -> Ref:
        step = Step(self.now(), None, (len(self.sources),))
        self.sources.append(source)
        self._numbers[step] = len(self._numbers)
        return Ref(step)

    def number(self, tensor: Traced) -> str:
        """Equal for tensors that are computed alike, as when each layer takes the same lengths apart."""
        assert tensor.ref is not None
        return f"%{[self._numbers[step] for step in tensor.needs]}#{tensor.ref.index}"

    def op_depends_on(self, node: fx.Node) -> On:
        return self._ops[node][1] if node in self._ops else self._tensors[node].made_on

    def _argument(self, node: fx.Node) -> Traced:
        fake_arg: FakeArg | None = node.meta.get("fake_arg")
        memory = Memory()
        # What backward finds in a buffer is not known before the call.
        if fake_arg is None or fake_arg.role == Role.PARAMETER or fake_arg in self._fake_args.late.values():
            return Traced(None, memory, On.PROGRAM)
        if (computed := node.meta.get("computed")) is not None:
            return Traced(computed.ref, memory, computed.on)
        is_input, fake = fake_arg.role == Role.INPUT, fake_arg.fake
        if not self._has_values(fake_arg.real):
            return Traced(None, memory, On.META if is_input else On.UNFILLED)
        on = On.INPUTS if is_input else NOTHING if node.meta.get("is_literal") else On.STATE
        if fake.is_floating_point() or fake.is_complex():
            count = summary(fake.numel())
            on |= On.FLOATS if is_input and count > 1 else NOTHING
            on |= On.LARGE if count > MAX_ELEMENTS else NOTHING
        return Traced(self.source(fake_arg), memory, on)

    def _op(self, node: fx.Node) -> tuple[Step | None, On, Memory | None]:
        op: Any = node.target
        if not isinstance(op, OpOverload):
            return None, On.PROGRAM, None
        definition = aten_op(op)
        args, kwargs = mapped(lambda x: self._tensors[x] if isinstance(x, fx.Node) else x, (node.args, node.kwargs))
        if op.overloadpacket in (*_READ_NO_DATA, *_READ_A_SHAPE):
            geometry = node.args[0].meta["geometry"]  # type: ignore[union-attr]
            shape = geometry.shape if op.overloadpacket in _READ_A_SHAPE else ()
            args = self._blank(shape, geometry.dtype), *args[1:]
        named, on = definition.schema.named(args, kwargs), NOTHING
        for operand in _tensors_in((args, kwargs)):
            on |= operand.on
        on |= On.DRAWS if definition.is_random(named) else NOTHING
        on |= On.PROGRAM if op.namespace != "aten" or Trait.CONTRACTION in definition.traits else NOTHING
        # Batch norm's schema does not say that it writes to its statistics.
        names = [each.name for each in definition.schema.arguments if each.is_written]
        names += ["running_mean", "running_var"] if named.get("training") else []
        written, step = _tensors_in([named.get(name) for name in names]), None
        if not on & NOT_AHEAD:
            on |= _on_sizes((args, kwargs))
            step = self.step(op, *fx.node.map_aggregate((args, kwargs), from_torch), writes=bool(written))
        for each in written:
            each.memory.on, each.memory.last_write = each.memory.on | on, step
            each.memory.writes += 1
        is_view = (op.is_view or torch.Tag.inplace_view in op.tags) and type(args[0]) is Traced
        return step, on, args[0].memory if is_view else None

    def _blank(self, shape: tuple[int, ...], dtype: torch.dtype) -> Traced:
        step = self.step(_blank, (from_torch(shape), dtype), {})
        return Traced(Ref(step), Memory(), _on_sizes(shape))


def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty((), dtype=dtype, device=HOST).expand(shape)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the arguments of a call. Unlike `fx.node.map_aggregate`, it gives ordinary lists and dicts."""
    if type(value) is tuple or isinstance(value, list):
        return (tuple if type(value) is tuple else list)(mapped(function, each) for each in value)
    if type(value) is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return {key: mapped(function, item) for key, item in value.items()} if isinstance(value, dict) else function(value)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(tree, found.append)
    return found


def _tensors_in(tree: Any) -> list[Traced]:
    return [each for each in _leaves(tree) if type(each) is Traced]


def _on_sizes(tree: Any) -> On:
    return On.SIZES if any(isinstance(each, torch.SymInt) for each in _leaves(tree)) else NOTHING
