"""Finding where a pass went wrong: the first op whose result changed, and the ops that the pass touched."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from apir.dialect.ruled import without_layout
from apir.ir.graph import Op, Value
from apir.verify.comparison import Comparison
from apir.verify.interpreter import evaluate
from apir.verify.widening import Copy

_NAMED_AT_MOST = 3


def describe(op: Op) -> str:
    captured = op.location.op
    piece = f" (from {captured})" if captured and captured not in (op.name, op.name.partition(".")[2]) else ""
    return f"{op.name}{piece}{' in backward' if op.is_backward else ''} at {op.location}"


def computed_by(value: Value) -> Op | None:
    """The op that gives a value its numbers, before any collective moves them."""
    while (op := value.producer) and op.name.startswith("dist."):
        value = op.operands[op.results.index(value)]
    return op


def first_difference(
    before: Copy, after: Copy, inputs: Sequence[torch.Tensor], wrong: Iterable[int], comparison: Comparison
) -> Op | None:
    """The earliest op behind the wrong results whose source line gave no such value before. Both are one function."""
    earlier: defaultdict[Hashable, list[torch.Tensor]] = defaultdict(list)
    agrees: dict[Value, bool] = {}

    def key(op: Op, tensor: torch.Tensor) -> Hashable:
        return op.location, op.is_backward, tensor.shape, tensor.dtype

    def record(op: Op, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            earlier[key(op, tensor)].append(tensor.clone())

    def judge(op: Op, tensors: Sequence[torch.Tensor]) -> None:
        for value, tensor in zip(op.results, tensors):
            if candidates := earlier.get(key(op, tensor)):
                agrees[value] = any(comparison.difference(each, tensor) is None for each in candidates)

    evaluate(before.module, inputs, record)
    evaluate(after.module, inputs, judge)
    # Going back only as far as values that agree passes over those that the pass changed and then made good.
    pending, seen = [after.module.entry.results[index] for index in wrong], set()
    while pending:
        if (value := pending.pop()) not in seen and not agrees.get(value) and value.producer:
            seen.add(value)
            pending += value.producer.operands
            pending += [result for region in value.producer.regions for result in region.results]
    differing = [value.producer for value in seen if value in agrees and value.producer]
    return min(differing, key=_position, default=None)


def _position(op: Op) -> list[tuple[int, ...]]:
    owner = op.function and op.function.owner
    return [*(_position(owner) if owner else ()), op.order]


def edits(before: Copy, after: Copy) -> list[str]:
    """What the pass removed and added or, if it did neither, which ops it gave other operands or attributes."""

    def only_in(copy: Copy, other: Copy, key: Callable[[Op], Hashable]) -> list[str]:
        spare = Counter(map(key, other.own_ops))
        found = []
        for op in copy.own_ops:
            spare[key(op)] -= 1
            if spare[key(op)] < 0:
                found.append(describe(op))
        return list(dict.fromkeys(found))

    lists = {"removed": only_in(before, after, _identity), "added": only_in(after, before, _identity)}
    if not any(lists.values()):
        lists = {"changed": only_in(after, before, _contents)}
    return [
        f"{verb} {', '.join(ops[:_NAMED_AT_MOST])}"
        + (f" and {more} more" if (more := len(ops[_NAMED_AT_MOST:])) else "")
        for verb, ops in lists.items()
        if ops
    ]


def _identity(op: Op) -> Hashable:
    return op.definition, op.location, op.is_backward


def _contents(op: Op) -> Hashable:
    sources = tuple(_identity(value.producer) if value.producer else value.name for value in op.operands)
    own = {name: value for name, value in without_layout(op.attrs).items() if name not in op.definition.regions}
    return _identity(op), repr(own), sources
