"""Which values of a stage's or a rank's function are gradients, and which of those are absent in a call.

The attribute `tangents` of an argument, a result or an op lists the entry function's tangents that it stems from.
"""

from __future__ import annotations

from collections.abc import Set

from apir.ir.definition import Attrs
from apir.ir.graph import Function, Op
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


def gradient_ops(function: Function) -> list[Op]:
    """The ops that depend on a tangent. Forward ops that backward recomputes are not among them."""
    gradients = {arg for arg in function.args if "tangents" in arg.attrs}
    found = []
    for op in function.ops:
        if "tangents" in op.attrs or not gradients.isdisjoint(op.operands):
            gradients.update(op.results)
            found.append(op)
    return found
