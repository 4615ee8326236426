"""Seeing through regions, for the analyses that follow values from op to op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from apir.dialect.control import Control
from apir.dialect.ruled import RuledOp
from apir.dialect.signature import Signature, Spec, parse_signature
from apir.ir.definition import Attrs, Types
from apir.ir.graph import Op, Value


class _Same(RuledOp):
    name = full_name = "link"

    def describe(self, operands: Types, attrs: Attrs, device: str) -> tuple[Signature, Types]:
        shapes = [operands[0].shape]
        return parse_signature(Spec("... -> ..."), shapes, shapes), operands


_SAME = _Same()


class Link(Op):
    """Says that a value on one side of a region's edge becomes one on the other. It is in no function's list of ops."""

    __slots__ = ()

    def __init__(self, op: Op, source: Value, target: Value) -> None:
        super().__init__(_SAME, (), {}, (), op.location, op.is_backward, op.stages)
        self.operands, self.results, self.function, self.order = (source,), (target,), op.function, op.order


def opened(ops: Iterable[Op]) -> Iterator[Op]:
    """The ops, with those of their regions in the place of each control op, between links."""
    for op in ops:
        if not isinstance(op.definition, Control):
            yield op
            continue
        wires = op.definition.wires(op.attrs, len(op.operands))
        for _, region, takes, gives in wires:
            yield from (Link(op, op.operands[index], arg) for index, arg in zip(takes, region.args))
            yield from opened(region.ops)
            yield from (Link(op, result, op.results[index]) for index, result in zip(gives, region.results))
        for wire in wires:
            yield from (Link(op, op.results[i], wire.region.args[i]) for i in range(op.attrs.get("carried", 0)))
