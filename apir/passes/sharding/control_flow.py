"""The part of `propagate-sharding` that lays out the operands and results of control ops.

%y = control.cond %p, %x : f32[8, 4]               %y = control.cond %p, %x : f32[8@dp, 4]
  region then(%a: f32[8, 4]) { ... }          =>     region then(%a: f32[8@dp, 4]) { ... }
  region else(%b: f32[8, 4]) { ... }                 region else(%b: f32[8@dp, 4]) { ... }

Operands keep their shardings. Gradients leave a region as partial sums, so that they join the others' buckets.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from apir.analysis.microbatches import is_local_to_microbatch, is_per_microbatch
from apir.dialect.control import Control, Wire
from apir.dialect.placement import Layout
from apir.errors import Error
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import MICROBATCH_AXIS
from apir.ir.types import Partial, TensorType, covers
from apir.passes.sharding.resharding_cache import NeedsAllMicrobatches, ReshardingCache


class RegionScope(NamedTuple):
    """A function in the making, and the values that it has to hand on."""

    builder: Builder
    cache: ReshardingCache
    values: list[Value]

    def get(self, value: Value, wanted: TensorType, name: str) -> Value:
        """Unlike a reshard, this can also make a value a sum over micro-batches."""
        wanted, missing = wanted.on(self.builder.stages), wanted.partials - value.type.partials
        value = self.cache.get(value, wanted.with_partials(wanted.partials - missing), name)
        for partial in missing:
            self.cache.record(made := self.builder.create("dist.as_partial", [value], {"axis": partial.axis}))
            value = made.result
        return value


Enter = Callable[[Function, Sequence[TensorType]], RegionScope]
"""Rebuilds a region's ops for arguments of these types."""


def place_control(op: Op, outer: RegionScope, enter: Enter, desired_layout: Callable[[Value], Layout | None]) -> Op:
    """Make the op again, on `outer.values`."""
    assert isinstance(op.definition, Control)
    wires, carried = op.definition.wires(op.attrs, len(op.operands)), op.attrs.get("carried", 0)
    types = _operand_types(op, wires, outer)
    types[:carried] = [_finer(held, desired_layout(arg)) for held, arg in zip(types[:carried], wires[-1].region.args)]
    while True:
        scopes = [enter(wire.region, [types[index] for index in wire.takes]) for wire in wires]
        renewed = [_carried(held, value, scopes[-1]) for held, value in zip(types[:carried], scopes[-1].values)]
        if renewed == types[:carried]:
            break
        types[:carried] = renewed

    given: dict[int, list[TensorType]] = {}
    for wire, scope in zip(wires, scopes):
        for index, value in zip(wire.gives, scope.values):
            given.setdefault(index, []).append(value.type)
    wanted = {index: _result_type(each, op.is_backward) for index, each in given.items()}
    wanted.update(enumerate(types[:carried]))
    regions = {}
    for wire, scope in zip(wires, scopes):
        results = [wanted[index] for index in wire.gives] or [value.type.replicated for value in scope.values]
        regions[wire.name] = _finish(op, scope, results)
    operands = [outer.get(value, held, op.name) for value, held in zip(outer.values, types)]
    if any(map(is_per_microbatch, types)) and any(outer.cache.is_late(each, each.type) for each in operands):
        raise NeedsAllMicrobatches(op.location, op.name)
    made = outer.builder.create(op.definition, operands, {**op.attrs, **regions})
    outer.cache.record(made)
    return made


def _operand_types(op: Op, wires: list[Wire], outer: RegionScope) -> list[TensorType]:
    assert isinstance(op.definition, Control)
    types = [value.type.replicated for value in outer.values]
    for index in {index for wire in wires for index in wire.takes}:
        types[index] = types[index].with_dims(outer.values[index].type.dims)
    for index in op.definition.saved_operands(op.attrs, len(types)):
        if not covers(outer.values[index].type.stages, outer.builder.stages):
            raise Error(f"{op.name} at {op.location} must run on the stage of the op that keeps values for it")
        types[index] = outer.values[index].type.on(None)
    return types


def _finer(held: TensorType, layout: Layout | None) -> TensorType:
    for index, dim in enumerate(layout or ()):
        if dim.path_from(held.dims[index]) and held.axes.isdisjoint(set(dim.axes) - set(held.dims[index].axes)):
            held = held.with_dim(index, dim)
    return held


def _carried(held: TensorType, renewed: Value, body: RegionScope) -> TensorType:
    """A carried value takes on the sharding that an iteration gives it. A running total stays per micro-batch."""
    held, sums = _finer(held, renewed.type.dims), _over_microbatches(renewed.type)
    if body.cache.is_late(renewed, renewed.type):
        sums = {each for op in body.builder.function.ops for t in op.operand_types for each in _over_microbatches(t)}
    return held if is_per_microbatch(held) else held.with_partials(sums)


def _result_type(types: list[TensorType], is_backward: bool) -> TensorType:
    """Slicing is free, so the branch that splits most decides. What forward keeps for backward is reduced once."""
    held = max(types, key=lambda each: (is_per_microbatch(each.with_partials(())), len(each.split_axes)))
    shared = frozenset.intersection(*(each.partials for each in types)) if is_backward or types[1:] else frozenset()
    partials = {each for each in shared if each.reduction == "sum"}.union(*map(_over_microbatches, types))
    return held.with_partials(each for each in partials if each.axis not in held.split_axes)


def _over_microbatches(held: TensorType) -> set[Partial]:
    return {each for each in held.partials if each.axis.name == MICROBATCH_AXIS and each.reduction == "sum"}


def _finish(op: Op, scope: RegionScope, types: list[TensorType]) -> Function:
    builder, region = scope.builder, scope.builder.function
    for value, held in zip(scope.values, types):
        builder.like(value.producer or op).stages = None
        region.add_result(scope.get(value, held, op.name))
    region.erase_dead_ops()
    # A region runs from start to end for one micro-batch.
    if crossing := next((each for each in region.ops if not is_local_to_microbatch(each)), None):
        raise NeedsAllMicrobatches(crossing.location, op.name)
    return region
