"""Making backward compute forward values again, in place of keeping them."""

from __future__ import annotations

from collections.abc import Mapping

from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value


def replay_in_backward(function: Function, regions: Mapping[Op, int]) -> None:
    """`regions` numbers the forward ops that may run again. What one region takes from another is kept.

    Each op is copied once, just ahead of the first backward op that needs it.
    """
    kept = {
        operand
        for op, region in regions.items()
        for operand in op.operands
        if operand.producer and regions.get(operand.producer, region) != region
    }
    copies: dict[Value, Value] = {}

    def is_missing(value: Value) -> bool:
        return value.producer in regions and value not in kept and value not in copies

    for user in (op for op in function.ops if op.is_backward):
        needed: set[Op] = set()
        pending = list(user.operands)
        while pending:
            if is_missing(value := pending.pop()) and value.producer and value.producer not in needed:
                needed.add(value.producer)
                pending += value.producer.operands
        for op in sorted(needed, key=lambda op: op.order):
            builder = Builder.before(user).like(op)
            builder.is_backward = True
            made = builder.create(op.definition, [copies.get(each, each) for each in op.operands], op.attrs)
            copies.update((old, new) for old, new in zip(op.results, made.results) if old not in kept)
        for index, operand in enumerate(user.operands):
            if operand in copies:
                user.set_operand(index, copies[operand])
