"""The most bytes that a process holds in tensors during a step, which is what the cost model predicts.

The first step does not count: it places the parameters, and has no optimizer state until its end.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apir.cost.units import bytes_text
from apir.frontend.inner_tensors import flat_state
from apir.kernels.torch_internals import is_profiling
from apir.tensor import ShardedTensor
from apir.tune.job import torch_internals

STEPS_GAUGED = 2
_MARK = "apir.tune: the step that counts"


class Gauge:
    """It counts from before the first step. `held` gives the tensors that may be older than that."""

    def __init__(self, device: torch.device, limit: float | None, held: Callable[[], Iterable[Tensor]]) -> None:
        self.peak: int | None = None
        self._device, self._held, self._steps = device, held, 0
        self._profile: torch.autograd.profiler.profile | None = None
        self._undo = contextlib.ExitStack()
        if device.type != "cpu":
            self._cap(limit)
        elif not is_profiling():
            self._profile = torch.autograd.profiler.profile(profile_memory=True)
            with _silenced():
                self._profile.__enter__()
            self._undo.callback(self._stop_profile)

    def end_step(self) -> None:
        self._steps += 1
        if self._device.type != "cpu" and self._steps == 1:
            torch.accelerator.reset_peak_memory_stats(self._device)
        elif self._device.type != "cpu":
            self.peak = torch.accelerator.max_memory_allocated(self._device)
        elif self._steps < STEPS_GAUGED:
            with torch.profiler.record_function(_MARK):
                pass
        elif (profile := self._stop_profile()) is not None:
            peak, counted = _peak(*torch_internals.allocations_in(profile, _MARK))
            self.peak = peak + self._older_bytes(counted)

    def close(self) -> None:
        self._undo.close()

    def _older_bytes(self, counted: Container[int]) -> int:
        sizes = {
            shard.data_ptr(): shard.nbytes
            for tensor in self._held()
            for shard in _host_shards(tensor)
            if shard.untyped_storage().data_ptr() not in counted
        }
        return sum(sizes.values())

    def _stop_profile(self) -> torch.autograd.profiler.profile | None:
        """None if a profiler of the user's has ended it."""
        profile, self._profile = self._profile, None
        if profile is None or not is_profiling():
            return None
        with _silenced():
            profile.__exit__(None, None, None)
        return profile

    def _cap(self, limit: float | None) -> None:
        """The allocator itself then fails, as on a device with so much memory."""
        module = torch.get_device_module(self._device)
        if limit is not None and hasattr(module, "get_per_process_memory_fraction"):
            before, total = module.get_per_process_memory_fraction(self._device), memory_of(self._device)
            self._undo.callback(module.set_per_process_memory_fraction, before, self._device)
            module.empty_cache()
            module.set_per_process_memory_fraction(min(limit / total, before), self._device)


def memory_of(device: torch.device) -> int:
    return torch.accelerator.get_memory_info(device)[1]


def state_of(models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    for model in models:
        yield from flat_state(model).values()
    for state in (state for optimizer in optimizers for state in optimizer.state.values()):
        yield from (each for each in (state.values() if isinstance(state, dict) else ()) if isinstance(each, Tensor))


def excess(peak: int | None, limit: float | None) -> str | None:
    if peak is None or limit is None or peak <= limit:
        return None
    return f"a step holds {bytes_text(peak)} ({peak} bytes) of tensors, and the limit is {bytes_text(limit)}"


def is_out_of_memory(error: BaseException | None) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if type(error) is RuntimeError and "DefaultCPUAllocator" in str(error):
            return True
        error = error.__cause__
    return False


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The profiler announces its start and its end on the error stream, from C++. All else is passed on."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stream:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(stream.fileno(), 2)
            held.seek(0)
            stream.writelines(line for line in held if not re.search(rb"\.cpp:[0-9]+\]", line))


def _peak(allocations: list[torch_internals.Allocation], start: int) -> tuple[int, Container[int]]:
    """And the blocks that are left. It goes by address: the freeing of an older block may come with a wrong size."""
    blocks: dict[int, int] = {}
    level = peak = 0
    for time, address, size in allocations:
        level += max(size, 0) - blocks.pop(address, 0)
        if size > 0:
            blocks[address] = size
        peak = max(peak, level) if time >= start else level
    return peak, blocks


def _host_shards(tensor: Tensor) -> list[Tensor]:
    shards = tensor._shards.base.distinct if isinstance(tensor, ShardedTensor) else [tensor]
    return [each for each in shards if each.is_cpu and each.layout is torch.strided]
