"""Bring each gradient to the layout of its parameter, in buckets that start as soon as they are full.

%g = aten.mm ... : f32[16, 64] partial(dp)             %g = aten.mm ... : f32[16, 64] partial(dp)
%h = aten.sum ... : f32[64] partial(dp)         =>     %h = aten.sum ... : f32[64] partial(dp)
...                                                    %0, %1 = dist.all_reduce_start %g, %h {axis = dp}
return (%g, %h)                                        ...
                                                       %2, %3 = dist.wait %0, %1 : f32[16, 64], f32[64]

Micro-batches are summed first, so that each gradient travels once. At ZeRO stages 2 and 3 a gradient is scattered
first instead, so that no rank holds full ones. With the module's option `defer`, gradients are returned partial.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from apir.analysis.dependence import gradients, role_of
from apir.analysis.microbatches import is_per_microbatch
from apir.analysis.routes import Hop, bucket_attrs, route, shard_bytes
from apir.errors import Error
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Function, Value
from apir.ir.interface import Role
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.types import Partial, TensorType
from apir.passes.buckets import bucket_bytes, fill_buckets, state_bucket_bytes
from apir.passes.collectives.insert_collectives import emit_route
from apir.passes.memory.gather_parameters import DEFAULT_ZERO_STAGE
from apir.passes.options import option
from apir.schedule.steps import planned_stage

ROUNDINGS_ALLOWED = 4
"""With `reduce_dtype`, the pass changes results on purpose, by rounding."""
_BUCKETED = _REDUCE, _SCATTER = "dist.all_reduce", "dist.reduce_scatter"


class Bucketed(NamedTuple):
    """One reduction of one argument's gradient."""

    argument: Value
    dtype: torch.dtype
    size: int
    kind: Hashable
    largest_bucket: float


@dataclass
class ReduceGradients(Pass):
    """Bring gradients to their parameters' layouts, in buckets that overlap with backward."""

    name = "reduce-gradients"
    needs = (facts.COLLECTIVES_EXPLICIT,)
    guarantees = (facts.GRADIENTS_SYNCED,)
    precedes = (facts.PIPELINE_SPLIT,)

    bucket_mb: float | None = None
    hierarchical: bool | None = None
    reduce_dtype: torch.dtype | None = None

    def run(self, module: Module) -> None:
        self.sync(module)

    def sync(self, module: Module) -> list[Bucketed]:
        """Returns what went into the buckets, in order."""
        option(self, module, "bucket_mb")
        function, limit, dtype = module.entry, bucket_bytes(module), option(self, module, "reduce_dtype")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise Error(f"reduce_dtype={dtype!r}: give a floating-point dtype")
        self.tolerance = 0.0 if dtype is None else ROUNDINGS_ALLOWED * torch.finfo(dtype).eps
        attrs = {"hierarchical": True} if option(self, module, "hierarchical") else {}
        reductions = [_Reduction(module, index, arg, dtype) for index, arg in gradients(function).items()]
        scatter_limit = state_bucket_bytes(module, math.inf, [reduction.value.type for reduction in reductions])
        bucketed = []
        for turn in itertools.count():
            reductions.sort(key=lambda reduction: _order(reduction.value))
            for reduction in reductions:
                reduction.advance(_builder_after(function, reduction.value), reduction.local_hops())
            if not any(reduction.overlaps for reduction in reductions):
                break
            for op, largest in {_REDUCE: math.inf, _SCATTER: scatter_limit}.items():
                ready = [reduction for reduction in reductions if reduction.overlaps and reduction.hops[0].op == op]
                bucketed += [
                    Bucketed(each.arg, each.value.type.dtype, each.size(), (turn, op, each.kind()), largest)
                    for each in ready
                ]
                _reduce(function, fill_buckets(ready, _Reduction.kind, _Reduction.size, min(limit, largest)), attrs)
        for reduction in reductions:
            reduction.advance(_builder_after(function, reduction.value, at_end=True), len(reduction.hops))
            function.terminator.set_operand(reduction.index, reduction.value)
        return bucketed


class _Reduction:
    """One gradient, and the hops that are left on the way to its parameter's layout."""

    def __init__(self, module: Module, index: int, arg: Value, dtype: torch.dtype | None) -> None:
        self.function, self.index, self.arg, self.value = module.entry, index, arg, module.entry.results[index]
        source, axis = self.value.type, arg.attrs.get("rests_over")
        stops = [source]
        if source.partials and source.dtype.is_floating_point:
            stops.append(replace(source, dtype=torch.promote_types(source.dtype, dtype or torch.float32)))
        scatters_first = module.options.get("zero_stage", DEFAULT_ZERO_STAGE) > 1
        if scatters_first and axis and (scattered := _scattered(stops[-1], arg.type, Partial(axis))):
            stops += _narrowed(stops[-1], scattered, dtype)
        early = _hops(stops)
        late = _hops([stops[-1], *_narrowed(stops[-1], replace(arg.type, dtype=stops[-1].dtype), dtype), arg.type])
        self.hops, self.stages = early + late, arg.type.stages
        if module.options.get("defer") and role_of(arg) == Role.PARAMETER:
            stop = next((index for index, hop in enumerate(late) if _is_remote(hop) or hop.op == "dist.cast"), None)
            if stop is not None and (held := late[stop].source).partials and not is_per_microbatch(held):
                self.hops, self.stages = early + late[:stop], held.stages

    def local_hops(self) -> int:
        """How many of the next hops need no other rank."""
        return next((index for index, hop in enumerate(self.hops) if _is_remote(hop)), len(self.hops))

    @property
    def overlaps(self) -> bool:
        return any(hop.op in _BUCKETED and hop.axis != STAGE_AXIS and _is_remote(hop) for hop in self.hops[:1])

    def kind(self) -> tuple[Any, ...]:
        source, where = self.hops[0].source, self.value.producer and planned_stage(self.function, self.value.producer)
        return self.hops[0].axis, source.stages, source.dtype, source.partials, where

    def size(self) -> int:
        return shard_bytes(self.value.type)

    def advance(self, builder: Builder, count: int) -> None:
        taken, self.hops = self.hops[:count], self.hops[count:]
        stages = self.stages if not self.hops else taken[-1].result.stages if taken else self.value.type.stages
        self.value = emit_route(builder, self.value, taken, stages)


def _is_remote(hop: Hop) -> bool:
    return hop.communicates and hop.axis != MICROBATCH_AXIS


def _scattered(source: TensorType, target: TensorType, partial: Partial) -> TensorType | None:
    """The target's layout with every other reduction still to do, if one scatter leads there."""
    rest = source.partials - {partial}
    if partial not in source.partials or any(each.axis in target.split_axes for each in rest):
        return None
    scattered = replace(source, dims=target.dims, partials=rest)
    return scattered if [hop.op for hop in route(source, scattered) if hop.communicates] == [_SCATTER] else None


def _narrowed(source: TensorType, target: TensorType, dtype: torch.dtype | None) -> list[TensorType]:
    """The stops after `source`, up to `target`, such that what is sent has the dtype that the user asked for."""
    sent = next((hop.source for hop in route(source, target) if _is_remote(hop)), None)
    if dtype is None or sent is None or not sent.partials or not source.dtype.is_floating_point:
        return [target]
    return [sent, replace(sent, dtype=dtype), replace(target, dtype=dtype), target]


def _hops(stops: list[TensorType]) -> tuple[Hop, ...]:
    """Each stop differs from the one before in its dtype or in its layout."""
    hops: list[Hop] = []
    for source, target in itertools.pairwise(stops):
        cast = Hop("dist.cast", {"dtype": target.dtype}, source, target)
        hops += route(source, target) if source.dtype == target.dtype else [cast]
    return tuple(hops)


def _order(value: Value) -> tuple[int, ...]:
    """A tangent has no producer, and is there from the start of backward."""
    return value.producer.order if value.producer else ()


def _builder_after(function: Function, value: Value, at_end: bool = False) -> Builder:
    builder = Builder(function) if at_end or value.producer is None else Builder.after(value.producer)
    if value.producer is not None:
        builder.like(value.producer)
    builder.is_backward = True
    return builder


def _reduce(function: Function, buckets: list[list[_Reduction]], extra: dict[str, Any]) -> None:
    """A bucket is waited for once its stage has started the next one. That frees the gradients that it sent."""
    starts = []
    for bucket in buckets:
        hop, values = bucket[0].hops[0], [reduction.value for reduction in bucket]
        builder = _builder_after(function, max(values, key=_order))
        builder.stages = hop.result.stages
        attrs = bucket_attrs([reduction.hops[0] for reduction in bucket]) | extra
        starts.append((builder.create(f"{hop.op}_start", values, attrs), bucket))
    starts.sort(key=lambda pair: pair[0].order)
    for index, (start, bucket) in enumerate(starts):
        following = next((op for op, _ in starts[index + 1 :] if op.stages == start.stages), None)
        builder = Builder(function) if following is None else Builder.after(following)
        for reduction, result in zip(bucket, builder.like(start).create("dist.wait", start.results).results):
            reduction.value, reduction.hops = result, reduction.hops[1:]
