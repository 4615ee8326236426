"""Grouped matmuls, as mixtures of experts use them.

`aten._grouped_mm` says where each group ends, which holds only for the full operand, and its kernel needs rows of a
multiple of 16 bytes, which shards need not have. It becomes ops in which each row names its group, in any order.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.dialect.decompose import decomposition
from apir.dialect.local import KERNELS
from apir.dialect.rule import rule
from apir.dialect.rules.embedding import all_positions
from apir.dialect.rules.helpers import aten, define, ops
from apir.dialect.signature import Spec
from apir.dialect.torch_internals import relax_fake_kernel
from apir.ir.traits import Trait


def _members(groups: Tensor, held: Tensor) -> Iterator[tuple[int, slice | Tensor]]:
    """For each group among those `held` that has rows, its place in them and its rows: a slice, if they are sorted."""
    ordered, order = groups.sort(stable=True)
    bounds = [torch.searchsorted(ordered, held.contiguous(), right=right) for right in (False, True)]
    *starts_and_ends, moved = torch.cat([*bounds, (ordered != groups).any().view(1)]).tolist()
    for place, (start, end) in enumerate(zip(starts_and_ends, starts_and_ends[len(held) :])):
        if start < end:
            yield place, order[start:end] if moved else slice(start, end)


@define(
    "grouped_mm(Tensor rows, Tensor matrices, Tensor groups, Tensor held) -> Tensor",
    lambda rows, matrices, groups, held: rows.new_empty(rows.shape[0], matrices.shape[2]),
)
def _grouped_mm(rows: Tensor, matrices: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """Each row times the matrix of its group, or zeros if that is not held."""
    result = rows.new_zeros(len(rows), matrices.shape[2])
    for place, members in _members(groups, held):
        if isinstance(members, slice):
            torch.mm(rows[members], matrices[place], out=result[members])
        else:
            result.index_copy_(0, members, rows.index_select(0, members) @ matrices[place])
    return result


@define(
    "grouped_outer(Tensor left, Tensor right, Tensor groups, Tensor held) -> Tensor",
    lambda left, right, groups, held: left.new_empty(held.shape[0], left.shape[1], right.shape[1]),
)
def _grouped_outer(left: Tensor, right: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """For each group that is held, the sum of the outer products of its rows."""
    result = left.new_zeros(len(held), left.shape[1], right.shape[1])
    for place, members in _members(groups, held):
        torch.mm(left[members].t(), right[members], out=result[place])
    return result


@define(
    "grouped_lookup(Tensor table, Tensor groups, Tensor held) -> Tensor",
    lambda table, groups, held: table.new_empty(groups.shape[0], table.shape[1]),
)
def _grouped_lookup(table: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """For each row, the vector of its group, such as an expert's bias, or zeros if that is not held."""
    result = table.new_zeros(len(groups), table.shape[1])
    for place, members in _members(groups, held):
        result[members] = table[place]
    return result


@define(
    "grouped_sum(Tensor rows, Tensor groups, Tensor held) -> Tensor",
    lambda rows, groups, held: rows.new_empty(held.shape[0], rows.shape[1]),
)
def _grouped_sum(rows: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """For each group that is held, the sum of its rows."""
    result = rows.new_zeros(len(held), rows.shape[1])
    for place, members in _members(groups, held):
        result[place] = rows[members].sum(0)
    return result


_grouped = partial(rule, strides="any", traits=Trait.GROUPED)
_matmul = partial(rule, strides="any", traits=[Trait.GROUPED, Trait.CONTRACTION])
_grouped(ops.grouped_lookup.default, "_g n, m, _g -> m n", linear="table")
_grouped(ops.grouped_sum.default, "m n, m, _g -> _g n", linear="rows")
_matmul(ops.grouped_mm.default, Spec("m k, g k n, m, g -> m n", picked=("g",)), linear=["rows", "matrices"])
_matmul(ops.grouped_outer.default, Spec("m k, m n, m, g -> g k n", picked=("g",)), linear=["left", "right"])


@decomposition(aten._grouped_mm.default)
def _by_row(a: Tensor, b: Tensor, offs: Any = None, bias: Tensor | None = None, out_dtype: Any = None) -> Any:
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if a.ndim == b.ndim == 3:
        return torch.bmm(a, b)
    if a.ndim == 3:
        return _by_row(b.t(), a.mT, offs).t()
    rows = a if b.ndim == 3 else b
    groups = torch.bucketize(all_positions(rows.shape[0], a), offs, right=True)
    held = all_positions(offs.shape[0], a)
    return ops.grouped_mm(a, b, groups, held) if b.ndim == 3 else ops.grouped_outer(a.t(), b, groups, held)


def _result_like(a: Tensor, b: Tensor, offs: Any = None, bias: Tensor | None = None, out_dtype: Any = None) -> Any:
    """PyTorch's fake kernel takes only bfloat16 and aligned strides, but the real ones take more."""
    if {a.ndim, b.ndim} - {2, 3} or a.dtype != b.dtype or (offs is None) != (a.ndim == b.ndim == 3):
        return NotImplemented
    if a.shape[-1] != b.shape[-2]:
        return NotImplemented
    groups = [] if a.ndim != b.ndim else [a.shape[0] if offs is None else offs.shape[0]]
    return a.new_empty(*groups, a.shape[-2], b.shape[-1], dtype=out_dtype or a.dtype)


@define(
    "any_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? out_dtype=None) "
    "-> Tensor",
    _result_like,
)
def _for_any_operands(*args: Any, **kwargs: Any) -> Any:
    """For a module that runs before it is canonical, as under `check=True`: in float64, and with any strides."""
    result = _by_row(*args, **kwargs)
    return aten._grouped_mm.default(*args, **kwargs) if result is NotImplemented else result


KERNELS[aten._grouped_mm.default] = ops.any_grouped_mm.default
relax_fake_kernel(aten._grouped_mm.default, _result_like)
