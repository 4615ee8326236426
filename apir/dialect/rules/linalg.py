"""Factorizations, solvers and Fourier transforms, split by batch.

Eigenvectors and singular vectors have no rule: their signs may depend on the algorithm, and that on the batch's size.
"""

from __future__ import annotations

from apir.dialect.rule import Call, rule
from apir.dialect.rules.specs import along, aten, first_shape, labels, text


def _each_matrix(call: Call) -> str | None:
    """Every tensor starts with the first operand's batch. Broadcasting is left out: a vector would pass for a batch."""
    batch = first_shape(call)[:-2]
    tensors = [shape or () for shape in (*call.shapes, *call.results)]
    ranks = [len(shape) for shape in tensors]
    if any(shape[: len(batch)] != batch for shape in tensors) or max(ranks) > len(batch) + 2:
        return None
    described = [labels(rank, range(len(batch), rank)) for rank in ranks]
    return text(described[: len(call.shapes)], described[len(call.shapes) :])


def _solve(call: Call) -> str | None:
    """With fewer dimensions on one side, a piece could be read as a batch of vectors where the whole is a matrix."""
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
