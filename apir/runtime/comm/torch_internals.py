"""The communicators' use of PyTorch's private API."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch import UntypedStorage


def with_timeout(options: Any, timeout: timedelta) -> Any:
    """A backend's options have no public name for it."""
    options._timeout = timeout
    return options


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def swap_memory(one: UntypedStorage, other: UntypedStorage) -> None:
    """The two have equal sizes. Every tensor on one lies in the other's memory afterwards."""
    one._swap_data_ptr_(other)  # type: ignore[attr-defined]
