"""Declaring sharding rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

from apir.dialect.ruled import forget_signatures
from apir.dialect.schema import Schema
from apir.dialect.signature import Shape, Signature, Spec, parse_signature
from apir.dialect.torch_internals import OpOverload, OpOverloadPacket, schema_of
from apir.errors import Error
from apir.ir.types import REDUCTIONS, TensorType

each = "each"
"""`linear=each`: linear in every operand while the others stay fixed, as a product is."""

Strides = Literal["any", "unit_last", "contiguous"]


class Call:
    """What a rule may look at: the op's arguments by name, tensors as their types, and the shapes of its results."""

    def __init__(self, schema: Schema, arguments: Mapping[str, Any], results: Sequence[Shape | None]) -> None:
        self.arguments, self.results = arguments, results
        self.slots: list[tuple[str, Shape | None]] = []
        """One entry for each tensor that a rule describes: the argument's name, and None where it is no tensor."""
        for argument in schema.arguments:
            given = arguments[argument.name]
            items = {"tensor": [given], "list": given or [], "other": []}[argument.kind]
            self.slots += [(argument.name, item.shape if isinstance(item, TensorType) else None) for item in items]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def shapes(self) -> list[Shape | None]:
        return [shape for _, shape in self.slots]


SpecSource = str | Spec | Callable[[Call], str | Spec | None]


@dataclass(frozen=True)
class Rule:
    spec: SpecSource
    linear: tuple[str, ...]
    reduction: str
    when_split: Mapping[str, Callable[..., Any]]
    strides: Strides
    is_product: bool

    def spec_for(self, call: Call) -> Spec | None:
        spec = self.spec(call) if callable(self.spec) else self.spec
        return Spec(spec) if isinstance(spec, str) else spec

    def signature(self, call: Call) -> Signature | None:
        """None if the rule does not cover this call."""
        if (spec := self.spec_for(call)) is None:
            return None
        parsed = parse_signature(spec, call.shapes, call.results)
        expanded = frozenset(label for label in parsed.sizes if self.expansion(label))
        return replace(parsed, expanded=expanded, linear=self._linear_groups(call), reduction=self.reduction)

    def expansion(self, label: str) -> Callable[..., Any] | None:
        """`when_split={"r": f}` also covers the labels r0, r1 and so on."""
        return self.when_split.get(label) or self.when_split.get(label.rstrip("0123456789"))

    def _linear_groups(self, call: Call) -> tuple[tuple[int, ...], ...]:
        names = [name for name, shape in call.slots if shape is not None]
        if each in self.linear:
            return tuple((index,) for index in range(len(names)))
        groups = [group.split("+") for group in self.linear]
        return tuple(
            tuple(index for index, name in enumerate(names) if name in group)
            for group in groups
            if set(group) <= set(names)
        )


RULES: dict[OpOverload, Rule] = {}


def rule(
    op: Any,
    spec: SpecSource,
    *,
    linear: str | Sequence[str] = (),
    reduction: str = "sum",
    when_split: Mapping[str, Callable[..., Any]] | None = None,
    strides: Strides = "contiguous",
    is_product: bool = False,
) -> None:
    """Declare how an op, or each op of a list, may be split.

    spec:        the labels of each tensor argument and result, as in `"m k, k n -> m n"`, or a function of the `Call`
                 that returns them. Splitting a label that a result lacks makes that result partial.
    linear:      `each`, or the arguments that partial sums pass through; `"self+other"` means both together.
    reduction:   what combines partial results: sum, max or min.
    when_split:  for a label, a function with the op's arguments, in other ops, to run when that label is split.
    strides:     what the kernel reads rightly: "any" strides, those whose last is 1 ("unit_last"), or only
                 "contiguous" operands. Other operands are made contiguous first.
    is_product:  the op's work grows with the product of all its labels, as that of a matrix product does.
    """
    if reduction not in REDUCTIONS:
        raise Error(f"reduction={reduction!r}: choose from {', '.join(REDUCTIONS)}")
    if strides not in get_args(Strides):
        raise Error(f"strides={strides!r}: choose from {', '.join(get_args(Strides))}")
    if isinstance(spec, str) and spec.count("->") != 1:
        raise Error(f"the rule {spec!r} needs one '->'")
    groups = (linear,) if isinstance(linear, str) else tuple(linear)
    declared = Rule(spec, groups, reduction, dict(when_split or {}), strides, is_product)
    RULES.update(dict.fromkeys(overloads(op), declared))
    forget_signatures()


def overloads(op: Any) -> Iterable[OpOverload]:
    """The overloads that a user means by an op, a name, a `torch.library.custom_op` or a list of them."""
    if isinstance(op, list | tuple):
        return [overload for item in op for overload in overloads(item)]
    if isinstance(op, torch.library.CustomOpDef):
        op = op._opoverload
    if isinstance(op, str):
        op = find_op(op.replace("::", ".")) or op
    if isinstance(op, OpOverload):
        return [op]
    if isinstance(op, OpOverloadPacket):
        return [overload for name in op.overloads() if _is_tensor_op(overload := getattr(op, name))]
    raise Error(f"{op!r} is not a PyTorch op; give one such as torch.ops.aten.mm or a torch.library.custom_op")


def find_op(name: str) -> OpOverload | OpOverloadPacket | None:
    """`aten.add` or `aten.add.Tensor`."""
    namespace, *path = name.split(".")
    if not 1 <= len(path) <= 2 or not namespace.isidentifier() or namespace.startswith("_"):
        return None
    packet = getattr(getattr(torch.ops, namespace), path[0], None)
    if not isinstance(packet, OpOverloadPacket):
        return None
    return packet if len(path) == 1 else getattr(packet, path[1]) if path[1] in packet.overloads() else None


def _is_tensor_op(op: OpOverload) -> bool:
    schema = schema_of(op)
    has_out = any(argument.is_out for argument in schema.arguments)
    return not has_out and any("Tensor" in str(result.type) for result in schema.returns)
