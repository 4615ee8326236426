"""Embedding and gather, which may be split along the dimension that they index."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apir.dialect.rule import Call, add_traits, rule
from apir.dialect.rules.kernels import ops
from apir.dialect.rules.specs import aten, first_shape, labels, text
from apir.dialect.rules.vocabulary import all_positions
from apir.ir.traits import Trait


def _embedding_backward(call: Call) -> str:
    # A row's frequency is counted over all the indices.
    rank = len(call["indices"].shape)
    tokens = labels(rank, range(rank) if call["scale_grad_by_freq"] else ())
    return text([[*tokens, "d"], tokens, ["v"]][: len(call.shapes)], [["v", "d"]])


def _gather(call: Call) -> str | None:
    source, index = first_shape(call), call["index"].shape
    if not source or len(source) != len(index):
        return None
    dim = call["dim"] % len(source)
    # The index may cover only the start of a dimension.
    indexed = labels(len(source), [i for i, size in enumerate(source) if size != index[i]])
    indexing = list(indexed)
    indexed[dim], indexing[dim] = "v", "k"
    return text([indexed, indexing, ["v"]][: len(call.shapes)], [indexing])


def _place(call: Call) -> str:
    rank = len(first_shape(call))
    values, result = (labels(rank, [call["dim"] % rank], label) for label in "kv")
    return text([values, values, ["v"]], [result])


def _masked_lookup(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    return ops.lookup(weight, indices, all_positions(weight.shape[0], indices), weight.shape[0])


def _masked_lookup_backward(grad: Tensor, indices: Tensor, size: int, padding_idx: int, scale: bool) -> Tensor:
    return ops.lookup_backward(grad, indices, all_positions(size, indices), size, padding_idx, scale)


def _masked_gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return ops.pick(x, dim, index, all_positions(x.shape[dim], index), x.shape[dim])


rule(aten.embedding.default, "v d, ... -> ... d", linear="weight", when_split={"v": _masked_lookup}, strides="any")
rule(ops.lookup.default, "v d, ..., v -> ... d", linear="weight", strides="any")
rule(
    aten.embedding_dense_backward.default,
    _embedding_backward,
    linear="grad_output",
    when_split={"v": _masked_lookup_backward},
)
rule(ops.lookup_backward.default, _embedding_backward, linear="grad_output")
rule(aten.gather.default, _gather, linear="self", when_split={"v": _masked_gather}, strides="any")
rule(ops.pick.default, _gather, linear="self", strides="any")
rule(ops.place.default, _place, linear="self", strides="any")


add_traits([aten.embedding, ops.lookup, aten.gather, ops.pick], Trait.GATHER, Trait.FRESH)
add_traits([aten.embedding_dense_backward, ops.lookup_backward], Trait.EMBEDDING_BACKWARD, Trait.FRESH)
add_traits(ops.place, Trait.FRESH)
