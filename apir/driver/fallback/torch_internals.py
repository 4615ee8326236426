"""The uses of PyTorch's private API in eager fallback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode


@contextmanager
def without_modes(*modes: TorchFunctionMode) -> Iterator[None]:
    """Wherever they are in the stack. The model's own modes stay."""
    stack = _take_all()
    _push([each for each in stack if each not in modes])
    try:
        yield
    finally:
        _take_all()
        _push(stack)


def _take_all() -> list[TorchFunctionMode]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _push(modes: list[TorchFunctionMode]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
