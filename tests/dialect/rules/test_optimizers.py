"""Each of PyTorch's optimizers for dense gradients, on split parameters."""

import copy
import warnings

import pytest
import torch
from torch import nn, optim

import apir

OPTIONS = {
    optim.SGD: {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    optim.Adam: {"amsgrad": True},
    optim.RMSprop: {"centered": True, "momentum": 0.5},
}
OPTIMIZERS = [
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad, optim.Adadelta,
    optim.Adafactor, optim.ASGD, optim.RMSprop, optim.Rprop, optim.Muon, optim.LBFGS,
]  # fmt: skip


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_steps_equal_one_devices_and_every_op_has_a_rule(kind):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 7, bias=False), nn.Tanh(), nn.Linear(7, 3, bias=False)).double()
    compiled, x = apir.compile(copy.deepcopy(plain), apir.Mesh(tp=2)), torch.randn(5, 4).double()

    def train(model):
        optimizer = kind(
            model.parameters(), lr=0.01, **OPTIONS.get(kind, {"max_iter": 2} if kind is optim.LBFGS else {})
        )

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
        return apir.full(model.state_dict())

    with warnings.catch_warnings(action="error"):
        trained = train(compiled)
    assert apir.local(compiled[0].weight).shape == (4, 4)
    # Muon computes in bfloat16, where a sum in two parts rounds otherwise.
    torch.testing.assert_close(trained, train(plain), rtol=0, atol=1e-3 if kind is optim.Muon else 1e-10)
