"""Splitting optimizer state that was loaded whole, or made before its parameters were placed.

Whole state gives the same results, but every rank would keep all of it, and each step would gather into it.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from apir.tensor.convert import full
from apir.tensor.sharded import ShardedTensor, adopt, distinct_in


@cache
def split_state_before_steps() -> None:
    register_optimizer_step_pre_hook(_split_state)


@cache
def gather_state_before_steps() -> None:
    """For parameters that `apir.uncompile` has made plain again."""
    register_optimizer_step_pre_hook(_gather_state)


def move_state_before_steps() -> None:
    """For state that was loaded in pieces before it was known where its parameters would be."""
    split_state_before_steps()
    gather_state_before_steps()


def _gather_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for parameter, state in optimizer.state.items() if is_pytorchs(optimizer) else ():
        if type(parameter) is not ShardedTensor:
            state.update({name: full(value) for name, value in state.items() if type(value) is ShardedTensor})


def is_pytorchs(optimizer: Optimizer) -> bool:
    """Another optimizer may keep aliases of its state, which would no longer follow it."""
    return type(optimizer).__module__.startswith(f"{torch.optim.__name__}.")


def _split_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not is_pytorchs(optimizer):
        return
    for parameter, state in optimizer.state.items():
        if type(parameter) is not ShardedTensor:
            continue
        layout = parameter._shards.layout
        for name, value in state.items():
            is_elsewhere = value._shards.layout is not layout if type(value) is ShardedTensor else type(value) is Tensor
            # Step counts have no dimensions, and must stay plain even if their parameter has none either.
            if is_elsewhere and value.dim() and value.shape == parameter.shape and not value.requires_grad:
                pieces = distinct_in(layout, value, "splitting optimizer state")
                state[name] = adopt(layout, [piece.clone() for piece in pieces], value)
