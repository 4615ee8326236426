"""The layouts in which each value exists while a function is rebuilt, and the `dist.reshard` ops that add to them."""

from __future__ import annotations

from apir.analysis.microbatches import crosses_microbatches, is_per_microbatch, without_microbatches
from apir.analysis.routes import bytes_received, route
from apir.dialect.placement import Layout
from apir.errors import Error
from apir.ir.builder import Builder
from apir.ir.graph import Location, Op, Value
from apir.ir.types import TensorType, covers


class NeedsAllMicrobatches(Error):
    def __init__(self, location: Location, name: str) -> None:
        super().__init__(f"{location.op or name} at {location} needs values from the whole batch at once")


class ReshardingCache:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._resharded: dict[Value, list[Value]] = {}
        self._late: dict[Value, NeedsAllMicrobatches] = {}
        """The values that exist only after the last micro-batch of the direction now being built, and why."""

    def begin_backward(self) -> None:
        self._late.clear()

    def is_late(self, value: Value, wanted: TensorType) -> bool:
        source = self._nearest(value, wanted)
        return source in self._late or crosses_microbatches(source.type, wanted)

    def get(self, value: Value, wanted: TensorType, name: str) -> Value:
        """The value in a layout, for the op called `name` that the builder is about to make."""
        source = self._nearest(value, wanted)
        if not route(source.type, wanted):
            return source
        becomes_per_microbatch = is_per_microbatch(wanted) and not is_per_microbatch(source.type)
        if becomes_per_microbatch and not covers(source.type.stages, wanted.stages):
            # It travels once, ahead: within a micro-batch, a stage cannot wait for a later one.
            source = self.get(value, wanted.with_dims(without_microbatches(wanted.dims)), name)
        builder, producer = self._builder, source.producer
        state = builder.location, builder.is_backward, builder.stages
        cause = NeedsAllMicrobatches(builder.location, name) if crosses_microbatches(source.type, wanted) else None
        builder.stages = wanted.stages
        if producer is not None and source.type.partials - wanted.partials:
            builder.location = producer.location
        if producer is not None and not covers(source.type.stages, wanted.stages):
            # A forward value travels with the forward pass, even if only backward reads it.
            builder.is_backward = producer.is_backward
        op = builder.create("dist.reshard", [source], {"to": wanted.on(None)})
        builder.location, builder.is_backward, builder.stages = state
        self.record(op, cause)
        self._resharded.setdefault(value, [value]).append(op.result)
        return op.result

    def in_layout(self, value: Value, layout: Layout, name: str) -> Value:
        """A resharded value that stands for this one from now on. The one that it came from stays at hand."""
        resharded = self.get(value, value.type.with_dims(layout), name)
        if resharded is not value:
            self._resharded[resharded] = [resharded, value]
        return resharded

    def record(self, op: Op, cause: NeedsAllMicrobatches | None = None) -> None:
        cause = cause or next((self._late[operand] for operand in op.operands if operand in self._late), None)
        if cause is not None:
            if any(is_per_microbatch(result.type) for result in op.results):
                raise cause
            self._late.update(dict.fromkeys(op.results, cause))

    def _nearest(self, value: Value, wanted: TensorType) -> Value:
        if value not in self._resharded:
            return value
        usable = [each for each in self._resharded[value] if each.type.partials >= wanted.partials]
        return min(
            usable,
            key=lambda each: (
                is_per_microbatch(wanted)
                and (each in self._late or is_per_microbatch(value.type) != is_per_microbatch(each.type)),
                bytes_received(each.type, wanted),
                len(route(each.type, wanted)),
            ),
        )
