"""When each op runs: once before the micro-batches, for each of them, or once after them."""

from __future__ import annotations

from apir.dialect.collectives import AllReduceStart
from apir.errors import Error
from apir.ir.graph import Function, Op, Value
from apir.passes.versions import varies


def direction(op: Op) -> str:
    return "backward" if op.is_backward else "forward"


class Phases:
    def __init__(self, function: Function, microbatches: int) -> None:
        self.of: dict[Op, str] = {}
        self.backward_needs_totals = False
        """Whether backward can begin only when forward is over for every micro-batch."""
        self._late: dict[Value, str] = {}
        for op in function.ops:
            self.of[op] = direction(op) + (self._suffix(op) if microbatches > 1 else "")

    def _suffix(self, op: Op) -> str:
        waits_for = {self._late.get(operand) for operand in op.operands}
        repeats = any(varies(value.type) for value in (*op.operands, *op.results))
        is_total = repeats and bool(op.results) and not any(varies(result.type) for result in op.results)
        if is_total or direction(op) in waits_for:
            self._late.update(dict.fromkeys(op.results, direction(op)))
        if direction(op) in waits_for:
            if repeats:
                raise Error(f"{op.name} at {op.location} runs for each micro-batch, but needs a value from all of them")
            return "" if self._starts_with_last_microbatch(op) else "_finish"
        self.backward_needs_totals |= op.is_backward and "forward" in waits_for
        return "" if repeats else "_setup"

    def _starts_with_last_microbatch(self, op: Op) -> bool:
        """A bucket of gradients need not wait for the rest of the last backward pass."""
        phases = {self.of.get(operand.producer) for operand in op.operands if operand.producer}
        return isinstance(op.definition, AllReduceStart) and phases <= {"backward", "backward_setup"}
