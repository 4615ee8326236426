"""Grouped matrix products, as mixtures of experts use them.

`aten._grouped_mm` says where each group ends, which holds only for the whole operand, and its kernel needs rows of a
multiple of 16 bytes, which pieces need not have. It becomes ops in which each row names its group.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from apir.dialect.decompose import decomposition
from apir.dialect.rule import rule
from apir.dialect.rules.kernels import define, ops
from apir.dialect.rules.specs import aten
from apir.dialect.rules.torch_internals import relax_fake_kernel
from apir.dialect.rules.vocabulary import all_positions
from apir.dialect.signature import Spec


def _runs(groups: Tensor, held: Tensor) -> Iterator[tuple[int, slice]]:
    """Each run of rows whose group is among those `held`, with that group's place in them."""
    places, start = {group: place for place, group in enumerate(held.tolist())}, 0
    for group, count in zip(*torch.stack(groups.unique_consecutive(return_counts=True)).tolist()):
        if group in places:
            yield places[group], slice(start, start + count)
        start += count


@define(
    "grouped_mm(Tensor rows, Tensor matrices, Tensor groups, Tensor held) -> Tensor",
    lambda rows, matrices, groups, held: rows.new_empty(rows.shape[0], matrices.shape[2]),
)
def _grouped_mm(rows: Tensor, matrices: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """Each row times the matrix of its group, or zeros if that is not held."""
    result = rows.new_zeros(len(rows), matrices.shape[2])
    for place, run in _runs(groups, held):
        torch.mm(rows[run], matrices[place], out=result[run])
    return result


@define(
    "grouped_outer(Tensor left, Tensor right, Tensor groups, Tensor held) -> Tensor",
    lambda left, right, groups, held: left.new_empty(held.shape[0], left.shape[1], right.shape[1]),
)
def _grouped_outer(left: Tensor, right: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """For each group that is held, the sum of the outer products of its rows."""
    result = left.new_zeros(len(held), left.shape[1], right.shape[1])
    for place, run in _runs(groups, held):
        result[place].addmm_(left[run].t(), right[run])
    return result


rule(
    ops.grouped_mm.default,
    Spec("m k, g k n, m, g -> m n", picked=("g",)),
    linear=["rows", "matrices"],
    strides="any",
    is_product=True,
)
rule(
    ops.grouped_outer.default,
    Spec("m k, m n, m, g -> g k n", picked=("g",)),
    linear=["left", "right"],
    strides="any",
    is_product=True,
)


@decomposition(aten._grouped_mm.default)
def _by_row(a: Tensor, b: Tensor, offs: Any = None, bias: Tensor | None = None, out_dtype: Any = None) -> Any:
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if a.ndim == b.ndim == 3:
        return torch.bmm(a, b)
    if a.ndim == 3:
        return _by_row(b.t(), a.mT, offs).t()
    rows = a if b.ndim == 3 else b
    groups = (all_positions(rows.shape[0], a).unsqueeze(1) >= offs).sum(1)
    held = all_positions(len(offs), a)
    return ops.grouped_mm(a, b, groups, held) if b.ndim == 3 else ops.grouped_outer(a.t(), b, groups, held)


def _result_like(a: Tensor, b: Tensor, offs: Any = None, bias: Tensor | None = None, out_dtype: Any = None) -> Any:
    """PyTorch's fake kernel takes only bfloat16 and aligned strides, but the real ones take more."""
    if {a.ndim, b.ndim} - {2, 3} or a.dtype != b.dtype or (offs is None) != (a.ndim == b.ndim == 3):
        return NotImplemented
    if a.shape[-1] != b.shape[-2]:
        return NotImplemented
    groups = [] if a.ndim != b.ndim else [a.shape[0] if offs is None else offs.shape[0]]
    return a.new_empty(*groups, a.shape[-2], b.shape[-1], dtype=out_dtype or a.dtype)


relax_fake_kernel(aten._grouped_mm.default, _result_like)
