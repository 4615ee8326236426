"""Indexing, scattering and ops along one dimension. They are split along the dimensions that they leave alone."""

from __future__ import annotations

import torch

from apir.dialect.rule import Call, rule
from apir.dialect.rules.specs import along, aten, first_shape, labels, text


def _advanced(call: Call) -> tuple[list[str], list[list[str]], list[str]] | None:
    """The labels of `x`, of each index and of `x[indices]`. None for a mask, whose result has no fixed shape."""
    indices = call["indices"]
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    if not indexed or any(indices[dim].dtype in (torch.bool, torch.uint8) for dim in indexed):
        return None
    source = labels(len(first_shape(call)), indexed)
    picked = [f"i{dim}" for dim in range(max(len(indices[dim].shape) for dim in indexed))]
    others = [label for label in source if label != "_"]
    place = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    each_index = [_last(picked, len(index.shape)) if index else [] for index in indices]
    return source, each_index, others[:place] + picked + others[place:]


def _last(names: list[str], count: int) -> list[str]:
    return (["_"] * count + names)[len(names) :] if count > len(names) else names[len(names) - count :]


def _index(call: Call) -> str | None:
    if (found := _advanced(call)) is None:
        return None
    source, indices, result = found
    return text([source, *indices], [result])


rule(aten.index.Tensor, _index, linear="self", strides="any")
rule(aten.cumsum.default, along("dim"), linear="self", strides="any")
rule([aten.tril.default, aten.triu.default], "... _ _ -> ... _ _", linear="self")
