"""The layouts in which each value exists while a function is rebuilt, and the `dist.reshard` ops that add to them."""

from __future__ import annotations

from apir.analysis.routes import route, traffic
from apir.dialect.placement import Layout
from apir.errors import Error
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.location import Location
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS
from apir.ir.types import TensorType, covers
from apir.passes.sharding.desired import without_microbatches


class NeedsAllMicrobatches(Error):
    def __init__(self, location: Location, name: str) -> None:
        super().__init__(f"{location.op or name} at {location} needs values from the whole batch at once")


def varies(held: TensorType) -> bool:
    """Whether each micro-batch has its own."""
    return any(axis.name == MICROBATCH_AXIS for axis in held.axes)


def stays_in_its_step(op: Op) -> bool:
    """Whether the op takes nothing from another stage or another micro-batch, so that it can be run again."""
    if op.name != "dist.reshard":
        return True
    hops = route(op.operands[0].type, op.result.type)
    return not any(hop.communicates and hop.axis in (MICROBATCH_AXIS, STAGE_AXIS) for hop in hops)


class Versions:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._versions: dict[Value, list[Value]] = {}
        self._late: dict[Value, NeedsAllMicrobatches] = {}
        """The values that exist only after the last micro-batch of the direction now being built, and why."""

    def begin_backward(self) -> None:
        self._late.clear()

    def is_late(self, value: Value, wanted: TensorType) -> bool:
        source = self._nearest(value, wanted)
        return source in self._late or _crosses_microbatches(source.type, wanted)

    def get(self, value: Value, wanted: TensorType, name: str) -> Value:
        """The value in a layout, for the op called `name` that the builder is about to make."""
        source = self._nearest(value, wanted)
        if not route(source.type, wanted):
            return source
        if varies(wanted) and not varies(source.type) and not covers(source.type.stages, wanted.stages):
            # It travels once, ahead: within a micro-batch, a stage cannot wait for a later one.
            once = wanted.with_dims(without_microbatches(wanted.dims))
            source = self.get(value, once, name)
        builder, producer = self._builder, source.producer
        state = builder.location, builder.is_backward, builder.stages
        cause = NeedsAllMicrobatches(builder.location, name) if _crosses_microbatches(source.type, wanted) else None
        builder.stages = wanted.stages
        if producer is not None and source.type.partials - wanted.partials:
            builder.location = producer.location
        if producer is not None and not covers(source.type.stages, wanted.stages):
            # A forward value travels with the forward pass, even if only backward reads it.
            builder.is_backward = producer.is_backward
        op = builder.create("dist.reshard", [source], {"to": wanted.on(None)})
        builder.location, builder.is_backward, builder.stages = state
        self.record(op, cause)
        self._versions.setdefault(value, [value]).append(op.result)
        return op.result

    def in_layout(self, value: Value, layout: Layout, name: str) -> Value:
        """A version that stands for the value from now on. The one that it came from stays at hand."""
        version = self.get(value, value.type.with_dims(layout), name)
        if version is not value:
            self._versions[version] = [version, value]
        return version

    def record(self, op: Op, cause: NeedsAllMicrobatches | None = None) -> None:
        cause = cause or next((self._late[operand] for operand in op.operands if operand in self._late), None)
        if cause is not None:
            if any(varies(result.type) for result in op.results):
                raise cause
            self._late.update(dict.fromkeys(op.results, cause))

    def _nearest(self, value: Value, wanted: TensorType) -> Value:
        if value not in self._versions:
            return value
        usable = [each for each in self._versions[value] if each.type.partials >= wanted.partials]
        return min(
            usable,
            key=lambda each: (
                varies(wanted) and (each in self._late or varies(value.type) != varies(each.type)),
                traffic(each.type, wanted),
                len(route(each.type, wanted)),
            ),
        )


def _crosses_microbatches(source: TensorType, target: TensorType) -> bool:
    return any(hop.communicates and hop.axis == MICROBATCH_AXIS for hop in route(source, target))
