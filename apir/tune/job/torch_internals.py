"""The profiler's record of the CPU allocator, the only one that PyTorch keeps."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Allocation(NamedTuple):
    time: int
    address: int
    size: int
    """Negative where a block is freed."""


def allocations_in(profile: torch.autograd.profiler.profile, mark: str) -> tuple[list[Allocation], int]:
    """In order, and the time of the last `record_function(mark)`."""
    assert profile.kineto_results is not None
    events: list[Any] = list(profile.kineto_results.experimental_event_tree())
    found, marked = [], 0
    for event in events:
        if (name := event.name) != "[memory]":
            events += event.children
            marked = max(marked, event.start_time_ns) if name == mark else marked
        elif (fields := event.extra_fields).device.type == "cpu":
            found.append(Allocation(event.start_time_ns, fields.ptr, fields.alloc_size))
    return sorted(found, key=lambda each: each.time), marked
