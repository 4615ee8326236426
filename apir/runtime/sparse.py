"""The sparse gradient of a table, from the indices and the gradient of the rows that a program returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.ir.graph import Function
from apir.tensor import full


class SparseLookup(NamedTuple):
    """Arguments and results go by their numbers."""

    indices: int
    """An output."""
    rows: int
    """An argument of zeros, whose gradient is that of the rows."""
    table: int
    padding: int

    def rows_of(self, table: Tensor, indices: Tensor) -> Tensor:
        """What takes the place of those zeros in the autograd graph."""
        return _Rows.apply(table, full(indices), self.padding)


def sparse_lookups(entry: Function) -> list[SparseLookup]:
    numbers = {arg.attrs.get("name"): number for number, arg in enumerate(entry.args)}
    return [
        SparseLookup(index, attrs["of"], numbers[attrs["table"]], attrs["padding"])
        for index, attrs in enumerate(entry.result_attrs)
        if "table" in attrs
    ]


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, padding: int) -> Tensor:
        ctx.lookup, ctx.device = (indices, len(table), padding), table.device
        ctx.set_materialize_grads(False)
        return indices.new_zeros((), dtype=table.dtype).expand(*indices.shape, table.shape[1])

    @staticmethod
    def backward(ctx: Any, rows: Tensor | None) -> tuple[Tensor | None, None, None]:
        if rows is None:
            return None, None, None
        return torch.ops.aten.embedding_backward(full(rows), *ctx.lookup, False, True).to(ctx.device), None, None
