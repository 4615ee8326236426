"""Ops that cut tensors and join them. A dimension that is cut is a sum of labels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apir.dialect.decompose import decomposition
from apir.dialect.rule import Call, add_traits, rule
from apir.dialect.rules.specs import aten, first_shape, labels, slice_bounds, text
from apir.dialect.signature import Shape, Spec
from apir.dialect.torch_sizes import from_torch, same_size
from apir.ir.traits import Trait


def _cut(call: Call, shape: Shape) -> tuple[list[str], list[str], dict[str, int], dict[str, Any]]:
    """The labels of a tensor and of its slice, their sizes, and the slice's bounds on a piece."""
    rank, dim = len(shape), call["dim"] % len(shape)
    start, end = slice_bounds(shape[dim], call["start"], call["end"])
    if call["step"] != 1 or end <= start:
        return labels(rank, [dim], "_all"), labels(rank, [dim]), {}, {}
    sizes = {"p": start, "q": end - start, "r": shape[dim] - end}
    return labels(rank, [dim], "(p+q+r)"), labels(rank, [dim], "q"), sizes, {"start": "p", "end": "(p+q)"}


def _slice(call: Call) -> Spec:
    whole, part, sizes, bounds = _cut(call, first_shape(call))
    return Spec(text([whole], [part]), sizes, bounds)


def _slice_backward(call: Call) -> Spec:
    whole, part, sizes, bounds = _cut(call, call["input_sizes"])
    return Spec(text([part], [whole]), sizes, bounds | {"input_sizes": whole})


def _slice_scatter(call: Call) -> Spec:
    whole, part, sizes, bounds = _cut(call, first_shape(call))
    return Spec(text([whole, part], [whole]), sizes, bounds)


def _selected(call: Call, rank: int) -> tuple[list[str], list[str]]:
    """The labels of a tensor with and without the dimension `dim`."""
    whole = labels(rank, [call["dim"] % rank], "_all")
    return whole, [label for label in whole if label != "_all"]


def _select(call: Call) -> str:
    whole, part = _selected(call, len(first_shape(call)))
    return text([whole], [part])


def _select_backward(call: Call) -> Spec:
    whole, part = _selected(call, len(call["input_sizes"]))
    return Spec(text([part], [whole]), local={"input_sizes": whole})


def _select_scatter(call: Call) -> str:
    whole, part = _selected(call, len(first_shape(call)))
    return text([whole, part], [whole])


def _stack(call: Call) -> str:
    whole, part = _selected(call, len(first_shape(call)) + 1)
    return text([part] * len(call.shapes), [whole])


def _cat(call: Call) -> str | None:
    rank = len(call.results[0] or ())
    if any(len(shape or ()) != rank for shape in call.shapes):
        return None
    dim, parts = call["dim"] % rank, [f"p{index}" for index in range(len(call.shapes))]
    return text([labels(rank, [dim], part) for part in parts], [labels(rank, [dim], f"({'+'.join(parts)})")])


def _pad(call: Call) -> Spec:
    operand = labels(len(first_shape(call)))
    result, sizes, local = list(operand), dict[str, int](), list(call["pad"])
    for index in range(0, len(local), 2):
        dim, (before, after) = -1 - index // 2, local[index : index + 2]
        if min(before, after) < 0 or not first_shape(call)[dim]:
            operand[dim] = result[dim] = "_"
        elif before or after:
            sizes |= {f"p{index}": before, f"r{index}": after}
            result[dim] = f"(p{index}+{operand[dim]}+r{index})"
            local[index : index + 2] = f"p{index}", f"r{index}"
    return Spec(text([operand], [result]), sizes, {"pad": local})


rule(aten.slice.Tensor, _slice, linear="self", strides="any")
rule(aten.slice_backward.default, _slice_backward, linear="grad_output", strides="any")
rule(aten.slice_scatter.default, _slice_scatter, linear="self+src")
rule(aten.select.int, _select, linear="self", strides="any")
rule(aten.select_backward.default, _select_backward, linear="grad_output", strides="any")
rule(aten.select_scatter.default, _select_scatter, linear="self+src")
rule(aten.stack.default, _stack, linear="tensors", strides="any")
rule(aten.cat.default, _cat, linear="tensors", strides="any")
rule(aten.constant_pad_nd.default, _pad, strides="any")


def _takes_all(size: int, start: int | None, end: int | None, step: int) -> bool:
    start, end = slice_bounds(*from_torch((size, start, end)))
    return same_size(end - start, size) and (step == 1 or size <= 1)


@decomposition(aten.slice.Tensor)
def _full_slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    return x if _takes_all(x.shape[dim], start, end, step) else NotImplemented


@decomposition(aten.slice_backward.default)
def _full_slice_backward(grad: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    return grad if all(map(same_size, grad.shape, sizes)) else NotImplemented


@decomposition(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [aten.slice.Tensor(x, dim, start, end) for start, end in bounds]


@decomposition(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    # `range` would need symbolic sizes as numbers.
    sizes, rest = [], x.shape[dim]
    while rest > size > 0:
        sizes.append(size)
        rest = rest - size
    return _split_with_sizes(x, [*sizes, rest], dim)


@decomposition(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@decomposition(aten.cat.default)
def _cat_without_empties(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    kept = [tensor for tensor in tensors if (tensor.ndim != 1 or tensor.shape[0]) and tensor.shape[dim]]
    if not kept or 1 < len(kept) == len(tensors):
        return NotImplemented
    # An empty operand still has a say in the result's dtype.
    dtype = torch.cat([tensor.new_empty(0) for tensor in tensors]).dtype
    return (torch.cat(kept, dim) if len(kept) > 1 else kept[0]).to(dtype)


add_traits([aten.cat, aten.stack, aten.constant_pad_nd], Trait.FUSIBLE)
add_traits([aten.slice_backward, aten.select_backward, aten.slice_scatter, aten.select_scatter], Trait.FUSIBLE)
add_traits(aten.cat, Trait.FRESH)
