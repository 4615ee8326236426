"""Sorting, searching and counting."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apir.dialect.rule import Call, rule
from apir.dialect.rules.kernels import define, ops
from apir.dialect.rules.specs import along, aten, first_shape, labels, text


@define(
    "sort(Tensor self, int dim, bool descending, bool? stable) -> (Tensor, Tensor)",
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)),
)
def _sort(x: Tensor, dim: int, descending: bool, stable: bool | None) -> Any:
    """A sort whose rule keeps `dim` whole."""
    return aten.sort.stable(x, stable=stable, dim=dim, descending=descending)


def _sort_all(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Any:
    """Every rank sorts all the keys, but the results count as split, and so does the work that follows from them.

    That divides the tokens of a mixture of experts, which are sorted by expert.
    """
    return ops.sort(x, dim, descending, stable)


def _searchsorted(call: Call) -> str:
    rank = len(first_shape(call))
    if rank == 1:
        return "_, ..., _ -> ..."
    rows, sought = labels(rank, [rank - 1]), labels(rank)
    return text([rows, sought, rows], [sought])


def _histogram(call: Call) -> str:
    # With equal bounds, the bins depend on the data's own range.
    rank = len(first_shape(call))
    return text([labels(rank, range(rank) if call["min"] == call["max"] else ())], [["_"]])


rule([aten.sort.default, aten.sort.stable], along("dim", "v"), when_split={"v": _sort_all})
rule([ops.sort.default, aten.topk.default], along("dim"))
rule(aten.searchsorted.Tensor, _searchsorted)
rule(aten.bucketize.Tensor, "..., _ -> ...")
rule(aten.histc.default, _histogram)
