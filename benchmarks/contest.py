"""Sides that take turns in the same processes, and so share threads, allocator settings and the machine's load."""

import copy
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from peak import peak_tensor_bytes
from torch import Tensor
from trainers import Step, Trainer

from apir.runtime.comm.shared_memory import bytes_in_use


@dataclass
class Task:
    model: Any
    """Each side gets a copy."""
    batches: Sequence[tuple[Tensor, Tensor]]
    expected: Sequence[float]
    """The first losses of the plain model on one device."""
    warm_up: int
    heat: int
    """The number of steps that decide between two settings of one tool."""


class Side:
    """All ranks make it together. It is warm by then, and has its peak memory."""

    def __init__(self, name: str, trainer: Trainer, task: Task) -> None:
        self.name, self._task = name, task
        self._losses: list[list[float]] = []
        self._device = task.batches[0][0].device
        self._step: Step

        def build() -> Callable[[], object]:
            self._step = trainer(copy.deepcopy(task.model))
            return self.timed_step

        peak = peak_tensor_bytes(build, self._device) + (bytes_in_use() if name.startswith("apir") else 0)
        self.peak_bytes: int = max(_from_all_ranks(peak))
        while len(self._losses) < task.warm_up:
            self.timed_step()

    def timed_step(self) -> float:
        batch = self._task.batches[len(self._losses) % len(self._task.batches)]
        dist.barrier()
        start = time.perf_counter()
        losses = self._step(*batch)
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        self._losses.append([loss.item() for loss in losses])
        return seconds

    def loss_error(self) -> float:
        steps = ([loss for own in ranks for loss in own] for ranks in zip(*_from_all_ranks(self._losses)))
        errors = [abs(statistics.fmean(losses) - loss) for losses, loss in zip(steps, self._task.expected)]
        return torch.tensor(errors).max().item()  # Python's max would drop a NaN.


def take_turns(sides: Iterable[Side], rounds: int) -> dict[Side, list[float]]:
    """The seconds of each side's steps, on the slower rank."""
    seconds: dict[Side, list[float]] = {side: [] for side in sides}
    for index in range(rounds):
        # The order changes, so that no side always inherits the same neighbour's caches and heap.
        for side in list(seconds)[:: 1 if index % 2 else -1]:
            seconds[side].append(side.timed_step())
    return {side: list(map(max, zip(*_from_all_ranks(own)))) for side, own in seconds.items()}


def fastest(first: Side, others: dict[str, Trainer], task: Task) -> Side:
    """Each challenger meets the best so far in a heat. Its times are then dropped, as they favour the winner."""
    best = first
    for name, trainer in others.items():
        seconds = take_turns([best, Side(name, trainer, task)], task.heat)
        medians = {side: statistics.median(each) for side, each in seconds.items()}
        if dist.get_rank() == 0:
            print("  heat:", "; ".join(f"{side.name} {1000 * s:.1f} ms" for side, s in medians.items()), flush=True)
        best = min(medians, key=medians.__getitem__)
        del seconds, medians
    return best


def product_rate(device: torch.device, size: int) -> float:
    """Operations per second of large float32 products on all ranks at once: the best of a few."""
    matrix, times = torch.randn(size, size, device=device), []
    for _ in range(6):
        dist.barrier()
        start = time.perf_counter()
        torch.mm(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return sum(_from_all_ranks(2 * size**3 / min(times)))


def _from_all_ranks(own: Any) -> list[Any]:
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered
