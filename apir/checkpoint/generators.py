"""The default random generators, as one thing with a state."""

from __future__ import annotations

import random
from typing import Any

import numpy
import torch

from apir.checkpoint.parts import RESERVED, Part
from apir.kernels.randomness import default_generator


class Generators:
    def __init__(self, device: torch.device) -> None:
        self._devices = {each.type: each for each in (device, torch.device("cpu"))}

    def state_dict(self) -> dict[str, Any]:
        own = {name: default_generator(device).get_state() for name, device in self._devices.items()}
        return {
            "torch": own,
            "numpy": _without_arrays(numpy.random.get_state(legacy=False)),
            "python": random.getstate(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._devices.keys() & state["torch"].keys():
            default_generator(self._devices[name]).set_state(state["torch"][name])
        numpy.random.set_state(state["numpy"])
        random.setstate(state["python"])


def generators_part(device: torch.device) -> Part:
    return Part((RESERVED, "generators"), Generators(device))


def _without_arrays(state: Any) -> Any:
    """`torch.load` refuses arrays by default, and a converted checkpoint should open with it."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, numpy.ndarray) else state
