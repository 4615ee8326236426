"""Ops that work along some dimensions and are sharded by the rest: scans, sorting, searching, linear algebra, FFT.

Eigenvectors and singular vectors have no rule: their signs may depend on the algorithm, and that on the batch's size.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apir.dialect.rule import RuleCall, add_traits, rule
from apir.dialect.rules.helpers import along, aten, define, first_shape, labels, ops, text
from apir.dialect.signature import Shape, Spec
from apir.ir.traits import Trait


def _unfolded(shape: Shape, dim: int) -> tuple[list[str], list[str]]:
    dims = [dim % len(shape)] if shape else []
    return labels(len(shape), dims, "_all"), [*labels(len(shape), dims), "_"]


def _unfold(call: RuleCall) -> str:
    source, windows = _unfolded(first_shape(call), call["dimension"])
    return text([source], [windows])


def _unfold_backward(call: RuleCall) -> Spec:
    source, windows = _unfolded(call["input_sizes"], call["dim"])
    return Spec(text([windows], [source]), local={"input_sizes": source})


def _diagonal_of(call: RuleCall, rank: int) -> tuple[list[str], list[str]]:
    source = labels(rank, [call["dim1"] % rank, call["dim2"] % rank], "_x{}")
    return source, [*(label for label in source if label[0] != "_"), "_"]


def _diagonal(call: RuleCall) -> str:
    source, diagonal = _diagonal_of(call, len(first_shape(call)))
    return text([source], [diagonal])


def _diagonal_scatter(call: RuleCall) -> str:
    source, diagonal = _diagonal_of(call, len(first_shape(call)))
    return text([source, diagonal], [source])


def _diagonal_backward(call: RuleCall) -> Spec:
    source, diagonal = _diagonal_of(call, len(call["input_sizes"]))
    return Spec(text([diagonal], [source]), local={"input_sizes": source})


rule(aten.cumsum.default, along("dim"), linear="self", strides="any")
rule([aten.flip.default, aten.roll.default], along("dims"), linear="self", strides="any")
rule(
    [
        aten.cumprod.default, aten.logcumsumexp.default, aten.cummax.default, aten.cummin.default,
        aten.glu.default, aten.glu_backward.default,
    ],
    along("dim"),
)  # fmt: skip
rule([aten.tril.default, aten.triu.default], "... _ _ -> ... _ _", linear="self")
rule(aten.view_as_real.default, "... -> ... _", strides="any")
rule(aten.view_as_complex.default, "... _ -> ...")
rule(aten.unfold.default, _unfold, linear="self", strides="any")
rule(aten.unfold_backward.default, _unfold_backward, linear="grad_in")
rule(aten.diagonal.default, _diagonal, linear="self", strides="any")
rule(aten.diagonal_scatter.default, _diagonal_scatter, linear="self+src")
rule(aten.diagonal_backward.default, _diagonal_backward, linear="grad_output", strides="any")


add_traits([aten.tril, aten.triu], Trait.FUSIBLE)


@define(
    "sort(Tensor self, int dim, bool descending, bool? stable) -> (Tensor, Tensor)",
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)),
)
def _sort(x: Tensor, dim: int, descending: bool, stable: bool | None) -> Any:
    """A sort whose rule keeps `dim` unsharded."""
    return aten.sort.stable(x, stable=stable, dim=dim, descending=descending)


def _sort_all(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Any:
    """Every rank sorts all the keys, but the results count as split, and so does the work that follows from them.

    That divides the tokens of a mixture of experts, which are sorted by expert.
    """
    return ops.sort(x, dim, descending, stable)


def _searchsorted(call: RuleCall) -> str:
    rank = len(first_shape(call))
    if rank == 1:
        return "_, ..., _ -> ..."
    rows, sought = labels(rank, [rank - 1]), labels(rank)
    return text([rows, sought, rows], [sought])


def _histogram(call: RuleCall) -> str:
    # With equal bounds, the bins depend on the data's own range.
    rank = len(first_shape(call))
    return text([labels(rank, range(rank) if call["min"] == call["max"] else ())], [["_"]])


rule([aten.sort.default, aten.sort.stable], along("dim", "v"), when_split={"v": _sort_all})
rule([ops.sort.default, aten.topk.default], along("dim"))
rule(aten.searchsorted.Tensor, _searchsorted)
rule(aten.bucketize.Tensor, "..., _ -> ...")
rule(aten.histc.default, _histogram)


def _each_matrix(call: RuleCall) -> str | None:
    """Every tensor starts with the first operand's batch. Broadcasting is left out: a vector would pass for a batch."""
    batch = first_shape(call)[:-2]
    tensors = [shape or () for shape in (*call.shapes, *call.results)]
    ranks = [len(shape) for shape in tensors]
    if any(shape[: len(batch)] != batch for shape in tensors) or max(ranks) > len(batch) + 2:
        return None
    described = [labels(rank, range(len(batch), rank)) for rank in ranks]
    return text(described[: len(call.shapes)], described[len(call.shapes) :])


def _solve(call: RuleCall) -> str | None:
    """With fewer dimensions on one side, a shard of a matrix could be read as a batch of vectors."""
    first, second = (shape or () for shape in (call.shapes[0], call.shapes[-1]))
    return _each_matrix(call) if len(first) == len(second) else None


rule(
    [
        aten._linalg_det.default, aten._linalg_slogdet.default, aten.linalg_cholesky_ex.default,
        aten.cholesky_inverse.default, aten.linalg_inv_ex.default, aten.linalg_lu.default,
        aten.linalg_lu_factor_ex.default, aten.lu_unpack.default, aten.linalg_matrix_exp.default,
        aten.linalg_householder_product.default,
    ],
    _each_matrix,
)  # fmt: skip
rule(
    [
        aten._linalg_solve_ex.default, aten.cholesky_solve.default, aten.linalg_lu_solve.default,
        aten.linalg_solve_triangular.default, aten.triangular_solve.default,
    ],
    _solve,
)  # fmt: skip
rule([aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default], along("dim"))
