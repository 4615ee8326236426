"""Random numbers for one module's initializers."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy
import torch

from apir.rng import default_generator, fork_rng, own_generator


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    is_apart = device.type != "cpu" and threading.active_count() > 1
    with fork_rng(None if is_apart else device), own_generator(device) if is_apart else contextlib.nullcontext():
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        for each in {torch.device("cpu"), device}:
            default_generator(each).manual_seed(seed)
        yield
