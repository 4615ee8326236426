"""Checks of values that no kernel of the program would make, as results that count the invalid elements."""

from __future__ import annotations

from typing import Any, NamedTuple

from apir.dialect.checks import Condition
from apir.frontend.refusal import Refusal
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value
from apir.ir.location import Location
from apir.ir.module import Role

_DATA_FREE = ("aten.new_", "aten.empty_like", "aten.zeros_like", "aten.ones_like", "aten.full_like")


class Check(NamedTuple):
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


def lost_checks(checks: list[Check], results: list[Value]) -> list[Check]:
    """Those whose kernels do not run, if only these results are wanted."""
    live, pending = set[Op](), list(results) if checks else []
    while pending:
        if (op := pending.pop().producer) is not None and op not in live:
            live.add(op)
            pending += () if op.name.startswith(_DATA_FREE) else op.operands
    lost = [check for check in checks if not any(result.producer in live for result in check.results)]
    # Backward indexes with what forward has checked, and a gradient that nobody asks for is never computed.
    return [check for check in lost if not (check.is_backward and check.results)]


def add_flags(function: Function, checks: list[Check]) -> None:
    for check in lost_checks(checks, list(function.results)):
        if check.is_backward:
            raise Refusal(f"cannot capture the model at {check.location}: it checks a tensor's values in backward")
        # Where the model makes it, so that it keeps no operand alive.
        builder = Builder.after(check.follows) if check.follows else Builder(function, next(iter(function.ops), None))
        builder.location = check.location
        attrs = {"role": Role.CHECK, "line": str(check.location)} | ({"async": True} if check.is_async else {})
        for mask in check.condition(builder.aten, check.named):
            function.add_result(builder.aten.sum(builder.aten.logical_not(_unreduced(mask))), attrs)


def _unreduced(mask: Value) -> Value:
    """`all` would have the ranks combine their answers."""
    while (op := mask.producer) is not None and op.name in ("aten.all", "aten._is_all_true"):
        mask = op.operands[0]
    return mask
