"""Finding where a job's steps begin, and timing them."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from time import perf_counter

import torch
from torch import Tensor

from apir.tensor import version_of

CALLS_TO_SEE_AN_UPDATE = 32
MIN_STEPS, MAX_STEPS, ENOUGH_SECONDS = 3, 8, 0.5


class Steps:
    """A step begins with the first training call after the weights have changed, so it holds a whole accumulation."""

    def __init__(self) -> None:
        self.count = 0
        self._versions: dict[int, int] = {}
        self._calls, self._sees_updates = 0, False

    def begins_one(self, weights: Sequence[Tensor], defers: bool) -> bool:
        """In a loop that is never seen to change them, each call that syncs its own gradients is a step."""
        versions = {id(each): version_of(each) for each in weights}
        begins = any(self._versions.get(key, version) != version for key, version in versions.items())
        self._versions = versions if begins else self._versions | versions
        self._calls, self._sees_updates = self._calls + 1, self._sees_updates or begins
        begins |= not self._sees_updates and not defers and self._calls > CALLS_TO_SEE_AN_UPDATE
        self.count += begins
        return begins


class Stopwatch:
    """A speed is input elements per second, so that batches may differ in size. It covers all that a step does."""

    def __init__(self) -> None:
        self._laps: list[tuple[int, float]] = []
        self._began: float | None = None
        self._work = 0

    def add(self, inputs: Sequence[Tensor]) -> None:
        self._work += sum(each.numel() for each in inputs) or 1

    def spoil(self) -> None:
        """The running step does not count."""
        self._began = None

    def lap(self, device: torch.device) -> float | None:
        """End a step and begin the next. After enough of them it returns their median speed, and stops."""
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        now = perf_counter()
        if self._began is not None and now > self._began:
            self._laps.append((self._work, now - self._began))
        self._began, self._work, laps = now, 0, self._laps
        if len(laps) < (MIN_STEPS if sum(seconds for _, seconds in laps) >= ENOUGH_SECONDS else MAX_STEPS):
            return None
        self._laps, self._began = [], None
        return statistics.median(work / seconds for work, seconds in laps)
