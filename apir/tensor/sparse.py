"""Ops on a sharded table and a sparse tensor, which is always replicated. They cost its rows, and not the table's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apir.dialect.torch_internals import OpOverload
from apir.ir.shards import runs_of, take
from apir.tensor.convert import full
from apir.tensor.gathered import run_gathered
from apir.tensor.sharded import Handler, ShardedTensor
from apir.tensor.torch_internals import entries_of

aten = torch.ops.aten
_SIGNS = {aten.add.Tensor: 1, aten.add_.Tensor: 1, aten.sub.Tensor: -1, aten.sub_.Tensor: -1}


def with_sparse_operands(op: OpOverload, handler: Handler) -> Handler:
    """The handler, which then sees no sparse tensor. Nor does it make one."""
    makes_one = "sparse" in op.__name__ or op is aten._embedding_bag_backward.default

    def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not makes_one and all(type(arg) is not Tensor or arg.layout is torch.strided for arg in args):
            return handler(args, kwargs)
        if op is aten.add.Tensor and not kwargs and _are_table_and_rows(args[1], args[0]):
            args = args[::-1]
        if op in _SIGNS and _are_table_and_rows(*args[:2]):
            table = args[0] if op.__name__.startswith(("add_", "sub_")) else args[0].clone()
            return _add_rows(table, args[1], _SIGNS[op] * kwargs.get("alpha", 1))
        if op is aten.sparse_mask.default and _are_table_and_rows(*args):
            table, mask = args
            indices = entries_of(mask)[0]
            values = full(torch.embedding(table, indices[0]))
            return torch.sparse_coo_tensor(
                indices.clone(), values, mask.shape, is_coalesced=mask.is_coalesced(), check_invariants=False
            )
        return run_gathered(op, args, kwargs)

    return run


def _are_table_and_rows(table: Any, rows: Any) -> bool:
    if not (isinstance(table, ShardedTensor) and isinstance(rows, Tensor) and rows.is_sparse):
        return False
    return (rows.sparse_dim(), rows.dense_dim(), rows.shape, rows.dtype) == (1, 1, table.shape, table.dtype)


def _add_rows(table: ShardedTensor, rows: Tensor, alpha: Any) -> Tensor:
    """Each rank adds zeros in the place of the others' rows, since to leave them out would wait for the device."""
    held, ((indices,), values), what = table._shards, entries_of(rows), "adding a sparse tensor"
    for group, shard in zip(held.layout.groups, held.read(what)):
        at, local = table.world.mesh.coordinates(group[0]), torch.full_like(indices, -1)
        for start, place, length in runs_of(held.type.dims[0], at):
            local = torch.where((indices >= start) & (indices < start + length), indices + (place - start), local)
        if len(shard):
            own = take(values, 1, held.type.dims[1], at).masked_fill(local[:, None] < 0, 0)
            shard.index_add_(0, local.clamp(min=0), own, alpha=alpha)
    held.written(what)
    return table
