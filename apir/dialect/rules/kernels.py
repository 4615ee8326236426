"""Defining the few ops that rules need and PyTorch lacks. They are `torch.ops.apir`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("apir", "FRAGMENT")
ops: Any = torch.ops.apir


def define(schema: str, fake: Callable[..., Any]) -> Callable[[_F], _F]:
    """Make the function the op's kernel on every device. `fake` gives its results' shapes."""

    def register(kernel: _F) -> _F:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, fake, "Meta")
        return kernel

    return register
