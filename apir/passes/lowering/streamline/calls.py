"""Ops that stand for a call of a Python function."""

from __future__ import annotations

from dataclasses import dataclass

from apir.ir.definition import OpDef
from apir.ir.types import TensorType

ROWS_KEPT = 0.25
"""Over micro-batches, `sums.Rows` wait as they are until they would fill this share of their table."""


@dataclass(frozen=True, repr=False)
class PythonCall(OpDef):
    """Operands are passed by position, and attributes by name. The result is in new memory, or in that of `target`."""

    function: str
    """As generated code names it."""
    writable: tuple[int, ...] = ()
    """The operands that the result can be written over."""
    keyword: str = "out"
    target: int | None = None
    """The operand that is passed once more, as `keyword`."""
    keeps_operands: bool = False

    name = full_name = "python.call"


def are_alike(one: TensorType, other: TensorType) -> bool:
    """Hashes go first: comparing a symbolic size with a number would add a condition to a finished program."""
    return hash(one) == hash(other) and one == other
