"""The machine check catches each way in which a rule can be wrong."""

import pytest
import torch
from torch import Tensor

import apir
from apir.dialect.decompose import decomposition

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("own_rules")
X = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def custom(name, kernel, fake=None):
    op = torch.library.custom_op(f"check_tests::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(fake or kernel)
    return op


def _in_memory_order(x: Tensor) -> Tensor:
    return x.as_strided(x.shape, (x.shape[1], 1)).clone()


ignores_strides = custom("ignores_strides", _in_memory_order, torch.empty_like)
fakes_wrongly = custom("fakes_wrongly", lambda x: x.float(), torch.empty_like)
needs_pairs = custom("needs_pairs", lambda x: x.view(-1, 2, 4).flip(1).flatten(0, 1))
halves = custom("halves", lambda x: x[: len(x) // 2].clone())


@pytest.mark.parametrize(
    "op, spec, options, sample, message",
    [
        (aten.cumsum.default, "a b -> a b", {}, (X, 1), "splitting 'b'.*result 0 is wrong"),
        (aten.cumsum.default, "a b -> a b", {}, (X.mul(9).long(), 0), "splitting 'a'"),
        (aten.cumsum.default, "a b -> a b", {}, (X * 1e-12, 0), "splitting 'a'"),
        (aten.cumsum.default, "a b -> a b", {}, (X.bfloat16(), 0), "splitting 'a'"),
        (aten.mean.dim, "a b -> a", {}, (X, [1]), "splitting 'b'"),
        (aten.amax.default, "a b -> a", {}, (X, [1]), "splitting 'b'"),
        (aten.amax.default, "a b -> a", {"reduction": "min"}, (X, [1]), "splitting 'b'"),
        (aten.addmm.default, "n, m k, k n -> m n", {}, (X[0], X, X[:4]), "splitting 'k'"),
        (aten.t.default, "a b -> a b", {}, X[:4], "splitting 'a'"),
        (aten.max.dim, "a b -> a, a", {"reduction": "max"}, (X, 1), "result 1 is wrong"),
        (aten.relu.default, "... -> ...", {"linear": "self"}, X, "linearity"),
        (aten.add.Tensor, "..., ... -> ...", {"linear": apir.each}, (X, X), "linearity"),
        (aten.mul.Tensor, "..., ... -> ...", {"linear": "self+other"}, (X, X), "linearity"),
        (aten.mean.dim, "a b -> a", {"when_split": {"b": lambda x, dim: x.sum(dim)}}, (X, [1]), "expansion for 'b'"),
        (aten.mean.dim, "a b -> a", {"when_split": {"b": lambda x, dim: x.sum()}}, (X, [1]), "gives f64.. in place of"),
        (aten.mm.default, "m k, n k -> m n", {}, (X, X.T), "does not fit the shapes"),
        (ignores_strides, "a b -> a b", {"strides": "any"}, X, "strides='any'"),
        (ignores_strides, "a b -> a b", {"strides": "unit_last"}, X, "strides='unit_last'"),
        (fakes_wrongly, "a b -> a b", {}, X, r"returns \[f32\[6, 4\]\], but its fake kernel says \[f64\[6, 4\]\]"),
        (needs_pairs, "a _b -> a _b", {}, X, "splitting 'a'"),
        (halves, "_ b -> a b", {}, X, r"rank 0 makes \[3, 4\]"),
    ],
)
def test_a_wrong_rule_is_caught(op, spec, options, sample, message):
    apir.rule(op, spec, **options)
    with pytest.raises(apir.CheckError, match=message):
        apir.check_rule(op, sample)


def test_a_wrong_decomposition_is_caught():
    decomposition(aten.log1p.default)(torch.log)
    with pytest.raises(apir.CheckError, match="the decomposition fails on sample 1"):
        apir.check_rule(aten.log1p, X.abs())


def test_a_right_rule_is_tried_on_uneven_even_empty_and_factored_shards():
    apir.rule(ignores_strides, "a _b -> a _b", linear="x")
    ways = [("6@x", 4), ("6@x", 2), ("2@x*3", 3), ("2*3@x", 2), ("2@x + 4@x", 2)]
    splits = [f"splitting 'a' as {dim} over {count} ranks" for dim, count in ways]
    assert apir.check_rule(ignores_strides, X) == [*splits, "linearity in operands [0]"]


def test_samples_choose_their_overload_and_may_have_keywords():
    assert apir.check_rule(aten.add, (X, X[0], {"alpha": 2}))
    assert apir.check_rule("aten.sum", X, (X, [0], {"keepdim": True}))


def test_checking_leaves_samples_and_the_generator_alone():
    sample, state = X.clone().requires_grad_(), torch.get_rng_state()
    with torch.autocast("cpu"):
        apir.check_rule(aten.mm, (sample, sample.T))
    assert sample.equal(X) and sample.grad is None and torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "op, samples, message",
    [(halves, [X], "no rule to check"), (aten.mm, [], "needs a sample"), (aten.mm, [(X, X)], "cannot run on sample 1")],
)
def test_a_check_that_cannot_run_does_not_pass(op, samples, message):
    with pytest.raises(apir.Error, match=message):
        apir.check_rule(op, *samples)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_results_in_complex32_can_be_compared():
    assert apir.check_rule(torch.ops.aten.view_as_complex.default, torch.randn(6, 2, dtype=torch.float16))
