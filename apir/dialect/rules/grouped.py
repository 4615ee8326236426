"""Grouped matmuls, as mixtures of experts use them.

`aten._grouped_mm` says where each group ends, which holds only for the full operand, and its kernel needs rows of a
multiple of 16 bytes, which shards need not have. It becomes ops in which each row names its group, in any order.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.dialect.decompose import decomposition
from apir.dialect.groups import Sorting
from apir.dialect.local import KERNELS
from apir.dialect.rule import rule
from apir.dialect.rules.embedding import all_positions
from apir.dialect.rules.helpers import aten, define, ops
from apir.dialect.signature import Spec
from apir.dialect.torch_internals import relax_fake_kernel
from apir.ir.traits import Trait


def _sorting(groups: Tensor, held: Tensor) -> Sorting:
    """By the place of each row's group among those `held`."""
    if not (count := len(held)):
        return Sorting(torch.zeros_like(groups), 0, is_complete=False)
    ordered, places = held.sort()
    nearest = torch.searchsorted(ordered, groups.contiguous()).clamp_(max=count - 1)
    return Sorting(places[nearest].masked_fill_(ordered[nearest] != groups, count), count, is_complete=False)


@define(
    "grouped_mm(Tensor rows, Tensor matrices, Tensor groups, Tensor held) -> Tensor",
    lambda rows, matrices, groups, held: rows.new_empty(rows.shape[0], matrices.shape[2]),
)
def _grouped_mm(rows: Tensor, matrices: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """Each row times the matrix of its group, or zeros if that is not held."""
    sorting = _sorting(groups, held)
    return sorting.unpermute(sorting.runs.grouped_mm(sorting.permute(rows), matrices))


@define(
    "grouped_outer(Tensor left, Tensor right, Tensor groups, Tensor held) -> Tensor",
    lambda left, right, groups, held: left.new_empty(held.shape[0], left.shape[1], right.shape[1]),
)
def _grouped_outer(left: Tensor, right: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """For each group that is held, the sum of the outer products of its rows."""
    sorting = _sorting(groups, held)
    return sorting.runs.grouped_outer(sorting.permute(left), sorting.permute(right))


@define(
    "grouped_lookup(Tensor table, Tensor groups, Tensor held) -> Tensor",
    lambda table, groups, held: table.new_empty(groups.shape[0], table.shape[1]),
)
def _grouped_lookup(table: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """For each row, the vector of its group, such as an expert's bias, or zeros if that is not held."""
    sorting = _sorting(groups, held)
    return sorting.unpermute(sorting.runs.grouped_lookup(table))


@define(
    "grouped_sum(Tensor rows, Tensor groups, Tensor held) -> Tensor",
    lambda rows, groups, held: rows.new_empty(held.shape[0], rows.shape[1]),
)
def _grouped_sum(rows: Tensor, groups: Tensor, held: Tensor) -> Tensor:
    """For each group that is held, the sum of its rows."""
    sorting = _sorting(groups, held)
    return sorting.runs.grouped_sum(sorting.permute(rows))


@define(
    "group_ends(Tensor lengths, SymInt total) -> Tensor",
    lambda lengths, total: lengths.new_empty(lengths.shape, dtype=torch.int32),
)
def _group_ends(lengths: Tensor, total: int) -> Tensor:
    """Where each chunk of a split ends. It refuses the lengths that `split` refuses."""
    if min(numbers := lengths.tolist()) < 0 or sum(numbers) != total:
        raise RuntimeError(f"the lengths {numbers} do not split {total} rows")
    return lengths.cumsum(0, dtype=torch.int32)


rule(ops.group_ends.default, "_g -> _g", strides="any")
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
