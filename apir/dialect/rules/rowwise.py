"""Ops that work along some dimensions, which stay whole, and treat the others as a batch."""

from __future__ import annotations

from apir.dialect.rule import Call, add_traits, rule
from apir.dialect.rules.specs import along, aten, first_shape, labels, text
from apir.dialect.signature import Shape, Spec
from apir.ir.traits import Trait


def _unfolded(shape: Shape, dim: int) -> tuple[list[str], list[str]]:
    dims = [dim % len(shape)] if shape else []
    return labels(len(shape), dims, "_all"), [*labels(len(shape), dims), "_"]


def _unfold(call: Call) -> str:
    source, windows = _unfolded(first_shape(call), call["dimension"])
    return text([source], [windows])


def _unfold_backward(call: Call) -> Spec:
    source, windows = _unfolded(call["input_sizes"], call["dim"])
    return Spec(text([windows], [source]), local={"input_sizes": source})


def _diagonal_of(call: Call, rank: int) -> tuple[list[str], list[str]]:
    source = labels(rank, [call["dim1"] % rank, call["dim2"] % rank], "_x{}")
    return source, [*(label for label in source if label[0] != "_"), "_"]


def _diagonal(call: Call) -> str:
    source, diagonal = _diagonal_of(call, len(first_shape(call)))
    return text([source], [diagonal])


def _diagonal_scatter(call: Call) -> str:
    source, diagonal = _diagonal_of(call, len(first_shape(call)))
    return text([source, diagonal], [source])


def _diagonal_backward(call: Call) -> Spec:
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
