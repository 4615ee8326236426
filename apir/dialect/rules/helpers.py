"""Helpers for writing rules, and for defining the few ops that rules need and PyTorch lacks: `torch.ops.apir`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import torch

from apir.dialect.rule import RuleCall

aten: Any = torch.ops.aten
Labels = Sequence[str]
_BEYOND_ANY_SIZE = 2**62


def text(operands: Iterable[Labels], results: Iterable[Labels]) -> str:
    """A rule from the labels of each tensor."""
    return " -> ".join(", ".join(" ".join(labels) for labels in side) for side in (operands, results))


def labels(rank: int, at: Collection[int] = (), by: str = "_") -> list[str]:
    """d0, d1 and so on, with `by` in the places `at`. A `{}` in `by` stands for the place."""
    return [by.format(index) if index in at else f"d{index}" for index in range(rank)]


def last(names: Labels, count: int) -> list[str]:
    """The labels of an operand of `count` dimensions that broadcasts against a tensor with these."""
    return [*["_"] * count, *names][len(names) :]


def first_shape(call: RuleCall) -> tuple[int, ...]:
    return call.shapes[0] or ()


def dims_of(dim: int | Sequence[int] | None, rank: int) -> list[int]:
    """The dimensions that a `dim` argument names, from 0. None and the empty list name them all."""
    named = [dim] if isinstance(dim, int) else dim or range(rank)
    return [index % rank for index in named] if rank else []


def slice_bounds(size: int, start: int | None, end: int | None) -> tuple[int, int]:
    """As `slice.indices` gives them, for a size that may be dynamic."""

    def clamped(bound: int) -> int:
        if bound < 0:
            return max(bound + size, 0)
        return size if type(bound) is int and bound >= _BEYOND_ANY_SIZE else min(bound, size)

    return 0 if start is None else clamped(start), size if end is None else clamped(end)


def pointwise(call: RuleCall) -> str:
    """Every element of a result depends on the same element of each operand. Operands broadcast."""
    return text([["..."]] * len(call.shapes), [["..."]] * len(call.results))


def along(argument: str, label: str = "_") -> Callable[[RuleCall], str]:
    """The op works along the dimensions that `argument` names, and is pointwise in the others.

    Those stay unsharded, or are called `label`, for `when_split`.
    """

    def spec(call: RuleCall) -> str:
        rank = len(first_shape(call))
        shared = labels(rank, dims_of(call[argument], rank), label)
        return text([shared] * len(call.shapes), [shared] * len(call.results))

    return spec


def reduce(argument: str | None = "dim", *, unsharded: bool = False) -> Callable[[RuleCall], str]:
    """The op reduces the dimensions that `argument` names, or all if the op has no such argument.

    They are called r0, r1 and so on, or stay unsharded.
    """

    def spec(call: RuleCall) -> str:
        rank = len(first_shape(call))
        reduced = dims_of(call.arguments.get(argument or ""), rank)
        kept = labels(rank, reduced)
        if len(call.results[0] or ()) < rank:
            kept = [label for label in kept if label != "_"]
        return text([labels(rank, reduced, "_" if unsharded else "r{}")], [kept] * len(call.results))

    return spec


def summable(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype in which a sum does not overflow where the mean would not."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In float32 if it is narrower, as PyTorch's kernels compute."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


_F = TypeVar("_F", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("apir", "FRAGMENT")
ops: Any = torch.ops.apir


def define(schema: str, fake: Callable[..., Any]) -> Callable[[_F], _F]:
    """Make the function the op's kernel on every device. `fake` gives its results' shapes."""

    def register(kernel: _F) -> _F:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, fake, "Meta")
        return kernel

    return register
