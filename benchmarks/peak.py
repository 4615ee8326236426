"""The most memory that a training step holds in tensors: weights, optimizer state, activations and buffers."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch

WARM_UP = 1
_MEASURED = "measured step"


def peak_tensor_bytes(build: Callable[[], Callable[[], object]], device: torch.device) -> int:
    """`build` makes the model and returns its step. Counting starts before that; the peak is a late step's."""
    gc.collect()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        step = _warmed_up(build())
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        with _ops_unrecorded():
            step = _warmed_up(build())
        with torch.profiler.record_function(_MEASURED), _ops_unrecorded():
            step()
    assert profile.profiler is not None
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == _MEASURED)
    held = peak = 0
    for event in (event for event in events if event.name() == "[memory]"):
        held += event.nbytes()
        peak = max(peak, held) if event.start_ns() >= start else held
    return peak


@contextlib.contextmanager
def _ops_unrecorded() -> Iterator[None]:
    """The profiler still sees allocations. Recording each op too would slow down tracing and compiling."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def _warmed_up(step: Callable[[], object]) -> Callable[[], object]:
    for _ in range(WARM_UP):
        step()
    gc.collect()
    return step
