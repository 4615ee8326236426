"""PyTorch's ops as ops of the IR. Their schemas and fake kernels say all but how they shard, which is in the rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from itertools import compress
from typing import Any, NamedTuple

import torch

from apir.dialect.base import RuledOp, replicated_types, without_layout
from apir.dialect.rule import RULES, TRAITS, Rule, RuleCall, declare_waiting_rule
from apir.dialect.schema import Schema, find_op, overloads
from apir.dialect.signature import Signature, replicated
from apir.dialect.torch_internals import OpOverload, TorchDispatchMode, is_composite, schema_of, shapes_only
from apir.dialect.torch_sizes import bridge_for, from_torch, to_torch
from apir.errors import Error, LimitError, RuleMistake
from apir.ir.definition import Attrs, OpDef, Types, attrs_key, lookup, register_resolver
from apir.ir.graph import Value
from apir.ir.sizes import hint
from apir.ir.traits import Trait
from apir.ir.types import TensorType

# Ops of the IR compute tensors from tensors, and touch nothing else.
_IMPURE_NAMESPACES = (
    "c10d", "c10d_functional", "symm_mem", "debugprims", "prim", "profiler", "inductor", "inductor_prims",
)  # fmt: skip
_IMPURE_OPS = ("aten.from_file",)

TRUE_DTYPES: dict[OpOverload, Callable[[Mapping[str, Any]], Mapping[int, torch.dtype]]] = {}
"""For fake kernels that disagree with the real ones: from the arguments by name, the dtypes of results by number."""

ANY_ACCELERATOR = "gpu"
"""The device of a function that is captured on a CPU, and only costed for a GPU. Its ops keep the CPU's types."""


class Returned(NamedTuple):
    """What a kernel returns. Those of its items that are tensors are the op's results."""

    items: tuple[TensorType | None, ...]
    is_sequence: bool

    @property
    def types(self) -> Types:
        return tuple(filter(None, self.items))

    def results_in(self, returned: Any) -> list[Any]:
        """Picks the op's results from what a real call returned."""
        return list(compress(returned if self.is_sequence else [returned], self.items))


class AtenOp(RuledOp):
    def __init__(self, op: OpOverload) -> None:
        self.op, self.schema = op, Schema(op)
        self.full_name = str(op).removesuffix(".default")
        self.name = ".".join(self.full_name.split(".")[:2])
        self._schema_traits = frozenset([Trait.VIEW] if op.is_view else [])
        # An op that is random only with dropout becomes an `rng.call` when it has any.
        if self.is_random({}) and self.parameters.keys().isdisjoint(("dropout_p", "train", "training")):
            self._schema_traits |= {Trait.RANDOM}

    @property
    def traits(self) -> frozenset[Trait]:  # type: ignore[override]
        rule = self.rule
        return self._schema_traits.union(TRAITS.get(self.op, ()), rule.traits if rule else ())

    @property
    def rule(self) -> Rule | None:
        return RULES.get(self.op)

    @property
    def may_alias(self) -> bool:
        """Whether a result may share memory with the first operand."""
        return Trait.VIEW in self.traits

    def bind(self, args: Sequence[Any], kwargs: Attrs) -> tuple[list[Any], Attrs]:
        return self.schema.bind(args, kwargs, lambda item: isinstance(item, Value | torch.Tensor))

    def arguments(self, operands: Sequence[Any], attrs: Attrs) -> dict[str, Any]:
        return self.schema.unbind(operands, without_layout(attrs), defaults=True)

    @property
    def parameters(self) -> Attrs:
        return {argument.name: argument.default for argument in self.schema.arguments}

    def uses_generator(self, operands: Sequence[Any], attrs: Attrs) -> bool:
        return self.is_random(self.arguments(operands, attrs))

    def is_random(self, named: Attrs) -> bool:
        """PyTorch also tags the ops that are random only with dropout, and their backward ops, which draw nothing."""
        if torch.Tag.nondeterministic_seeded not in self.op.tags or "backward" in self.name:
            return False
        given = {**self.parameters, **named}
        return given.get("dropout_p") != 0 and given.get("train") is not False and given.get("training") is not False

    def returned(self, operands: Types, attrs: Attrs, device: str) -> Returned:
        key = attrs_key(without_layout(attrs))
        device = "cpu" if device == ANY_ACCELERATOR else device
        return _run_on_shapes(self, replicated_types(operands), key, device, torch.get_default_dtype())

    def call(self, operands: Types, attrs: Attrs, device: str) -> RuleCall:
        arguments, returned = self.arguments(operands, attrs), self.returned(operands, attrs, device)
        return RuleCall(self.schema, arguments, [item.shape if item else None for item in returned.items])

    def has_rule(self, operands: Types, attrs: Attrs, device: str) -> bool:
        return self.rule is not None and self.rule.spec_for(self.call(operands, attrs, device)) is not None

    def describe(self, operands: Types, attrs: Attrs, device: str) -> tuple[Signature, Types]:
        results = self.returned(operands, attrs, device).types
        try:
            signature = self.rule and self.rule.signature(self.call(operands, attrs, device))
        except Error as error:
            raise RuleMistake(str(error)) from error.__cause__
        return signature or replicated([t.shape for t in operands], [t.shape for t in results]), results


@cache
def aten_op(op: OpOverload) -> AtenOp:
    declare_waiting_rule(op)
    return AtenOp(op)


def wrapped_call(attrs: Attrs, wrappers_own: Sequence[str]) -> tuple[AtenOp, Attrs]:
    """The op that the attribute `op` names, and those attributes that are meant for it."""
    definition = lookup(str(attrs.get("op")))[0]
    if not isinstance(definition, AtenOp):
        raise Error(f"{definition} is not an op of PyTorch")
    return definition, {name: value for name, value in attrs.items() if name not in wrappers_own}


@lru_cache(maxsize=2**14)
def _run_on_shapes(definition: AtenOp, operands: Types, key: tuple[Any, ...], device: str, _: torch.dtype) -> Returned:
    if schema_of(definition.op).is_mutable:
        raise Error("it writes to an operand, and ops of the IR have no side effects")
    with shapes_only(bridge_for((*(operand.shape for operand in operands), key))):
        try:
            tensors = [torch.empty(to_torch(each.shape), dtype=each.dtype, device=device) for each in operands]
            attrs = {name: to_torch(value) for name, _, value in key}
            args, kwargs = definition.schema.call_arguments(tensors, attrs, device)
            _check_result_count(definition.op, args, kwargs)
            with _StepLimit() if is_composite(definition.op) else nullcontext():
                returned = definition.op(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise Error(f"PyTorch cannot infer its result from {list(operands)}: {cause}") from error
    is_sequence = isinstance(returned, list | tuple)
    items = returned if is_sequence else [returned]
    correct = TRUE_DTYPES.get(definition.op)
    dtypes = correct(definition.schema.named(args, kwargs)) if correct else {}
    types = tuple(
        TensorType.of(dtypes.get(index, item.dtype), from_torch(item.shape)) if isinstance(item, torch.Tensor) else None
        for index, item in enumerate(items)
    )
    if any(isinstance(item, list | tuple) for item in items):
        raise Error("it returns nested lists, which the IR does not support")
    return Returned(types, is_sequence)


def _resolve(name: str) -> list[OpDef]:
    found = find_op(name)
    if found is None or name.split(".")[0] in _IMPURE_NAMESPACES or ".".join(name.split(".")[:2]) in _IMPURE_OPS:
        return []
    candidates = [op for op in overloads(found) if any("Tensor" in str(r.type) for r in schema_of(op).returns)]
    return [aten_op(op) for op in sorted(candidates, key=lambda op: not str(op).endswith(".default"))]


register_resolver(_resolve)


MAX_RESULTS = 2**14
MAX_STEPS = 2**10
_COUNTS = {
    **dict.fromkeys(("tensor_split", "hsplit", "vsplit", "dsplit"), "sections"),
    **dict.fromkeys(("chunk", "unsafe_chunk"), "chunks"),
    "combinations": "r",
}
_SPLITS = ("split", "unsafe_split", "split_copy", "unbind", "unbind_copy")


def _check_result_count(op: OpOverload, args: Any, kwargs: Any) -> None:
    """One short op can ask for a billion results, and PyTorch would set about it even on fake tensors."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or (name not in _COUNTS and name not in _SPLITS):
        return
    named = Schema(op).named(args, kwargs)
    if name in _COUNTS:
        count = named.get(_COUNTS[name])
    else:
        length, size = from_torch((named["self"].size(named.get("dim", 0)), named.get("split_size", 1)))
        count = -(-hint(length) // size) if type(size) is int and size > 0 else None
    if type(count) is int and count > MAX_RESULTS:
        raise LimitError(f"it makes {count} results, and the limit is {MAX_RESULTS}")


class _StepLimit(TorchDispatchMode):
    """Stops a composite op that stands for too many others."""

    def __init__(self) -> None:
        super().__init__()
        self._steps = 0

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._steps += op.namespace != "prim"
        if self._steps > MAX_STEPS:
            raise LimitError(f"it stands for more than {MAX_STEPS} ops, which is the limit")
        _check_result_count(op, args, kwargs or {})
        return op(*args, **kwargs or {})
