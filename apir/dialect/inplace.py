"""Ops that write over an operand, and the rule that keeps them safe.

The attribute `overwrites` lists such operands by number. `kernel.inplace`, `kernel.update` and the all-reduces take it.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import ClassVar, NamedTuple

from apir.dialect.base import NativeOp
from apir.errors import Error
from apir.ir.definition import Attrs, OpDef, Site, Types, lookup
from apir.ir.graph import Op, Value
from apir.ir.mesh import MICROBATCH_AXIS
from apir.ir.traits import Trait, trait_set
from apir.ir.types import TensorType


class OutVariant(NamedTuple):
    """A function that computes an op into a given tensor. It takes operands by position and attributes by name."""

    function: str
    """As generated code names it."""
    writable: tuple[int, ...] = (0,)
    """The operands that may also be that tensor."""
    keyword: str = "out"


OUT_VARIANTS = {
    **{
        f"aten.{name}.{overload}": OutVariant(f"torch.{name}", (0, 1))
        for name in ("add", "sub", "mul", "div")
        for overload in ("Tensor", "Scalar")
    },
    **{f"aten.{name}": OutVariant(f"torch.{name}") for name in ("neg", "exp", "tanh", "sigmoid")},
    **{f"aten.{name}": OutVariant(f"torch.ops.aten.{name}.out") for name in ("silu", "gelu")},
    **{
        f"aten.{name}_backward": OutVariant(f"torch.ops.aten.{name}_backward.grad_input", (0, 1), "grad_input")
        for name in ("silu", "tanh", "sigmoid", "threshold")
    },
    "aten.addcmul": OutVariant("torch.addcmul", (0, 1, 2)),
    "aten._log_softmax": OutVariant("fused.log_softmax"),
    "kernel.add_matmul": OutVariant("fused.add_matmul"),
    "kernel.add_rows": OutVariant("fused.add_rows"),
}
UPDATES = ("aten.index_copy", "aten.index_put", "aten.slice_scatter", "aten.select_scatter")
"""They replace part of their first operand. `kernels/updates.py` has a function for each."""


class InPlace(NativeOp):
    """The op named by `op`, with its own operands and attributes. Its result takes the buffer of one operand."""

    name = "kernel.inplace"
    traits = trait_set([Trait.FRESH])
    variants: ClassVar[Collection[str]] = OUT_VARIANTS

    @classmethod
    def inner(cls, attrs: Attrs) -> tuple[OpDef, Attrs]:
        if attrs.get("op") not in cls.variants:
            raise Error(f"its attribute 'op' must be one of {', '.join(cls.variants)}")
        definition = next(each for each in lookup(attrs["op"]) if each.full_name == attrs["op"])
        return definition, {name: value for name, value in attrs.items() if name not in ("op", "overwrites")}

    def infer_meta(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        definition, inner_attrs = self.inner(attrs)
        (result,) = definition.infer_meta(operands, inner_attrs, site)
        choices = [(index,) for index in writable_operands(definition, operands, inner_attrs, result)]
        if attrs.get("overwrites") not in choices:
            raise Error(f"{definition} can only overwrite one of the operands {[index for (index,) in choices]}")
        return (result,)

    def verify(self, op: Op) -> None:
        verify_overwrites(op)


class Update(InPlace):
    """The op named by `op`, written into its first operand, which is an argument of the call."""

    name = "kernel.update"
    traits = trait_set([])
    variants = UPDATES

    def infer_meta(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        definition, inner_attrs = self.inner(attrs)
        if attrs.get("overwrites") != (0,):
            raise Error(f"{definition} can only overwrite its first operand")
        return definition.infer_meta(operands, inner_attrs, site)

    def verify(self, op: Op) -> None:
        if reason := why_not_update(*self.inner(op.attrs), op.operands[0]):
            raise Error(f"it overwrites operand 0, but {reason}")


def why_not_update(definition: OpDef, attrs: Attrs, old: Value) -> str | None:
    """None if the op may write into `old`, and a second time to no effect, as ranks that share a replica do."""
    if definition.full_name not in UPDATES or attrs.get("accumulate"):
        return "the op does not just replace elements"
    if old.producer is not None:
        return "that is no argument"
    return "something else reads that argument" if len(old.uses) > 1 else None


def writable_operands(definition: OpDef, operands: Types, attrs: Attrs, result: TensorType) -> list[int]:
    """Those that the op's kernel can write its result over, if nothing else needs them."""
    variant = OUT_VARIANTS.get(definition.full_name)
    if variant is None or "self" in attrs:
        return []
    return [index for index, operand in enumerate(operands) if index in variant.writable and same_type(operand, result)]


def same_type(one: TensorType, other: TensorType) -> bool:
    """For all values of dynamic sizes. `==` alone would answer for the present ones, and add a guard."""
    return hash(one) == hash(other) and one == other


def verify_overwrites(op: Op) -> None:
    for index in op.attrs.get("overwrites", ()):
        if type(index) is not int or index not in range(len(op.operands)):
            raise Error(f"it has no operand {index!r} to overwrite")
        if reason := why_not_overwrite(op, index):
            raise Error(f"it overwrites operand {index}, but {reason}")


def why_not_overwrite(op: Op, index: int) -> str | None:
    """None if the function allocated the operand's buffer, and nothing will read it after the op.

    Only ops with the trait `fresh` are trusted to allocate their results and to let go of their operands.
    """
    if _holds_operands(op):
        return "a sum over micro-batches keeps its terms"
    base = op.operands[index]
    while (view := base.producer_with(Trait.RESHAPE, Trait.TRANSPOSE)) is not None:
        base = view.operands[0]
    if base.producer_with(Trait.FRESH) is None and not _is_received_alone(base):
        # Any other view would keep more memory alive than it shows, or show one element twice.
        return "that is not the whole of a buffer that this function allocates"
    return _conflict(op, base)


def _is_received_alone(value: Value) -> bool:
    """Whether it is the result of an asynchronous collective, with a bucket to itself, that the runtime lets go."""
    if (wait := value.producer) is None or wait.name != "dist.wait" or (start := wait.operands[0].producer) is None:
        return False
    return len(wait.results) == len(start.results) == 1 and "keep" not in start.attrs


def _conflict(op: Op, base: Value) -> str | None:
    aliases, own_reads = [base], 0
    for alias in aliases:
        for user in alias.uses:
            if user is op:
                own_reads += 1
            elif user.function is not None and user is user.function.terminator:
                return "the function returns that buffer"
            elif user.order > op.order:
                return f"{user.name} reads that buffer afterwards"
            elif user.has_trait(Trait.VIEW) and len(user.operands) == 1:
                aliases += user.results
            elif not user.has_trait(Trait.FRESH) or _holds_operands(user):
                return f"{user.name} may still refer to that buffer"
    return "another of its operands shares that buffer" if own_reads > 1 else None


def _holds_operands(op: Op) -> bool:
    return op.has_trait(Trait.COLLECTIVE) and op.attrs["axis"].name == MICROBATCH_AXIS
