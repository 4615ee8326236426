"""Bring each gradient to the layout of its parameter, in buckets that start as soon as they are full.

%g = aten.mm ... : f32[16, 64] partial(dp)             %g = aten.mm ... : f32[16, 64] partial(dp)
%h = aten.sum ... : f32[64] partial(dp)         =>     %h = aten.sum ... : f32[64] partial(dp)
...                                                    %0, %1 = dist.all_reduce_start %g, %h {axis = dp}
return (%g, %h)                                        ...
                                                       %2, %3 = dist.wait %0, %1 : f32[16, 64], f32[64]
"""

from __future__ import annotations

from dataclasses import dataclass, field

from apir.errors import Error
from apir.ir.builder import Builder
from apir.ir.graph import Function, Value
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS
from apir.ir.module import Module
from apir.ir.pipeline import Pass
from apir.ir.types import TensorType
from apir.passes import facts
from apir.passes.dependence import gradients
from apir.passes.options import option
from apir.passes.routes import Hop, follow, piece_bytes, route

DEFAULT_BUCKET_MB = 25.0


@dataclass
class SyncGradients(Pass):
    """Bring gradients to their parameters' layouts, in buckets that overlap with backward."""

    name = "sync-gradients"
    needs = (facts.COLLECTIVES_EXPLICIT,)
    guarantees = (facts.GRADIENTS_SYNCED,)
    precedes = (facts.PIPELINE_SPLIT,)

    bucket_mb: float | None = None

    def run(self, module: Module) -> None:
        megabytes = option(self, module, "bucket_mb", DEFAULT_BUCKET_MB)
        if type(megabytes) not in (int, float) or not megabytes >= 0:
            raise Error(f"bucket_mb={megabytes!r}: give a size in mebibytes")
        function = module.entry
        trips = [_Trip(index, function.results[index], arg.type) for index, arg in gradients(function).items()]
        trips.sort(key=lambda trip: trip.value.producer.order if trip.value.producer else ())
        for trip in trips:
            trip.advance(_builder_after(function, trip.value), trip.local_hops())
        for bucket in _buckets([trip for trip in trips if trip.overlaps], megabytes * 2**20):
            _reduce(function, bucket)
        for trip in trips:
            trip.advance(_builder_after(function, trip.value, at_end=True), len(trip.hops))
            function.terminator.set_operand(trip.index, trip.value)


@dataclass
class _Trip:
    """One gradient on its way."""

    index: int
    value: Value
    target: TensorType
    hops: tuple[Hop, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.hops = route(self.value.type, self.target)

    def local_hops(self) -> int:
        """How many of the next hops need no other rank."""
        remote = (i for i, hop in enumerate(self.hops) if hop.communicates and hop.axis != MICROBATCH_AXIS)
        return next(remote, len(self.hops))

    @property
    def overlaps(self) -> bool:
        return bool(self.hops) and self.hops[0].op == "dist.all_reduce" and self.hops[0].axis != STAGE_AXIS

    def advance(self, builder: Builder, count: int) -> None:
        taken, self.hops = self.hops[:count], self.hops[count:]
        stages = self.target.stages if not self.hops else taken[-1].result.stages if taken else self.value.type.stages
        self.value = follow(builder, self.value, taken, stages)


def _builder_after(function: Function, value: Value, at_end: bool = False) -> Builder:
    builder = Builder(function) if at_end or value.producer is None else Builder.after(value.producer)
    if value.producer is not None:
        builder.like(value.producer)
    builder.is_backward = True
    return builder


def _buckets(trips: list[_Trip], limit: float) -> list[list[_Trip]]:
    buckets: list[list[_Trip]] = []
    filling: dict[object, tuple[list[_Trip], int]] = {}
    for trip in trips:
        source = trip.hops[0].source
        kind = (trip.hops[0].axis, source.dtype, source.stages, source.partials)
        bucket, size = filling.pop(kind, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(trip)
        if (size := size + piece_bytes(source)) < limit:
            filling[kind] = bucket, size
    return buckets


def _reduce(function: Function, bucket: list[_Trip]) -> None:
    hop, values = bucket[0].hops[0], [trip.value for trip in bucket]
    # A tangent has no producer, and is there from the start of backward.
    last = max(values, key=lambda value: value.producer.order if value.producer else ())
    starting, waiting = _builder_after(function, last), _builder_after(function, last, at_end=True)
    starting.stages = waiting.stages = hop.result.stages
    started = starting.create("dist.all_reduce_start", values, hop.attrs)
    for trip, result in zip(bucket, waiting.create("dist.wait", started.results).results):
        trip.value, trip.hops = result, trip.hops[1:]
