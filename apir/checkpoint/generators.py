"""The default random generators, as one thing with a state."""

from __future__ import annotations

from typing import Any

import numpy
import torch

from apir.checkpoint.parts import RESERVED, Part
from apir.rng import get_global_states, set_global_states


class Generators:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        states = get_global_states(self._device)
        python, of_numpy = states.pop("python"), states.pop("numpy")
        return {"torch": states, "numpy": _without_arrays(of_numpy), "python": python}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_global_states({**state["torch"], "numpy": state["numpy"], "python": state["python"]}, self._device)


def generators_part(device: torch.device) -> Part:
    return Part((RESERVED, "generators"), Generators(device))


def _without_arrays(state: Any) -> Any:
    """`torch.load` refuses arrays by default, and a converted checkpoint should open with it."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, numpy.ndarray) else state
