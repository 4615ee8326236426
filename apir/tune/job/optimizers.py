"""A script's optimizers, which it never shows to apir, and how much state they keep."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apir.planner.rough import OPTIMIZER_STATES
from apir.runtime.borrowing import borrowed

_PROBE = (64, 64)


def optimizers_of(models: Iterable[nn.Module]) -> list[Optimizer]:
    parameters = {id(each) for model in models for each in model.parameters()}
    # A wrapper has no groups of its own.
    alive = (each for each in gc.get_objects() if issubclass(type(each), Optimizer) and "param_groups" in vars(each))
    return [each for each in alive if any(id(p) in parameters for group in each.param_groups for p in group["params"])]


def states_kept(optimizers: Sequence[Optimizer]) -> int:
    """How many copies of the weights their state comes to, found by a small step: 2 for Adam, 0 for plain SGD."""
    try:
        return min(map(_probed, optimizers), default=OPTIMIZER_STATES)
    except Exception:
        return OPTIMIZER_STATES


def _probed(optimizer: Optimizer) -> int:
    with torch.inference_mode(False), borrowed():
        parameter, probe = nn.Parameter(torch.ones(_PROBE, device="cpu")), object.__new__(type(optimizer))
        group = {key: value for key, value in optimizer.param_groups[0].items() if not key.startswith("param")}
        Optimizer.__init__(probe, [parameter], group | {"lr": 0.0, "capturable": False})
        parameter.grad = torch.ones_like(parameter)
        probe.step()
    return round(sum(x.nbytes for x in probe.state[parameter].values() if isinstance(x, Tensor)) / parameter.nbytes)
