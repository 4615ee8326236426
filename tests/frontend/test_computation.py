"""What is captured computes what the model computes."""

import pytest
import torch
from captured import MESH, Apply, Twins, assert_refused, rows
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import apir


def test_one_tensor_passed_twice_is_two_inputs():
    twins, x = Twins(Apply(lambda self, a, b: self.linear(a) - 2 * b)), rows()
    twins.call(x, x)
    twins.call(x, rows())
    assert twins.compilations == 1


def test_code_that_asks_whether_two_inputs_are_one_gets_the_true_answer():
    twins, x = Twins(Apply(lambda self, a, b: self.linear(a) * b + (1 if a is b else 0))), rows()
    for second in (x, rows(), x):
        twins.call(x, second)
    assert twins.compilations == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_uses_one_dropout_mask(reentrant):
    def forward(self, x):
        return checkpoint(lambda h: F.dropout(self.linear(h), 0.5).tanh(), x * self.w, use_reentrant=reentrant)

    twins = Twins(Apply(forward))
    twins.call(rows())
    twins.call(rows())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_buffer_that_checkpoint_would_update_twice_is_a_graph_break(reentrant):
    def forward(self, x):
        return checkpoint(self.norm, x * self.w, use_reentrant=reentrant)  # here

    assert_refused(Apply(forward, norm=nn.BatchNorm1d(6)), "under torch.utils.checkpoint")


def test_autocast_is_captured_as_casts_and_does_not_reach_backward():
    def forward(self, x):
        low = self.linear(x)
        with torch.autocast("cpu", enabled=False):
            return low, low.float() @ self.linear.weight

    def use(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    twins, x = Twins(Apply(forward).float(), apir.Mesh(dp=1)), rows().float()
    assert [each.dtype for each in twins.agree(use)] == [torch.bfloat16, torch.float32]
    assert twins.call(x)[0].dtype == torch.float32


@pytest.mark.parametrize("options", [{}, {"momentum": None, "track_running_stats": False}])
def test_batch_norm_updates_its_statistics(options):
    twins = Twins(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6, **options)).double())
    for training in (True, True, False):
        for model in twins:
            model.train(training)
        twins.call(rows())


def rebinds(self, x):
    old, self.total = self.total, 0.9 * self.total + self.linear(x).detach().mean(0)
    return x * self.total * self.w, old


def adds_in_place(self, x):
    self.total += x.mean(0)
    return x * self.w + self.total


def writes_through_data(self, x):
    self.total.data[:2].mul_(0.5)
    self.w.data.clamp_(-0.5, 0.5)
    return x * self.w + self.total


def renormalizes_an_embedding(self, x):
    return F.embedding((x[:, 0] > 0).long(), self.linear.weight, max_norm=0.1)


@pytest.mark.parametrize("forward", [rebinds, adds_in_place, writes_through_data, renormalizes_an_embedding])
def test_writes_to_buffers_and_parameters_are_kept(forward):
    twins = Twins(Apply(forward))
    for _ in range(3):
        twins.call(rows())
    assert twins.compilations == 1


class ClippedReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.limit = limit
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-ctx.limit, ctx.limit), None


def with_custom_function(self, x):
    h = self.linear(x)
    return h, ClippedReversal.apply(h, 0.3)


def with_tensor_hook(self, x):
    h = self.linear(x)
    h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h * self.w


def with_inner_gradient(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.linear(x).tanh().sum(), x, create_graph=True)[0]


def with_writes_to_views(self, x):
    h = self.linear(x)
    left, transposed = h[:, :3], h.t()
    left.mul_(2)
    transposed[5] = self.w[:4]
    h.view(4, 2, 3).permute(2, 0, 1)[0].add_(1)
    h.diagonal().zero_()
    h[x > 0] = 3.0
    return left.sin() + h[:, 3:]


def with_strides(self, x):
    h = self.linear(x).t().contiguous().t()
    return h.as_strided((3, 3), (1, 2), 1) * 2, h.unfold(1, 2, 2).sum(-1)


def with_literals(self, x):
    scale = torch.tensor([1.0, 2.0])
    scale += x[0, :2]
    return x * self.w * scale.sum() * torch.tensor(3.0).item()


def with_a_distribution(self, x):
    normal = torch.distributions.Normal(self.linear(x), self.w.exp())
    return normal.log_prob(x) + normal.rsample()


def with_random_ops(self, x):
    h = F.dropout(self.linear(x).t(), 0.3).t() + torch.rand_like(x) + torch.randint(5, (6,))
    return h[torch.randperm(4)] * torch.bernoulli(x.sigmoid())


def with_modules_moved_and_made(self, x):
    return self.linear.to(x.device)(x) + nn.Linear(6, 6).double()(x)


def with_a_view_under_no_grad(self, x):
    h = self.linear(x)
    with torch.no_grad():
        first = h[0]
    return h * first


OUTSIDE = rows(6)


def with_transforms(self, x):
    return torch.vmap(torch.func.grad(lambda row: (row.dot(self.w) * self.linear(row + OUTSIDE)).sum()))(x)


@pytest.mark.filterwarnings("ignore:.*rule")
@pytest.mark.parametrize("forward", [value for name, value in globals().items() if name.startswith("with_")])
def test_like_the_uncompiled_model(forward):
    twins = Twins(Apply(forward))
    twins.call(rows())
    twins.call(rows())
    assert twins.compilations == 1


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*rule")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.GRU(6, 2),
        lambda: nn.utils.weight_norm(nn.Linear(6, 6).double()),
        lambda: nn.utils.spectral_norm(nn.Linear(6, 6).double()),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    ],
)
def test_layers_that_derive_their_weights(build):
    layer = build()
    with torch.no_grad():
        layer.double()(rows())  # Leaves derived weights that can be copied.
    twins = Twins(Apply(lambda self, x: self.layer(x), layer=layer))
    twins.call(rows(2, 2, 6))
    twins.call(rows(2, 2, 6))
    assert twins.compilations == 1


def test_capturing_leaves_the_model_and_the_generator_alone():
    model, x = Apply(lambda self, x: F.dropout(rebinds(self, x)[0])), rows()
    total, state = model.total, torch.get_rng_state()
    expected = total.clone()
    apir.capture(model, MESH, x)
    assert model.total is total and torch.equal(total, expected) and torch.equal(torch.get_rng_state(), state)
    assert all(type(each) is nn.Parameter and each.grad is None for each in model.parameters())
