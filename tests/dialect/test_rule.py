"""A user's own op, with and without a rule."""

import copy
import re
import warnings

import pytest
import torch
from torch import Tensor, nn

import apir

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("own_rules")


@torch.library.custom_op("rule_tests::project", mutates_args=())
def project(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


project.register_fake(lambda x, weight: x.new_empty(len(x), len(weight)))
project.register_autograd(
    lambda ctx, grad: (project(grad, ctx.saved_tensors[1].T), project(grad.T, ctx.saved_tensors[0].T)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("rule_tests::centre", mutates_args=())
def centre(x: Tensor, heads: int) -> Tensor:
    by_head = x.unflatten(1, (heads, -1))
    return (by_head - by_head.mean(2, keepdim=True)).flatten(1)


centre.register_fake(lambda x, heads: torch.empty_like(x))
centre.register_autograd(
    lambda ctx, grad: (centre(grad, ctx.heads), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "heads", inputs[1]),
)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(9, 4)), nn.Parameter(torch.randn(4, 9))

    def forward(self, x):
        return project(project(x, self.up).tanh(), self.down).square().mean()


class Centre(nn.Module):
    def forward(self, x):
        return centre(x, 4)


def centred(count=1):
    return nn.Sequential(nn.Linear(4, 12), *(Centre() for _ in range(count)), nn.Tanh(), nn.Linear(12, 4))


def train_both(plain, mesh, rows=5, **options):
    """Returns the compiled model and its warnings."""
    compiled = apir.compile(copy.deepcopy(plain.double()), apir.Mesh.parse(mesh), **options)
    x, results = torch.randn(rows, 4).double(), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for model in (compiled, plain):
            for _ in range(2):
                (loss := model(x).sum()).backward()
            results.append(apir.full([loss, *(parameter.grad for parameter in model.parameters())]))
    torch.testing.assert_close(*results)
    return compiled, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("mesh, rows", [("dp=2", 5), ("dp=3", 2), ("pp=2", 5), ("dp=2,tp=2", 3)])
def test_one_line_splits_a_custom_op_forward_and_backward(mesh, rows):
    apir.rule(project, "m k, n k -> m n", linear=apir.each, is_product=True)
    model, warned = train_both(Projections(), mesh, rows)
    assert not warned
    assert "all_gather" not in str(apir.explain(model))


def test_tensor_parallelism_is_found_through_a_custom_product():
    apir.rule("rule_tests::project", "m k, n k -> m n", linear=apir.each, is_product=True)
    model, _ = train_both(Projections(), "tp=2")
    assert (apir.local(model.up).shape, apir.local(model.down).shape) == ((5, 4), (4, 5))


def test_each_rank_gets_its_own_value_of_a_size_argument():
    apir.rule(centre, lambda call: apir.Spec("b (h _d) -> b (h _d)", {"h": call["heads"]}, {"heads": "h"}))
    model, warned = train_both(centred(), "tp=2")
    assert not warned
    assert apir.local(model[0].weight).shape == (6, 4)
    assert "all_gather" not in str(apir.explain(model))


@pytest.mark.parametrize("spec", [None, lambda call: None])
def test_an_op_without_a_rule_is_right_and_warns_once(spec):
    if spec:
        apir.rule(centre, spec)
    _, warned = train_both(centred(count=3), "dp=2")
    assert len(warned) == 1
    assert re.search(r"rule_tests\.centre.*test_rule\.py:\d+.*apir\.rule", warned[0])


def test_no_warning_when_nothing_is_gathered():
    assert not train_both(centred(), "dp=1")[1]


def test_a_rule_declared_after_a_compile_serves_the_next():
    assert train_both(centred(), "dp=2")[1]
    apir.rule(centre, "b _d -> b _d")
    assert not train_both(centred(), "dp=2")[1]


def test_a_name_without_an_overload_means_those_that_the_rule_fits():
    apir.rule(aten.fmod, "a, a -> a")
    assert apir.check_rule(aten.fmod.Tensor, (torch.rand(4), torch.rand(4)))[0].startswith("splitting 'a'")
    assert apir.check_rule(aten.fmod.Scalar, (torch.rand(4), 2))[0].startswith("splitting '...0'")


@pytest.mark.parametrize(
    "op, spec, options, message",
    [
        (torch.mm, "m k, k n -> m n", {}, "is not a PyTorch op"),
        ("rule_tests::absent", "a -> a", {}, "is not a PyTorch op"),
        (aten.relu_.default, "... -> ...", {}, "writes to an operand"),
        (aten.equal, "a, a ->", {}, "returns no tensor"),
        (project, None, {}, "a rule is a text"),
        (project, "m k, n k", {}, "needs one '->'"),
        (project, "m k -> m n", {}, "describes 1 tensor arguments, but it has 2"),
        (project, "m k, n k -> m n, n", {}, "describes 2 results, but it has 1"),
        (project, "m k, (n k -> m n", {}, r"cannot read '\(n k'"),
        (project, "m*k, n k -> m n", {}, r"cannot read 'm\*k'"),
        (project, "... k ..., n k -> m n", {}, "cannot read"),
        (project, "m k, n k -> m n", {"linear": "wieght"}, "'wieght', but its tensor arguments are x, weight"),
        (project, "m k, n k -> m n", {"linear": True}, "apir.each"),
        (project, "m k, n k -> m n", {"linear": [0]}, "apir.each"),
        (project, "m k, n k -> m n", {"when_split": {"v": abs}}, "'v', which is no label"),
        (project, "m k, n k -> m n", {"when_split": abs}, "dict from labels to functions"),
        (project, "m k, n k -> m n", {"when_split": {"k": "sum"}}, "dict from labels to functions"),
        (project, "m k, n k -> m n", {"reduction": "mean"}, "choose from"),
        (project, "m k, n k -> m n", {"strides": "all"}, "choose from"),
    ],
)
def test_a_malformed_rule_is_refused_where_it_is_declared(op, spec, options, message):
    with pytest.raises(apir.Error, match=message):
        apir.rule(op, spec, **options)


@pytest.mark.parametrize(
    "spec, message",
    [
        ("bd -> bd", r"'bd' in a rule does not describe a tensor of shape \[5, 12\]"),
        ("b d -> d b", "does not fit the shapes"),
        ("b (h d) -> b (h d)", "do not settle the size of 'h'"),
        (lambda call: 3, "returned 3"),
        (lambda call: call["groups"], "reads the argument 'groups', but it has x, heads"),
        (apir.Spec("b d -> b d", local={"groups": "d"}), "`local` names 'groups'"),
        (apir.Spec("b d -> b d", local={"heads": "h"}), "`local` uses 'h'"),
    ],
)
def test_a_rule_that_does_not_fit_a_call_names_the_op_and_the_line(spec, message):
    apir.rule(centre, spec)
    with pytest.raises(apir.Error, match=message) as caught:
        train_both(centred(), "dp=2")
    assert re.search(r"test_rule\.py:\d+", str(caught.value)) and "rule_tests.centre" in str(caught.value)


def test_an_expansion_runs_only_when_its_label_is_split():
    used = []

    def by_sums(x, heads):
        used.append(x.shape)
        by_head = x.view(len(x), heads, -1)
        return (by_head - by_head.sum(2, keepdim=True) / by_head.shape[2]).flatten(1)

    apir.rule(torch.ops.rule_tests.centre, "b d -> b d", when_split={"d": by_sums})
    assert not train_both(centred(), "dp=2")[1] and not used
    assert not train_both(centred(), "x=2", shard={"0.weight": ("x", None)})[1]
    assert set(used) == {(5, 12)}
