"""Which tangents a call brings, and which values of a stage's or a rank's function are absent without the others.

The attribute `tangents` of an argument, a result or an op lists the entry function's tangents that it stems from.
"""

from __future__ import annotations

from collections.abc import Set

from apir.ir.definition import Attrs
from apir.ir.interface import Role
from apir.ir.module import Module


def all_tangents(module: Module) -> frozenset[int]:
    """By their numbers among the entry function's arguments."""
    return frozenset(index for index, arg in enumerate(module.entry.args) if arg.attrs.get("role") == Role.TANGENT)


def training_tangents(module: Module) -> frozenset[int]:
    """Those that a training step brings: that of the loss if there is one, and otherwise all."""
    tangents = all_tangents(module)
    return frozenset(index for index in tangents if module.entry.args[index].type.numel == 1) or tangents


def is_absent(attrs: Attrs, present: Set[int]) -> bool:
    """Whether an argument, a result or a received value stems from absent tangents alone."""
    return "tangents" in attrs and present.isdisjoint(attrs["tangents"])
