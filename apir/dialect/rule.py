"""Declaring sharding rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from string import digits
from typing import Any, Literal, get_args

from apir.dialect.base import forget_signatures
from apir.dialect.schema import OWN_NAMESPACES, Schema, overloads
from apir.dialect.signature import Shape, Signature, Spec, parse_signature
from apir.dialect.torch_internals import OpOverload, schema_of
from apir.errors import Error
from apir.ir.traits import CUSTOM_OP_TRAITS, Trait, trait_set
from apir.ir.types import REDUCTIONS, TensorType

each = "each"
"""`linear=each`: linear in every operand while the others stay fixed, as a matmul is."""

_TENSOR = re.compile(r"(?:[\w\s]|\.\.\.|\([\w\s+]+\))*")
Strides = Literal["any", "unit_last", "contiguous"]


class RuleCall:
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
        if name not in self.arguments:
            raise Error(f"its rule reads the argument {name!r}, but it has {', '.join(self.arguments)}")
        return self.arguments[name]

    @property
    def shapes(self) -> list[Shape | None]:
        return [shape for _, shape in self.slots]


SpecSource = str | Spec | Callable[[RuleCall], str | Spec | None]


@dataclass(frozen=True)
class Rule:
    spec: SpecSource
    linear: tuple[str, ...]
    reduction: str
    when_split: Mapping[str, Callable[..., Any]]
    strides: Strides
    traits: tuple[Trait, ...]

    def spec_for(self, call: RuleCall) -> Spec | None:
        spec = self.spec(call) if callable(self.spec) else self.spec
        if not isinstance(spec, str | Spec | None):
            raise Error(f"its rule's function returned {spec!r}, and not a text, an apir.Spec or None")
        return Spec(spec) if isinstance(spec, str) else spec

    def signature(self, call: RuleCall) -> Signature | None:
        """None if the rule does not cover this call."""
        if (spec := self.spec_for(call)) is None:
            return None
        if unknown := set(spec.local) - set(call.arguments):
            raise Error(f"its rule's `local` names {min(unknown)!r}, but it has {', '.join(call.arguments)}")
        parsed = parse_signature(spec, call.shapes, call.results)
        items = (item for each in spec.local.values() for item in ([each] if isinstance(each, str) else each))
        written = " ".join(item for item in items if isinstance(item, str))
        if unknown := set(re.findall(r"[^\W\d]\w*", written)) - set(parsed.sizes):
            raise Error(f"its rule's `local` uses {min(unknown)!r}, which is no label of {spec.text!r}")
        expanded = frozenset(label for label in parsed.sizes if self.expansion(label))
        linear, contracts = self._linear_groups(call), Trait.CONTRACTION in self.traits
        return replace(parsed, expanded=expanded, linear=linear, reduction=self.reduction, is_contraction=contracts)

    def expansion(self, label: str) -> Callable[..., Any] | None:
        """`when_split={"r": f}` also covers the labels r0, r1 and so on."""
        return self.when_split.get(label) or self.when_split.get(label.rstrip(digits))

    def misfit(self, op: OpOverload) -> str | None:
        """Why no call of the op can have this rule, as far as its schema tells."""
        schema = schema_of(op)
        if schema.is_mutable:
            return "it writes to an operand; give the rule to an op that returns its results"
        if op.namespace not in OWN_NAMESPACES and (reserved := set(self.traits) - set(CUSTOM_OP_TRAITS)):
            return f"only built-in ops have the trait '{min(reserved)}'; choose from {', '.join(CUSTOM_OP_TRAITS)}"
        aliases = Trait.VIEW in self.traits or any(result.alias_info for result in schema.returns)
        if aliases and Trait.FRESH in self.traits:
            return "a result may share memory with an operand, so it cannot have the trait 'fresh'"
        tensors = {argument.name: argument.kind for argument in Schema(op).arguments if argument.kind != "other"}
        numbers = {argument.name for argument in Schema(op).arguments}
        for name in (name for group in self.linear if group != each for name in group.split("+")):
            if name not in tensors and not (name in numbers and any(f"+{name}" in group for group in self.linear)):
                return f"linear names {name!r}, but its tensor arguments are {', '.join(tensors)}"
        if callable(self.spec):
            return None
        text = self.spec if isinstance(self.spec, str) else self.spec.text
        operands, results = _labels(text)
        if "list" not in tensors.values() and len(operands) != max(len(tensors), 1):
            return f"{text!r} describes {len(operands)} tensor arguments, but it has {len(tensors)}"
        if all("List" not in str(result.type) for result in schema.returns) and len(results) != len(schema.returns):
            return f"{text!r} describes {len(results)} results, but it has {len(schema.returns)}"
        used = {name for tensor in operands + results for label in tensor for name in (label, label.rstrip(digits))}
        if unknown := set(self.when_split) - used:
            return f"when_split names {min(unknown)!r}, which is no label of {text!r}"
        return None

    def _linear_groups(self, call: RuleCall) -> tuple[tuple[int, ...], ...]:
        names = [name for name, shape in call.slots if shape is not None]
        if each in self.linear:
            return tuple((index,) for index in range(len(names)))
        groups = [group.split("+") for group in self.linear]
        return tuple(
            tuple(index for index, name in enumerate(names) if name in group)
            for group in groups
            if all(name in names or _is_zero(call.arguments.get(name)) for name in group)
        )


def _is_zero(argument: Any) -> bool:
    return type(argument) in (int, float) and argument == 0


def _labels(text: str) -> list[list[list[str]]]:
    """The labels of each tensor, on each side of the arrow."""
    if text.count("->") != 1:
        raise Error(f"the rule {text!r} needs one '->'")
    sides = [side.split(",") for side in text.split("->")]
    for tensor in sides[0] + sides[1]:
        if not _TENSOR.fullmatch(tensor) or tensor.count("...") > 1:
            raise Error(f"cannot read {tensor.strip()!r} in a rule: a dimension is a label, _, (a b), (a+b) or one ...")
    return [[re.findall(r"\w+", tensor) for tensor in side] for side in sides]


RULES: dict[OpOverload, Rule] = {}
TRAITS: dict[OpOverload, frozenset[Trait]] = {}
"""Those that an op has whatever its rule is, or without one."""
_WAITING: dict[str, Callable[[OpOverload], None]] = {}


def add_traits(op: Any, *traits: Trait) -> None:
    """For traits that only some of a rule's ops have, and for ops without a rule."""
    for overload in overloads(op):
        TRAITS[overload] = TRAITS.get(overload, frozenset()) | trait_set(traits)


def rule(
    op: Any,
    spec: SpecSource,
    *,
    linear: str | Sequence[str] = (),
    reduction: str = "sum",
    when_split: Mapping[str, Callable[..., Any]] | None = None,
    strides: Strides = "contiguous",
    traits: str | Sequence[str] = (),
    is_product: bool = False,
) -> None:
    """Declare how an op, or each op of a list, may be split.

    spec:        the labels of each tensor argument and result, as in `"m k, k n -> m n"`, or a function of the call
                 that returns them. Splitting a label that a result lacks makes that result partial.
    linear:      `each`, or the arguments that partial sums pass through; `"self+other"` means both together.
                 A number after the `+` must be 0 in the call.
    reduction:   what combines partial results: sum, max or min.
    when_split:  for a label, a function with the op's arguments, in other ops, to run when that label is split.
    strides:     what the kernel reads rightly: "any" strides, those whose last is 1 ("unit_last"), or only
                 "contiguous" operands. Other operands are made contiguous first.
    traits:      what passes may assume of the op: one or more of `apir.Trait`, or their names.
    is_product:  the same as the trait "contraction": the op's work grows with the product of all its labels.
    """
    if reduction not in REDUCTIONS:
        raise Error(f"reduction={reduction!r}: choose from {', '.join(REDUCTIONS)}")
    if strides not in get_args(Strides):
        raise Error(f"strides={strides!r}: choose from {', '.join(get_args(Strides))}")
    if not (isinstance(spec, str | Spec) or callable(spec)):
        raise Error(f"a rule is a text such as 'm k, k n -> m n', or a function that returns one; got {spec!r}")
    groups = tuple(linear) if isinstance(linear, list | tuple) else (linear,)
    if not all(isinstance(group, str) for group in groups):
        raise Error(f"linear={linear!r}: give apir.each, or the names of tensor arguments")
    if not isinstance(when_split or {}, Mapping) or not all(map(callable, (when_split or {}).values())):
        raise Error(f"when_split={when_split!r}: give a dict from labels to functions")
    names = tuple(str(group).replace(" ", "") for group in groups)
    all_traits = trait_set(traits) | ({Trait.CONTRACTION} if is_product else set())
    declared = Rule(spec, names, reduction, dict(when_split or {}), strides, tuple(sorted(all_traits)))
    RULES.update(dict.fromkeys(_fitting(op, declared), declared))
    forget_signatures()


def rule_when_defined(name: str, spec: SpecSource, **options: Any) -> None:
    """For an op of a package that may not be imported yet, by its full name. A rule of the user's goes first."""
    _WAITING[name] = partial(rule, spec=spec, **options)


def declare_waiting_rule(op: OpOverload) -> None:
    if op not in RULES and (declare := _WAITING.get(str(op))):
        declare(op)


def _fitting(op: Any, declared: Rule) -> list[OpOverload]:
    """An op named without an overload means those of its overloads that the rule can describe."""
    if isinstance(op, list | tuple):
        return [overload for item in op for overload in _fitting(item, declared)]
    misfits = {overload: declared.misfit(overload) for overload in overloads(op)}
    if all(misfits.values()):
        first, reason = next(iter(misfits.items()), (op, "it returns no tensor"))
        raise Error(f"the rule does not fit {first}: {reason}")
    return [overload for overload, misfit in misfits.items() if not misfit]
