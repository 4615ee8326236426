"""Ops that give the same items another shape or order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apir.dialect.decompose import decomposition
from apir.dialect.rule import Call, add_traits, rule
from apir.dialect.rules.specs import aten, dims_of, first_shape, labels, last, text
from apir.dialect.signature import Shape, Spec
from apir.dialect.torch_sizes import same_size
from apir.ir.sizes import common_factor, hint
from apir.ir.traits import Trait


def _refine(source: Shape, target: Shape) -> tuple[list[list[str]], list[list[str]], dict[str, int]]:
    """The dimensions of both shapes as products of shared labels, as far as there are any, and the labels' sizes."""
    rests = list(source), list(target)
    factors: tuple[list[list[str]], ...] = [[] for _ in source], [[] for _ in target]
    sizes: dict[str, int] = {}

    def upcoming(side: int) -> int:
        return next(index for index, size in enumerate(rests[side]) if size > 1)

    def peel(label: str, size: int, *sides: int) -> None:
        sizes[label] = size
        for side in sides:
            index = upcoming(side)
            factors[side][index].append(label)
            rests[side][index] //= size

    while (remaining := [math.prod(rest) for rest in rests]) != [1, 1]:
        ahead = [rests[side][upcoming(side)] if remaining[side] > 1 else 1 for side in (0, 1)]
        if remaining[0] == remaining[1] and (common := common_factor(*ahead)) > 1:
            peel(f"f{len(sizes)}", common, 0, 1)
        else:
            # Until the shapes meet again, items of one row go to different rows.
            side = int(hint(remaining[1]) > hint(remaining[0]))
            peel(f"_{len(sizes)}", ahead[side], side)
    return factors[0], factors[1], sizes


def _view(call: Call) -> Spec | str:
    source, target = first_shape(call), call.results[0] or ()
    if 0 in source:
        return text([["_"] * len(source)], [["_"] * len(target)])
    before, after, sizes = _refine(source, target)
    operand, result = ([f"({' '.join(dim)})" if dim else "_one" for dim in side] for side in (before, after))
    return Spec(text([operand], [result]), sizes | {"_one": 1}, {"size": result})


def _expand(call: Call) -> Spec:
    result = labels(len(call["size"]))
    return Spec(text([last(result, len(first_shape(call)))], [result]), local={"size": result})


def _permute(call: Call) -> str:
    operand = labels(len(first_shape(call)))
    return text([operand], [[operand[dim] for dim in call["dims"]]])


def _transpose(call: Call) -> str:
    operand = labels(len(first_shape(call)))
    result = list(operand)
    if operand:
        first, second = call.arguments.get("dim0", 0), call.arguments.get("dim1", -1)
        result[first], result[second] = operand[second], operand[first]
    return text([operand], [result])


def _repeat(call: Call) -> Spec:
    """A dimension of the result is its copies times the operand's dimension."""
    counts, shape = call["repeats"], first_shape(call)
    copies, source = [f"r{index}" for index in range(len(counts))], labels(len(counts))
    sizes = dict(zip(copies + source, [*counts, *[1] * (len(counts) - len(shape)), *shape]))
    result = [f"({copy} {label})" for copy, label in zip(copies, source)]
    return Spec(text([last(source, len(shape))], [result]), sizes, {"repeats": copies})


rule(aten.view.default, _view, linear="self", strides="any", traits=Trait.RESHAPE)
add_traits(aten._unsafe_view.default, Trait.RESHAPE)
rule(aten.expand.default, _expand, linear="self", strides="any")
rule(aten.permute.default, _permute, linear="self", strides="any", traits=Trait.TRANSPOSE)
rule([aten.transpose.int, aten.t.default], _transpose, linear="self", strides="any", traits=Trait.TRANSPOSE)
rule(aten.repeat.default, _repeat, linear="self", strides="any")


def _has_shape(x: Tensor, size: Sequence[int]) -> bool:
    return len(size) == x.ndim and all(same_size(new, old) or same_size(new, -1) for new, old in zip(size, x.shape))


@decomposition(aten.view.default, aten.expand.default)
def _unless_same_shape(x: Tensor, size: Sequence[int], implicit: bool = False) -> Any:
    return x if _has_shape(x, size) else NotImplemented


@decomposition(aten._unsafe_view.default, aten._reshape_alias.default, aten.view_copy.default)
def _as_view(x: Tensor, size: Sequence[int], stride: Sequence[int] = ()) -> Tensor:
    return x.view(size)


@decomposition(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    # A piece may have size 1 where the whole has not, so the new shape is spelt out.
    named = dims_of(dim, x.ndim) if dim is None or isinstance(dim, int) or dim else []
    return x.view([size for index, size in enumerate(x.shape) if size != 1 or index not in named])


@decomposition(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return x.view(*x.shape[:dim], 1, *x.shape[dim:])


# Values of the IR share no memory, so a copy of a view is the view.
for _name in ("expand", "permute", "transpose.int", "t", "squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze",
              "slice.Tensor", "select.int", "split.Tensor", "split_with_sizes", "unbind.int"):  # fmt: skip
    _packet, _, _overload = _name.partition(".")
    _copying, _viewing = (getattr(getattr(aten, name), _overload or "default") for name in (f"{_packet}_copy", _packet))
    decomposition(_copying)(_viewing)
