"""Matmuls and pairwise distances."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from apir.dialect.aten import aten_op
from apir.dialect.decompose import decomposition
from apir.dialect.rule import RuleCall, add_traits, each, rule
from apir.dialect.rules.helpers import aten, first_shape, last
from apir.ir.traits import Trait


def _register_matmul(matmul: Any, spec: str, with_bias: Any = None, factors: tuple[str, ...] = ()) -> None:
    rule(matmul, spec, linear=each, strides="any", traits=Trait.MATMUL)

    def biased(call: RuleCall) -> str:
        result = spec.partition("->")[2].split()
        return f"{' '.join(last(result, len(first_shape(call))))}, {spec}"

    def add_bias_once(bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
        if not (bias.is_floating_point() or bias.is_complex()):
            beta, alpha = int(beta), int(alpha)
        total = matmul(left, right) if alpha == 1 else matmul(left, right) * alpha
        return total if beta == 0 else total.add(bias, alpha=beta)

    if with_bias:
        linear = [f"self+{factor}" for factor in factors]
        rule(with_bias, biased, linear=linear, when_split={"k": add_bias_once}, strides="any", traits=Trait.MATMUL)


_register_matmul(aten.mm.default, "m k, k n -> m n", aten.addmm.default, ("mat1", "mat2"))
_register_matmul(aten.bmm.default, "b m k, b k n -> b m n", aten.baddbmm.default, ("batch1", "batch2"))
_register_matmul(aten.mv.default, "m k, k -> m", aten.addmv.default, ("mat", "vec"))
_register_matmul(aten.dot.default, "k, k -> ")
rule(aten._cdist_forward.default, "... m _k, ... n _k -> ... m n", traits=Trait.CONTRACTION)
rule(
    aten._cdist_backward.default,
    "... m n, ... m _k, ... n _k, ... m n -> ... m _k",
    # The gradient's name differs between releases.
    linear=aten_op(aten._cdist_backward.default).schema.arguments[0].name,
    traits=Trait.CONTRACTION,
)


@decomposition(aten.addbmm.default)
def _addbmm(bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition(aten._trilinear.default)
def _trilinear(first: Tensor, second: Tensor, third: Tensor, *dims: Any, unroll_dim: int = 1) -> Tensor:
    """`F.bilinear` and its gradients. `dims` are those that each operand lacks, then those that are summed."""
    letters = ascii_letters[: first.ndim + len(dims[0])]

    def without(absent: Sequence[int]) -> str:
        return "".join(letter for letter in letters if letter not in [letters[dim] for dim in absent])

    return torch.einsum("{},{},{}->{}".format(*map(without, dims[:4])), first, second, third)


add_traits([aten.mm, aten.addmm, aten.bmm, aten.baddbmm], Trait.FRESH)
