"""The most memory that a training step holds in tensors: weights, optimizer state, activations and buffers."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from apir.runtime.comm.homes import bytes_at_home
from apir.runtime.comm.session import current_session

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
    at_home = bytes_at_home()
    with torch.profiler.profile(profile_memory=True) as profile:
        with _ops_unrecorded():
            step = _warmed_up(build())
        _take_most_borrowed()
        with torch.profiler.record_function(_MEASURED), _ops_unrecorded():
            step()
    assert profile.profiler is not None
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == _MEASURED)
    held = peak = 0
    for event in (event for event in events if event.name() == "[memory]"):
        held += event.nbytes()
        peak = max(peak, held) if event.start_ns() >= start else held
    # The profiler sees no weights in shared memory. A rank's own count, and so do those it is reading in their place.
    return peak + bytes_at_home() - at_home + _take_most_borrowed()


def _take_most_borrowed() -> int:
    most = 0
    for lender in filter(None, current_session().lenders.values() if dist.is_initialized() else ()):
        most, lender.most_borrowed = most + lender.most_borrowed, 0
    return most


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
