"""A call that cannot be captured gives what the uncompiled model gives, side effects included."""

import collections
import dataclasses
import itertools
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from models import Residual, Transformer, rows, sentences, stirred
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import assert_mesh_changes_nothing, gradients, snapshot, train

pytestmark = pytest.mark.filterwarnings("ignore::apir.CaptureWarning")

MESH = "dp=2,fsdp=2,tp=2,pp=2"


class Net(nn.Module):
    """`middle(self, hidden)` runs between two layers."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.left, self.right, self.last = (Residual() for _ in range(4))
        self.norm = nn.BatchNorm1d(6, momentum=None)
        self.middle, self.seen, self.counter = middle, [], itertools.count()
        self.generator = torch.Generator().manual_seed(1)
        stirred(self)

    def forward(self, x, target):
        hidden = self.last(self.middle(self, self.first(x)))
        return F.mse_loss(hidden, target[: len(hidden)])


def loops(self, h):
    while h.norm().item() > 1:
        h = self.left(h) / 4
    return h


def drops_layers(self, h):
    for layer in (self.left, self.right):
        h = layer(h) if random.random() < 0.5 or numpy.random.rand() < 0.2 else h
    return h


def watches_backward(self, h):
    h.register_hook(lambda gradient: self.seen.append(gradient))
    return h


def clamps_a_weight(self, h):
    self.left.up.weight.data = self.left.up.weight.data.clamp(-0.2, 0.2)
    return self.left(h)


def routes_rows(self, h):
    mixed = torch.zeros_like(h)
    for number, expert in enumerate((self.left, self.right)):
        (chosen,) = torch.where(h[:, :2].argmax(1) == number)
        mixed.index_add_(0, chosen, expert(h[chosen]))
    return mixed


def while_loop(self, h):
    return (
        torch.while_loop(lambda n, h: n < 2, lambda n, h: (n + 1, self.left(h)), (torch.tensor(0), h))[1]
        * h.max().item()
    )


MIDDLES = {
    "if": lambda self, h: self.left(h) if h.sum().item() > 0 else self.right(h),
    "cond": lambda self, h: torch.cond(h[h > 0].sum() > 20, self.left, self.right, (h,)),
    "while_loop": while_loop,
    "while": loops,
    "mask": lambda self, h: self.left(h[h[:, 0] >= h[:, 0].mean()]),
    "item": lambda self, h: h / h.abs().max().item(),
    "tolist": lambda self, h: h * sum(h[0].tolist()) * float(h.detach().numpy().std()),
    "experts": routes_rows,
    "python random": drops_layers,
    "own generator": lambda self, h: h + torch.rand(h.shape, generator=self.generator),
    "sparse": lambda self, h: h + (h.max().item() * torch.eye(5, 6).to_sparse()).to_dense(),
    "iterator": lambda self, h: h * next(self.counter),
    "list": lambda self, h: self.seen.append(h.detach()) or F.dropout(h, 0.3),
    "backward hook": watches_backward,
    "running average": lambda self, h: self.norm(h),
    "data": clamps_a_weight,
    "checkpoint": lambda self, h: checkpoint(
        lambda h: F.dropout(self.left(h)) * h.max().item(), h, use_reentrant=False
    ),
    "weighted loss": lambda self, h: h * F.l1_loss(h, h.sin(), weight=h.detach().abs() * h.max().item()),
}


def trained(middle):
    def scenario(parallel):
        random.seed(0)
        numpy.random.seed(0)
        model = parallel(Net(middle))
        batches = [(x + shift, target) for (x, target), shift in zip(rows(5, 5), (2, -2))]
        return train(model, batches), model.seen, next(model.counter), random.random(), torch.rand(1)

    return scenario


@pytest.mark.parametrize("name", MIDDLES)
def test_on_all_axes_at_once(name):
    assert_mesh_changes_nothing(trained(MIDDLES[name]), MESH)


@pytest.mark.parametrize("mesh", ["dp=3", "fsdp=2", "tp=2", "pp=2"])
def test_on_each_axis(mesh):
    assert_mesh_changes_nothing(trained(routes_rows), mesh)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["fsdp=2,tp=2", "sp=2,pp=2"])
def test_captured_and_op_by_op_calls_alternate(mesh):
    def scenario(parallel):
        model, features = parallel(Transformer(depth=1, dropout=0.1)), []
        batch, results = sentences((3, 4))[0], []
        for _ in range(2):
            hook = model.layers[0].register_forward_hook(lambda module, args, output: features.append(output))
            loss = model(*batch)[0] + features[-1].square().mean()
            hook.remove()
            (loss + model(*batch)[0]).backward()
            results.append(gradients(model))
        return results, snapshot(features)

    assert_mesh_changes_nothing(scenario, mesh, rng="exact")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


class ChangesArguments(Residual):
    def forward(self, entries, record, pair, x):
        entries["y"] = super().forward(entries.pop("x") + record.x + pair.first)
        x.mul_(entries["y"].detach())
        return entries["y"].sum()


def test_the_caller_sees_changes_to_its_arguments_and_keeps_its_own_tensors():
    def scenario(parallel):
        (a, b), (c, d) = rows(4, 4)
        entries, record = {"x": a, "kept": b}, Batch(b.requires_grad_())
        pair = collections.namedtuple("Pair", "first second")(c, None)
        parallel(stirred(ChangesArguments()))(entries, record, pair, d).backward()
        assert record.x is b and entries["kept"] is b and type(d) is torch.Tensor
        return snapshot(entries), b.grad, d

    assert_mesh_changes_nothing(scenario, "dp=2,tp=2")
