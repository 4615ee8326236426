"""What a loss is the mean of, read from the ops that compute it, so that batches can be weighed exactly.

%a, %tokens = aten.nll_loss_forward %logits, %labels
%b = aten.mean %penalty                                    =>     [(%a, %tokens), (0.1 * %b, size of %penalty)]
%loss = aten.add %a, %b {alpha = 0.1}
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.dialect.aten import aten_op
from apir.frontend.torch_internals import DispatchMode

SAMPLES = "samples"
"""In place of a count: nothing is known, so it is taken for a mean over the samples."""
SUM = "sum"
_TOTAL = "total"
"""A bare sum, which may or may not be over the batch. It says something only once it is divided."""
_MEAN_REDUCTION = 1
_SAME_VALUE = frozenset(("_to_copy", "clone", "alias", "detach", "view", "squeeze", "sum", "mean"))
_GUARDS_AGAINST_ZERO = frozenset(("_to_copy", "clamp", "clamp_min", "add", "maximum"))

Terms = list[tuple[Tensor, Tensor | str]]
"""Values that add up to a loss, each with the number of things that it is the mean of."""


class _LossTerm(NamedTuple):
    value: Tensor | float | None
    writes: int
    factor: float
    weight: Any


class LossTermTracker(DispatchMode):
    """Follows the scalars that are computed while it is active, in a capture or eagerly."""

    def __init__(self) -> None:
        super().__init__()
        self._terms: dict[int, list[_LossTerm]] = {}
        self._origins: dict[int, Tensor] = {}
        self._writes: Counter[int] = Counter()
        self._alive: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) and result else result
        if _is_scalar(first) and op.namespace == "aten" and args and isinstance(args[0], Tensor):
            self._note(op, args, kwargs or {}, result, first)
        return result

    def terms(self, loss: Tensor) -> Terms:
        terms = self._of(loss)
        # A write in place leaves no tensor for one of the terms, which is then what the others leave.
        lost = [term for term in terms if term.value is None or term.writes != self._writes[id(term.value)]]
        if len(terms) == 1 or len(lost) > 1:
            return [(loss, _as_count(terms[0].weight if len(terms) == 1 else SAMPLES, loss))]
        kept = [term for term in terms if not lost or term is not lost[0]]
        zero = loss.new_zeros(())
        found = [
            (zero + each.value * each.factor, _as_count(each.weight, loss)) for each in kept if each.value is not None
        ]
        return found + [(loss - sum(value for value, _ in found), _as_count(term.weight, loss)) for term in lost]

    def _note(self, op: Any, args: Any, kwargs: Any, result: Any, value: Tensor) -> None:
        name = op.overloadpacket.__name__.removesuffix("_")
        if _is_scalar(args[0]):
            terms = self._combined(name, args, kwargs)
        else:
            weight = _weight_of_reduction(name, aten_op(op).schema.named(args, kwargs), result)
            terms = [_LossTerm(None, 0, 1.0, weight)]
        if value is args[0]:
            self._writes[id(value)] += 1
        elif name in _GUARDS_AGAINST_ZERO and _is_scalar(args[0]) and not (name == "add" and _is_scalar(args[1])):
            self._origins[id(value)] = self._origins.get(id(args[0]), args[0])
        self._alive.append(value)
        self._terms[id(value)] = terms if len(terms) > 1 else [self._single(value, terms[0].weight)]

    def _combined(self, name: str, args: Any, kwargs: Any) -> list[_LossTerm]:
        terms, other = self._of(args[0]), args[1] if len(args) > 1 else None
        if name in _SAME_VALUE or name == "neg":
            return _scaled(terms, -1 if name == "neg" else 1)
        if name in ("add", "sub") and _is_scalar(other):
            return terms + _scaled(self._of(other), kwargs.get("alpha", 1) * (1 if name == "add" else -1))
        if name in ("add", "sub", "rsub") and isinstance(other, int | float) and "alpha" not in kwargs:
            terms, constant = _scaled(terms, -1 if name == "rsub" else 1), -other if name == "sub" else other
            return terms if len(terms) == 1 or not constant else [*terms, _LossTerm(1.0, 0, constant, SAMPLES)]
        if name == "div" and all(term.weight is SUM or term.weight is _TOTAL for term in terms):
            return [_LossTerm(None, 0, 1.0, self._origins.get(id(other), other))]
        if name in ("mul", "div") and isinstance(other, int | float):
            return _scaled(terms, other if name == "mul" else 1 / (other or float("nan")))
        if name in ("mul", "div") and _is_scalar(other):
            # A scalar of which nothing is known, such as a buffer, is taken for a constant.
            known = [each for each in (terms, self._of(other)) if len(each) > 1 or each[0].weight is not SAMPLES]
            if len(known) == 1 and len(known[0]) == 1 and (name == "mul" or known[0] is terms):
                return known[0]
        return [_LossTerm(None, 0, 1.0, SAMPLES)]

    def _of(self, value: Any) -> list[_LossTerm]:
        return self._terms.get(id(value)) or [self._single(value, SAMPLES)]

    def _single(self, value: Tensor, weight: Any) -> _LossTerm:
        return _LossTerm(value, self._writes[id(value)], 1.0, weight)


def _weight_of_reduction(name: str, named: dict[str, Any], result: Any) -> Any:
    if name == "sum":
        return _TOTAL
    if name != "mean" and "loss" not in name and "entropy" not in name:
        return SAMPLES
    if named.get("reduction", _MEAN_REDUCTION) != _MEAN_REDUCTION:
        return SUM
    return result[1] if name.startswith("nll_loss") else named["self"].numel()


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def _scaled(terms: list[_LossTerm], factor: float) -> list[_LossTerm]:
    return [term._replace(factor=term.factor * factor) for term in terms]


def _as_count(weight: Any, like: Tensor) -> Tensor | str:
    if isinstance(weight, str):
        return SUM if weight is SUM else SAMPLES
    return weight.detach() if isinstance(weight, Tensor) else like.new_ones((), dtype=torch.float32) * weight


def weight_of(count: Tensor | str, samples: int) -> float:
    return float(count) if isinstance(count, Tensor) else samples if count == SAMPLES else 1.0


def as_one_batch(batches: Sequence[tuple[Terms, int]]) -> Any:
    """The loss of all the batches together, given the terms and the samples of each."""
    if len({len(terms) for terms, _ in batches}) > 1:
        batches = [([(sum(value for value, _ in terms), SAMPLES)], samples) for terms, samples in batches]  # type: ignore[list-item]
    total: Any = 0.0
    for index, (first, kind) in enumerate(batches[0][0]):
        weighed = [(terms[index][0], weight_of(terms[index][1], samples)) for terms, samples in batches]
        divisor = 1.0 if isinstance(kind, str) and kind == SUM else sum(weight for _, weight in weighed)
        # The mean of nothing is NaN, and must not spoil the others.
        total += sum(value.double() * (weight / divisor) for value, weight in weighed if weight) if divisor else first
    return total
