"""Refusing optimizer state that followed its parameter to the meta device, where its values were lost."""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from apir.errors import Error

_checked: WeakSet[Optimizer] = WeakSet()


@cache
def check_state_before_first_steps() -> None:
    register_optimizer_step_pre_hook(_check_state)


def _check_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if optimizer in _checked:
        return
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and not parameter.is_meta and isinstance(state, dict):
            for name in (name for name, value in state.items() if isinstance(value, Tensor) and value.is_meta):
                raise Error(
                    f"{type(optimizer).__name__}'s state {name!r} was made or loaded while the model was on the meta "
                    "device, and has no values; make or load this optimizer after the model's first call"
                )
    _checked.add(optimizer)
