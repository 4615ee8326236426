"""`apir.fetch`: bringing a value from inside `forward` to the logs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import torch

from apir.errors import Error
from apir.frontend.sources import running_line

Fetched = list[tuple[str, torch.Tensor]]
_COLLECTED: ContextVar[Fetched | None] = ContextVar("fetched", default=None)


def fetch(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Put a copy of the tensor into the logs of the Engine's running step, and return the tensor."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(name, str) or not name:
        raise Error(f"at {running_line()}, apir.fetch takes a tensor and a name, as in apir.fetch(x, 'x')")
    if not torch.compiler.is_compiling() and (collected := _COLLECTED.get()) is not None:
        collected.append((name, tensor.detach().clone()))
    return tensor


@contextlib.contextmanager
def collecting() -> Iterator[Fetched]:
    collected: Fetched = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def deliver(fetched: Iterable[tuple[str, torch.Tensor]]) -> None:
    """What a captured call fetched, to whoever collects around it."""
    if (collected := _COLLECTED.get()) is not None:
        collected += fetched
