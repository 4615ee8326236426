"""Turning the nodes of a recorded torch.fx graph into ops of the IR, and its checks of values into flags."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from apir.accelerators import is_accelerator
from apir.analysis.dependence import computed_from
from apir.dialect.aten import aten_op
from apir.dialect.rules.convolution import is_channels_last
from apir.dialect.torch_sizes import from_torch
from apir.dialect.value_checks import Condition, condition_of, is_unknown, waits_for_device
from apir.errors import Error, RuleMistake
from apir.frontend.graph_break import GraphBreak
from apir.frontend.importer.functionalize import (
    Alias,
    declare_writes,
    emit,
    functional_call,
    strided_view,
    without_strides,
    write_back,
    written_arguments,
)
from apir.frontend.importer.random_ops import RandomOps, as_fill
from apir.frontend.tracing.recorder import Geometry
from apir.ir.builder import Builder
from apir.ir.graph import Function, Location, Op, Value
from apir.ir.interface import Role
from apir.ir.traits import Trait
from apir.ir.types import TensorType

aten = torch.ops.aten
_SAME_TENSOR = (aten.detach.default, aten.detach_.default, aten.lift_fresh.default)
_ARITHMETIC_DRAWS = (aten.bernoulli, aten.bernoulli_, aten.normal)
"""They may become arithmetic, which checks nothing."""
_DATA_FREE = ("aten.new_", "aten.empty_like", "aten.zeros_like", "aten.ones_like", "aten.full_like")


class Importer:
    def __init__(self, is_exact: bool, device: torch.device) -> None:
        self.function = Function("step", device=device.type)
        self._builder = Builder(self.function)
        self.draws = RandomOps(self._builder, is_exact, device)
        self.aliases: dict[fx.Node, Alias] = {}
        self.arguments: dict[fx.Node, Value] = {}
        self.checks: list[ValueCheck] = []
        self.has_unknown_op = False
        self._results: dict[fx.Node, list[Alias]] = {}
        self._state: dict[Alias, Any] = {}

    def add(self, node: fx.Node) -> None:
        if node.op == "placeholder":
            geometry = node.meta["geometry"].settled()
            self.arguments[node] = self.function.add_arg(TensorType.of(geometry.dtype, geometry.shape))
            self.aliases[node] = Alias(self.arguments[node], geometry)
            if "fake_arg" in node.meta:
                self._state[self.aliases[node]] = node.meta["fake_arg"]
        elif node.target is operator.getitem:
            source, index = node.args
            self.aliases[node] = self._results[source][index]  # type: ignore[index]
        else:
            self._builder.location, self._builder.is_backward = node.meta["location"], node.meta["is_backward"]
            try:
                self._results[node] = self._add_op(node)
            except RuleMistake:
                raise
            except Error as error:
                raise GraphBreak(f"cannot capture the model at {node.meta['location']}: {error}") from error.__cause__

    def _add_op(self, node: fx.Node) -> list[Alias]:
        op: Any = node.target
        geometries: list[Geometry] = [each.settled() for each in node.meta["results"]]
        named = aten_op(op).schema.named(*fx.node.map_aggregate((node.args, node.kwargs), from_torch))
        op, named = without_strides(*declare_writes(op, named))
        first: Any = node.args[0] if node.args else None
        if op.is_view and not isinstance(first, fx.Node):
            # Backward conjugates a complex number as if it were a tensor.
            number = emit(self._builder, aten.scalar_tensor.default, first, dtype=geometries[0].dtype)[0]
            return self._add_view(op, named, Alias(number, geometries[0]), geometries, None)
        if op in _SAME_TENSOR:
            return [self.aliases[first]]
        if op.overloadpacket in (aten.as_strided, aten.as_strided_):
            return [strided_view(self._builder, self.aliases[first], geometries[0])]
        if torch.Tag.inplace_view in op.tags:
            if self.aliases[first] in self._state:
                raise Error(f"{op} changes the shape of an input or parameter in place. Use the op without the _")
            op, named = functional_call(op, named)
        if op.is_view:
            return self._add_view(op, named, self.aliases[first], geometries, node.meta.get("layout"))
        targets: list[fx.Node] = []
        fx.node.map_arg([named.get(name) for name in written_arguments(op)], targets.append)
        written = [self.aliases[target] for target in targets]
        if not geometries and not written:
            if op.namespace != "aten":
                raise Error(f"{op} returns no tensor, so it runs only for its side effect. Call it outside the model")
            self._note_check(node, op, self._values(named), ())
            return []
        if node.meta["in_checkpoint"] and any(alias.owner in self._state for alias in written):
            raise Error(
                "it updates a buffer or input under torch.utils.checkpoint, so PyTorch would update it again in "
                "backward. Take that layer out of the checkpoint"
            )
        operands = self._values(named)
        checks_status = op.namespace == "aten" and bool(operands.get("check_errors"))
        operands |= {"check_errors": False} if checks_status else {}
        values = self._compute(op, operands, geometries[0] if geometries else written[0].geometry, node)
        if checks_status:
            self._note_check(node, aten._linalg_check_errors.default, {"info": values[-1]}, ())
        self.has_unknown_op |= not node.meta["is_backward"] and not written and is_unknown(op)
        self._note_check(node, op, operands, () if op.overloadpacket in _ARITHMETIC_DRAWS else values)
        for alias, value in zip(written, values[len(values) - len(written) :]):
            self._write(alias, value)
        return [Alias(value, geometry) for value, geometry in zip(values, geometries)]

    def _note_check(self, node: fx.Node, op: Any, named: dict[str, Any], results: tuple[Value, ...]) -> None:
        if condition := condition_of(op, named):
            is_on_cpu = not any(is_accelerator(each.meta["geometry"].device) for each in node.all_input_nodes)
            is_async = not (is_on_cpu or waits_for_device(op) or node.meta.get("is_read"))
            where = self.function.last_op, node.meta["location"], node.meta["is_backward"]
            self.checks.append(ValueCheck(condition, named, results, *where, is_async, node.meta.get("branch")))

    def _values(self, named: dict[str, Any]) -> dict[str, Any]:
        def read(node: fx.Node) -> Any:
            return self.aliases[node].read()

        return {name: fx.node.map_arg(item, read) for name, item in named.items()}

    def _add_view(
        self, op: Any, named: dict[str, Any], base: Alias, geometries: list[Geometry], layout: Any
    ) -> list[Alias]:
        builder, source = self._builder, next(iter(named))
        if op.namespace != "aten":
            raise Error(f"{op} returns a view of its operand, which only PyTorch's own ops may. Return a clone")

        def views(value: Value) -> tuple[Value, ...]:
            if layout is not None:
                to = value.type.replicated.with_dims(layout(value.type.shape))
                return builder.create("dist.reshard", [value], {"to": to}).results
            return emit(builder, op, **self._values(named | {source: None}) | {source: value})

        return [
            Alias(value, geometry, base, lambda new, i=i: views(new)[i], partial(write_back, builder, op, named, i))  # type: ignore[misc]
            for i, (value, geometry) in enumerate(zip(views(base.read()), geometries))
        ]

    def _compute(self, op: Any, named: dict[str, Any], like: Geometry, node: fx.Node) -> tuple[Value, ...]:
        if op in (aten.copy_.default, aten.fill_.Tensor):
            # The old contents play no part, so the result does not depend on them.
            source = named.get("src") or named["value"]
            if len(source.type.shape) > len(like.shape):
                source = emit(self._builder, aten.view.default, source, source.type.shape[-len(like.shape) :])[0]
            copy = emit(self._builder, aten.clone.default, source)
            fits = source.type.shape == like.shape
            return copy if fits else emit(self._builder, aten.expand.default, *copy, like.shape)
        if draws := aten_op(op).is_random(named):
            self.draws.check(named, like)
            if fill := as_fill(op, named):
                return (self.draws.fill(*fill, like),)
        if written_arguments(op):
            op, named = functional_call(op, named)
        is_convolution = Trait.CONVOLUTION in aten_op(op).traits
        if draws or is_convolution:
            geometries = {self.aliases[each].read(): self.aliases[each].geometry for each in node.all_input_nodes}
            if draws:
                return self.draws.call(op, named, like, geometries)
            # A weight that is gathered or sliced is contiguous, and its layout decides that of the result.
            if "weight" in named and is_channels_last(*geometries[named["weight"]][:2]):
                named = named | {"weight": self._builder.call("apir.channels_last", named["weight"])}
        return emit(self._builder, op, **named)

    def _write(self, alias: Alias, value: Value) -> None:
        if self._builder.is_backward and alias.owner in self._state:
            raise Error("it writes to a parameter, buffer or input in backward. Do that outside the model")
        if value.type.dtype != alias.geometry.dtype:
            value = emit(self._builder, aten._to_copy.default, value, dtype=alias.geometry.dtype)[0]
        alias.write(value)


class ValueCheck(NamedTuple):
    """One call of an op that raises on some values."""

    condition: Condition
    named: dict[str, Any]
    results: tuple[Value, ...]
    """The kernel that gives these makes the check, if anything reads them."""
    follows: Op | None
    location: Location
    is_backward: bool
    is_async: bool
    """Whether the uncompiled model leaves it to the device, and does not wait."""
    branch: int | None = None
    """The number of the branch whose answer it checks."""


def lost_checks(checks: list[ValueCheck], results: list[Value]) -> list[ValueCheck]:
    """Those whose kernels do not run, if only these results are wanted."""
    live, pending = set[Op](), list(results) if checks else []
    while pending:
        if (op := pending.pop().producer) is not None and op not in live:
            live.add(op)
            pending += () if op.name.startswith(_DATA_FREE) else op.operands
    lost = [check for check in checks if not any(result.producer in live for result in check.results)]
    # Backward indexes with what forward has checked, and a gradient that nobody asks for is never computed.
    return [check for check in lost if not (check.is_backward and check.results)]


def add_flags(function: Function, checks: list[ValueCheck]) -> None:
    for check in lost_checks(checks, list(function.results)):
        if check.is_backward:
            raise GraphBreak(f"cannot capture the model at {check.location}: it checks a tensor's values in backward")
        # Where the model makes it, so that it keeps no operand alive.
        builder = Builder.after(check.follows) if check.follows else Builder(function, next(iter(function.ops), None))
        builder.location = check.location
        attrs: dict[str, Any] = {"role": Role.CHECK, "line": str(check.location)}
        attrs |= {"async": True} if check.is_async else {}
        attrs |= {} if check.branch is None else {"branch": check.branch}
        for mask in check.condition(builder.aten, check.named):
            function.add_result(builder.aten.sum(builder.aten.logical_not(_unreduced(builder, mask))), attrs)


def refuse_assertions_after_branches(function: Function, checks: list[ValueCheck], weights: list[Value]) -> None:
    """A run goes on past a wrong prediction, and a GPU does not survive a failed assertion."""
    first = next((index for index, check in enumerate(checks) if check.branch is not None), len(checks))
    if not (later := [check for check in checks[first:] if check.is_async and not check.is_backward]):
        return
    masks = [(check, check.condition(Builder(function).aten, check.named)) for check in later]
    from_weights = computed_from(function, weights)
    if check := next((check for check, own in masks if not from_weights.isdisjoint(own)), None):
        raise GraphBreak(
            f"cannot capture the model at {checks[first].location}: it branches on a tensor's value, which may be "
            f"there to protect the op at {check.location}. Use torch.where or torch.cond"
        )


def _unreduced(builder: Builder, mask: Value) -> Value:
    """`all`, and the `any` under a negation, would have the ranks combine their answers."""
    while (op := mask.producer) is not None and op.name in ("aten.all", "aten._is_all_true"):
        mask = op.operands[0]
    if op is not None and op.name == "aten.logical_not" and (inner := op.operands[0].producer) is not None:
        return builder.aten.logical_not(inner.operands[0]) if inner.name == "aten.any" else mask
    return mask
