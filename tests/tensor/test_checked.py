"""Ops on sharded tensors refuse the values that they refuse on one device, on every rank."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from processes import run_in_processes
from torch import nn
from training import assert_same

import apir

X = torch.linspace(-1, 1, 16, dtype=torch.float64).view(4, 4)


@torch.library.custom_op("checked::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    if (x < 0).any():
        raise ValueError(f"one of {len(x)} rows is negative")
    return x.sqrt()


root.register_fake(torch.empty_like)
apir.rule(root, "... -> ...")


class Forgiving(nn.Module):
    def __init__(self, function, op_by_op):
        super().__init__()
        self.function, self.op_by_op, self.scale = function, op_by_op, nn.Parameter(torch.ones(4).double())

    def forward(self, x):
        if self.op_by_op:
            self.last = x.sum().item()
        try:
            return self.function(x * self.scale)
        except (ValueError, RuntimeError):
            return -x


@torch.no_grad()
def use_bad_values():
    warnings.simplefilter("ignore")
    mesh = apir.Mesh(dp=2)
    rows = apir.compile(Forgiving(torch.clone, False), mesh)(X)
    labels = (rows[:, 0] > 0.5) * 3
    for mode in (nullcontext(), torch.inference_mode()):
        with mode:
            assert apir.full(F.one_hot(labels, 4)).argmax(1).tolist() == [0, 0, 0, 3]
            with pytest.raises(RuntimeError, match="smaller than num_classes"):
                F.one_hot(labels, 3)
    with pytest.raises(RuntimeError, match="must be in the range"):
        torch.quantile(X, rows[:, 0])
    with pytest.raises(ValueError, match="one of 4 rows"):
        root(rows)
    columns = apir.compile(nn.Linear(4, 8).double(), apir.Mesh(tp=2), shard={"weight": ("tp", None)})(X)
    with pytest.raises(IndexError, match="out of bounds"):
        F.cross_entropy(columns, torch.tensor([0, 1, 2, 8]))
    for function in (root, lambda x: F.one_hot((x[:, 0] * 4).long(), 9)):
        for op_by_op in (False, True):
            model = apir.compile(Forgiving(function, op_by_op), mesh)
            for x in (X.abs(), X, X.abs()):
                assert_same(apir.full(model(x)), Forgiving(function, False)(x))


def test_embedded():
    use_bad_values()


@pytest.mark.slow
def test_on_two_ranks():
    run_in_processes(use_bad_values, 2)
