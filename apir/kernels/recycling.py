"""Memory for large results on the CPU, used again once no tensor refers to it.

The C allocator gives its largest blocks back to the system as soon as they are freed, and faulting them in again can
take longer than computing them. Here the pages stay, but the system may take them when it runs short.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from apir.comm.torch_internals import is_profiling
from apir.kernels.heap import LARGEST_KEPT, is_keeping

SEGMENT_BYTES = 2**30
_MADV_FREE = 8  # Linux's number. Some builds of Python lack the name.


class Segment:
    """Results of any size take the first gap that fits, so they share pages."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self._taken: dict[int, int] = {}
        """The end of each block, by its start."""

    def lease(self, size: int) -> np.ndarray | None:
        """The block is free again when the array ends."""
        start, length = 0, size + -size % mmap.PAGESIZE
        for begin, end in sorted(self._taken.copy().items()):
            if start + length <= begin:
                break
            start = end
        if start + length > len(self._memory):
            return None
        self._taken[start] = start + length
        array = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(array, self._release, start, length, _shadow_of(size)).atexit = False
        return array

    def _release(self, start: int, length: int, _shadow: Any) -> None:
        with contextlib.suppress(OSError):
            self._memory.madvise(_MADV_FREE, start, length)
        del self._taken[start]


_segments: list[Segment] = []
_lock = threading.Lock()


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """As `like.new_empty(shape)`. It recycles only in a process that keeps its freed memory anyway."""
    size = math.prod(shape) * like.itemsize
    if size >= LARGEST_KEPT and like.is_cpu and is_keeping():
        with contextlib.suppress(OSError), _lock:
            # The storage keeps the array alive, so that ends with the last tensor, view or storage object.
            storage = torch.from_numpy(_lease(size)).untyped_storage()
            return like.new_empty(0).set_(storage, 0, tuple(shape))  # type: ignore[call-overload]
    return like.new_empty(tuple(shape))


def _shadow_of(size: int) -> Tensor | None:
    """A profiler sees only the allocator. For it, an untouched block stands for memory that comes from elsewhere."""
    return torch.empty(size, dtype=torch.uint8, device="cpu") if is_profiling() else None


def _lease(size: int) -> np.ndarray:
    for segment in _segments:
        if (array := segment.lease(size)) is not None:
            return array
    _segments.append(Segment(max(SEGMENT_BYTES, size + -size % mmap.PAGESIZE)))
    return _lease(size)
