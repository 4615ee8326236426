"""The communicators' use of PyTorch's private API."""

from __future__ import annotations

from datetime import timedelta
from typing import Any


def with_timeout(options: Any, timeout: timedelta) -> Any:
    """A backend's options have no public name for it."""
    options._timeout = timeout
    return options
