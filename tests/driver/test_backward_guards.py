"""Backward code of the user's sees Python's state as it is when backward runs."""

import types

import pytest
import torch
from captured import Apply, Twins, rows
from processes import run_in_processes

import apir

MESHES = [apir.Mesh(dp=2), apir.Mesh(fsdp=2), apir.Mesh(pp=2)]
SHARED = types.SimpleNamespace(early=1.0, late=1.0)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.early, ctx.owner = owner.early, owner
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.early + 10 * ctx.owner.early + 100 * ctx.owner.late), None


def with_function(self, x):
    return self.linear(torch.dropout(Scale.apply(self.linear(x), SHARED), 0.3, True)).square().mean()


def with_hook(self, x):
    h, early = self.linear(x), SHARED.early
    h.register_hook(lambda gradient: gradient * (early + 100 * SHARED.late))
    self.total.add_(x.mean(0))
    return self.linear(h * self.total.clone()).square().mean()


def as_tensor(number):
    return torch.tensor(float(number), dtype=torch.float64)


@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.parametrize("forward", [with_function, with_hook])
@pytest.mark.parametrize("make", [float, as_tensor])
def test_state_set_between_forward_and_backward(mesh, forward, make):
    def use(model):
        SHARED.early, SHARED.late = make(1), make(2)
        first = model(x)
        SHARED.early = make(3)
        second = model(x)
        SHARED.early, SHARED.late = make(4), make(5)
        return first, second

    torch.manual_seed(0)
    twins, x = Twins(Apply(forward), mesh), rows()
    twins.agree(use)
    compilations = twins.compilations
    twins.agree(use)
    assert twins.compilations == compilations


def test_a_buffer_that_forward_updates_and_backward_reads():
    def forward(self, x):
        self.total = self.total + x.mean(0)
        self.count.add_(1)
        (h := self.linear(x)).register_hook(lambda gradient: gradient * self.total * self.count)
        return h

    model = Apply(forward)
    model.register_buffer("count", as_tensor(0))
    twins, x = Twins(model), rows()
    twins.call(x)
    twins.agree(lambda model: (model(x), model(x)))


@pytest.mark.slow
def test_with_symbolic_sizes():
    def use(model):
        SHARED.early = SHARED.late = 1.0
        loss = model(x)
        SHARED.late = 2.0
        return loss

    twins = Twins(Apply(with_function))
    for count in (4, 5, 6, 7, 8):
        x = rows(count, 6)
        twins.agree(use)
    assert twins.compilations == 4


def test_a_change_that_backward_does_not_read_compiles_nothing():
    def use(model):
        loss = model.train()(x)
        model.eval()
        return loss

    SHARED.early = SHARED.late = 1.0
    twins, x = Twins(Apply(with_function)), rows()
    twins.agree(use)
    assert twins.compilations == 1


def test_a_backward_that_can_no_longer_be_captured_raises():
    def forward(self, x):
        (h := self.linear(x)).register_hook(lambda gradient: gradient * (gradient.max().item() if self.reads else 1))
        return h.sum()

    model = apir.compile(Apply(forward, reads=False), MESHES[0])
    loss, model.reads = model(rows()), True
    with pytest.raises(apir.Error, match=r"test_backward_guards\.py:\d+, Python state has changed"):
        loss.backward()


def test_in_real_processes():
    run_in_processes(test_state_set_between_forward_and_backward, 2, apir.Mesh(fsdp=2), with_function, as_tensor)
