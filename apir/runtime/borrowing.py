"""What `apir.rng` replaces, until its last importer has moved."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from apir.rng import fork_rng as borrowed  # MOVED
from apir.rng import get_global_states, set_global_states


def sources_for(device: torch.device) -> list[Any]:
    return [
        SimpleNamespace(
            get_state=lambda name=name: get_global_states(device)[name],
            set_state=lambda state, name=name: set_global_states({name: state}, device),
            borrowed=partial(borrowed, device, [name]),
        )
        for name in get_global_states(device)
    ]
