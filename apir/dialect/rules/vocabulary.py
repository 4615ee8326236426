"""Ops that index a split dimension, such as a vocabulary.

Each takes `positions`, which is `arange(size)` split as that dimension is. So a rank's kernel knows which rows it
holds, whatever the layout. It gives zeros for the others, and the ranks' results add up to the whole.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apir.dialect.rules.kernels import define
from apir.dialect.rules.specs import aten


def all_positions(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def local_index(index: Tensor, positions: Tensor, size: int, absent: int) -> Tensor:
    """Where each index is among `positions`, or `absent`. One outside the whole dimension raises."""
    table = positions.new_full((size,), absent).index_copy_(0, positions, all_positions(len(positions), positions))
    return table.index_select(0, index.reshape(-1).long()).view(index.shape)


def _resized(x: Tensor, dim: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = size
    return shape


@define(
    "lookup(Tensor weight, Tensor indices, Tensor positions, SymInt size) -> Tensor",
    lambda weight, indices, *_: weight.new_empty(*indices.shape, weight.shape[1]),
)
def _lookup(weight: Tensor, indices: Tensor, positions: Tensor, size: int) -> Tensor:
    local = local_index(indices, positions, size, -1)
    return torch.embedding(weight, local.clamp(min=0)).masked_fill_(local.unsqueeze(-1) < 0, 0)


@define(
    "lookup_backward(Tensor grad_output, Tensor indices, Tensor positions, SymInt size, int padding_idx, "
    "bool scale_grad_by_freq) -> Tensor",
    lambda grad, indices, positions, *_: grad.new_empty(positions.shape[0], grad.shape[-1]),
)
def _lookup_backward(grad: Tensor, indices: Tensor, positions: Tensor, size: int, padding: int, scale: bool) -> Tensor:
    # The rows of other ranks become one padding row at the end, which the kernel skips.
    spare = len(positions)
    local = local_index(indices, positions, size, spare).masked_fill_(indices == padding, spare)
    return aten.embedding_dense_backward.default(grad, local, spare + 1, spare, scale)[:spare]


@define(
    "pick(Tensor self, int dim, Tensor index, Tensor positions, SymInt size) -> Tensor",
    lambda x, dim, index, *_: x.new_empty(index.shape),
)
def _pick(x: Tensor, dim: int, index: Tensor, positions: Tensor, size: int) -> Tensor:
    local = local_index(index, positions, size, -1)
    return x.gather(dim, local.clamp(min=0)).masked_fill_(local < 0, 0)


@define(
    "place(Tensor self, int dim, Tensor index, Tensor positions, SymInt size) -> Tensor",
    lambda x, dim, index, positions, size: x.new_empty(_resized(x, dim, positions.shape[0])),
)
def _place(x: Tensor, dim: int, index: Tensor, positions: Tensor, size: int) -> Tensor:
    """The transpose of `pick`: zeros, with the values added at their indices."""
    local = local_index(index, positions, size, -1)
    zeros = x.new_zeros(_resized(x, dim, len(positions)))
    return zeros.scatter_add_(dim, local.clamp(min=0), x.masked_fill(local < 0, 0))
