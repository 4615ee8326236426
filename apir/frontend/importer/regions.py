"""Importing branches and loops. A region's forward and backward come in as one function, and are then parted.

What backward reads of forward becomes further results of the forward op, so nothing is computed or drawn twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from apir.dialect.aten import AtenOp
from apir.frontend.graph_break import GraphBreak
from apir.frontend.importer.functionalize import Alias
from apir.frontend.importer.ops import Importer, ValueCheck, lost_checks
from apir.frontend.tracing.control_flow import TracedCond, TracedControlOp, TracedRegion
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value


class RegionImporter(Importer):
    """An importer that also knows the ops with regions."""

    def __init__(self, is_exact: bool, device: torch.device) -> None:
        super().__init__(is_exact, device)
        self._is_exact, self._device = is_exact, device
        self._imported: dict[TracedControlOp, tuple[Op, list[_Joint]]] = {}
        self._flag: ValueCheck | None = None

    @property
    def may_raise(self) -> bool:
        """Whether an op of forward may raise in Python on some values."""
        inner = (joint.importer for _, joints in self._imported.values() for joint in joints)
        raises = any(not (each.is_async or each.is_backward) for each in self.checks)
        return raises or self.has_unknown_op or any(each.may_raise for each in inner)

    def add(self, node: fx.Node) -> None:
        traced = node.target
        if not isinstance(traced, TracedControlOp):
            return super().add(node)
        self._builder.location, self._builder.is_backward = node.meta["location"], node.meta["is_backward"]
        leading = [self.aliases[each].read() for each in node.args]  # type: ignore[index]
        if traced in self._imported:
            forward, joints = self._imported[traced]
            for joint in (each for each in joints if each.region.sources[1:]):
                joint.outer = self._outer_values(joint, joint.region.sources[1]) | joint.outer
            if isinstance(traced, TracedCond):
                op = self._cond_backward(traced, forward, joints)
            else:
                op = self._loop_backward(forward, joints[1], leading)
        else:
            joints = [self._joint(region) for region in traced.regions]
            op = self._cond(joints, leading) if isinstance(traced, TracedCond) else self._loop(joints, leading)
            self._imported[traced] = op, joints
        self._results[node] = [
            Alias(value, geometry.settled()) for value, geometry in zip(op.results, node.meta["results"])
        ]

    def _joint(self, region: TracedRegion) -> _Joint:
        inner = RegionImporter(self._is_exact, self._device)
        inner.draws, inner._flag = self.draws.inside(inner._builder), self._first_flag()
        joint = _Joint(region, inner)
        for node in (node for node in inner.arguments if node not in region.tangents):
            is_reshaped = any(torch.Tag.inplace_view in user.target.tags for user in node.users)  # type: ignore[union-attr]
            if is_reshaped or inner.aliases[node].writes:
                raise self._graph_break("writes to a tensor from outside it. Write to a clone, and return that")
        if lost := lost_checks(inner.checks, [*joint.results, *joint.gradients]):
            raise self._graph_break(f"checks a tensor's values, at {lost[0].location}. Do that outside it")
        joint.outer = self._outer_values(joint, region.sources[0])
        return joint

    def _first_flag(self) -> ValueCheck | None:
        """A check so far, here or outside, after whose failure the program would go on."""
        return self._flag or next((each for each in self.checks if not each.results and not each.is_async), None)

    def _outer_values(self, joint: _Joint, sources: dict[fx.Node, fx.Node]) -> dict[Value, Value]:
        return {joint.importer.arguments[inner]: self.aliases[outer].read() for inner, outer in sources.items()}

    def _graph_break(self, problem: str) -> GraphBreak:
        where = self._builder.location
        return GraphBreak(f"cannot capture the model at {where}: a function of torch.{where.op} {problem}")

    def _cond(self, joints: list[_Joint], leading: list[Value]) -> Op:
        draws = any(joint.importer.draws.source is not None for joint in joints)
        for joint in joints if draws else ():
            joint.outer[joint.importer.draws.begin()] = self.draws.latest()
            joint.results += [joint.importer.draws.latest()] if self._is_exact else []
        operands = _distinct(value for joint in joints for value in joint.read_by_forward())
        attrs: dict[str, Any] = {joint.region.name: joint.forward(operands) for joint in joints}
        if any(own := tuple(len(joint.kept()) for joint in joints)):
            attrs["own_results"] = own
        op = self._builder.create("control.cond", [*leading, *operands], attrs)
        if draws and self._is_exact:
            self.draws.state = op.results[len(joints[0].results) - 1]
        return op

    def _cond_backward(self, traced: TracedCond, forward: Op, joints: list[_Joint]) -> Op:
        operands = _distinct(value for joint in joints for value in joint.read_by_backward())
        attrs: dict[str, Any] = {joint.region.name: joint.backward(operands) for joint in joints}
        counts = {"own_operands": forward.attrs.get("own_results", ()), "own_results": traced.own_results}
        attrs |= {name: pair for name, pair in counts.items() if any(pair)}
        kept = forward.results[len(joints[0].results) :]
        return self._builder.create("control.cond", [forward.operands[0], *operands, *kept], attrs)

    def _loop(self, joints: list[_Joint], carried: list[Value]) -> Op:
        condition, body = joints
        if flag := self._first_flag():
            raise self._graph_break(f"might never end if the check of values at {flag.location} failed")
        if self._is_exact and condition.importer.draws.source is not None:
            raise self._graph_break('draws random numbers in the condition, which rng="exact" cannot. Carry the draw')
        if draws := any(joint.importer.draws.source is not None for joint in joints):
            carried.append(self.draws.latest())
            for joint in joints:
                joint.carried.append(joint.importer.draws.begin())
            body.results.append(body.importer.draws.for_next_trip())
        others = _distinct(value for joint in joints for value in joint.read_by_forward())
        attrs = {"carried": len(carried), **{joint.region.name: joint.forward(others) for joint in joints}}
        op = self._builder.create("control.while", [*carried, *others], attrs)
        if draws and self._is_exact:
            self.draws.state = op.results[len(carried) - 1]
        return op

    def _loop_backward(self, forward: Op, body: _Joint, tangents: list[Value]) -> Op:
        others, (*stacks, trips) = _distinct(body.read_by_backward()), forward.results[len(body.results) :]
        attrs = {"carried": len(tangents), "stacks": len(stacks), "body": body.backward(others)}
        return self._builder.create("control.while_backward", [*tangents, *others, *stacks, trips], attrs)


class _Joint:
    """One region, forward and backward."""

    def __init__(self, region: TracedRegion, importer: RegionImporter) -> None:
        self.region, self.importer = region, importer
        nodes = list(region.scope.graph.nodes)
        self.results = self._import(nodes[: region.forward_nodes], region.results)
        forward = set(importer.function.ops)
        self.gradients = self._import(nodes[region.forward_nodes :], region.gradients)
        self._backward = set(importer.function.ops) - forward
        self.carried = [importer.arguments[region.node_of(each)] for each in region.carried]
        self.outer: dict[Value, Value] = {}
        """For the other arguments, the values that they stand for."""
        for node, value in importer.arguments.items():
            value.name = node.meta.get("name")

    def _import(self, nodes: list[fx.Node], results: list[fx.Node]) -> list[Value]:
        for node in nodes:
            self.importer.add(node)
        return [self.importer.aliases[node].read() for node in results]

    def kept(self) -> list[Value]:
        read = _read_by(self._backward_ops(), self.gradients)
        return [value for value in read if value.producer is not None or value in self.carried]

    def read_by_forward(self) -> list[Value]:
        results = [*self.results, *self.kept()]
        return [self.outer[each] for each in _read_by(_behind(results), results) if each in self.outer]

    def read_by_backward(self) -> list[Value]:
        return [self.outer[each] for each in _read_by(self._backward_ops(), self.gradients) if each in self.outer]

    def forward(self, operands: list[Value]) -> Function:
        results = [*self.results, *self.kept()]
        return self._function([*self.carried, *operands], _behind(results), results)

    def backward(self, operands: list[Value]) -> Function:
        tangents = [self.importer.arguments[node] for node in self.region.tangents]
        return self._function([*tangents, *operands, *self.kept()], self._backward_ops(), self.gradients)

    def _backward_ops(self) -> list[Op]:
        """Views are made again, so that no view of a weight is kept."""

        def is_needed(op: Op) -> bool:
            return op in self._backward or (isinstance(op.definition, AtenOp) and op.definition.may_alias)

        return _behind(self.gradients, is_needed)

    def _function(self, args: list[Value], ops: list[Op], results: list[Value]) -> Function:
        function = Function(self.region.name, device=self.importer.function.device)
        names = {outer: inner.name for inner, outer in self.outer.items()}
        values = {each: function.add_arg(each.type.replicated, names.get(each)) for each in args}
        values |= {inner: values[outer] for inner, outer in self.outer.items() if outer in values}
        builder = Builder(function)
        for op in ops:
            builder.like(op).copy(op, values)
        for result in results:
            function.add_result(values[result])
        return function


def _distinct(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))


def _behind(values: Sequence[Value], is_taken: Callable[[Op], bool] = lambda op: True) -> list[Op]:
    """The ops that compute the values, in order."""
    found, pending = set[Op](), list(values)
    while pending:
        if (op := pending.pop().producer) is not None and op not in found and is_taken(op):
            found.add(op)
            pending += op.operands
    return sorted(found, key=lambda op: op.order)


def _read_by(ops: list[Op], results: Sequence[Value]) -> list[Value]:
    own = set(ops)
    return _distinct(each for each in (*(x for op in ops for x in op.operands), *results) if each.producer not in own)
