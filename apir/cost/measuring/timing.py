"""Timing calls in turns, so that each finds the caches as an op of a real step does, and drift hits all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

ROUNDS = 20
_K = TypeVar("_K", bound=Hashable)
clock = time.perf_counter


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return clock()


def typical_seconds(calls: Mapping[_K, Callable[[], object]], device: torch.device) -> dict[_K, float]:
    """The mean of each, after a round to warm up. A step is a sum of many ops, so it pays for the slow turns too."""
    # Waiting for an accelerator takes longer than a small kernel.
    repeats = 1 if device.type == "cpu" else 10
    samples: dict[_K, list[float]] = {key: [] for key in calls}
    for _ in range(1 + ROUNDS):
        for key, call in calls.items():
            start = now(device)
            for _ in range(repeats):
                call()
            samples[key].append((now(device) - start) / repeats)
    return {key: statistics.fmean(times[1:]) for key, times in samples.items()}


def beyond(total: float, fixed: float) -> float:
    """What is left of a time after its fixed part. Noise must not make that nothing."""
    return max(total - fixed, total / 10)
