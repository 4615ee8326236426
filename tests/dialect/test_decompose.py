import pytest
import torch

import apir
from apir.dialect.aten import aten_op
from apir.dialect.decompose import canonical_form, decomposition, expand
from apir.dialect.rule import RULES
from apir.ir.types import TensorType

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("own_rules")
MATRIX = TensorType.of(torch.float32, (4, 4))


def names(op, *operands, **attrs):
    form = canonical_form(aten_op(op), operands, attrs, "cpu")
    return form and [inner.name for inner in form.ops]


def test_an_op_with_a_rule_stays():
    assert names(aten.native_layer_norm.default, MATRIX, normalized_shape=(4,), weight=None, bias=None, eps=0.1) is None


def test_a_decomposition_may_decline():
    assert names(aten.view.default, MATRIX, size=(4, 4)) == []
    assert names(aten.view.default, MATRIX, size=(16,)) is None


def test_the_ops_of_a_decomposition_are_decomposed_in_turn():
    assert names(aten.unsqueeze_copy.default, MATRIX, dim=0) == ["aten.view"]


def test_pytorchs_decomposition_serves_only_if_it_ends_in_ops_with_rules():
    assert names(aten.trace.default, MATRIX)[-1] == "aten.sum"
    del RULES[aten.sum.default], RULES[aten.sum.dim_IntList]
    assert names(aten.trace.default, MATRIX) is None


def test_a_decomposition_that_never_ends_is_an_error():
    decomposition(aten.sin.default)(lambda x: x.sin())
    with pytest.raises(apir.Error, match="does not end"):
        names(aten.sin.default, MATRIX)


CAPTURED = torch.ones(4)


@pytest.mark.parametrize(
    "expansion, message",
    [
        (lambda x: x * CAPTURED, "only its arguments"),
        (lambda x: None, "only its arguments"),
        (lambda x: x.double(), r"gives f64\[4, 4\] in place of f32\[4, 4\]"),
        (lambda x: x.mul_(2), "no side effects"),
        (lambda x: x * x.sum().item(), "cannot infer its result|returns no tensor"),
        (lambda x: NotImplemented, "returned NotImplemented"),
        (lambda: None, "the expansion of aten.sin.*argument"),
    ],
)
def test_a_bad_expansion_is_a_clear_error(expansion, message):
    with pytest.raises(apir.Error, match=message):
        expand(expansion, aten_op(aten.sin.default), (MATRIX,), {}, "cpu")
