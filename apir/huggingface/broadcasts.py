"""The broadcasts of `accelerate.utils`. They see one process, and would leave each rank with its own value."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.utils import operations  # type: ignore[import-untyped]

from apir.containers import tensors_in
from apir.engine.adapters import Ranks
from apir.tensor import full


def broadcast_among(ranks: Ranks) -> None:
    """For the rest of the process. Scripts have imported the functions by now, so their code is replaced."""
    if not ranks.world.is_embedded:
        for original, own in ((operations.broadcast, _tensors), (operations.broadcast_object_list, _objects)):
            function = inspect.unwrap(original)
            function.__code__, function.__kwdefaults__ = _passing_on.__code__, {"_to": partial(own, ranks)}


def _passing_on(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


def _tensors(ranks: Ranks, tensor: Any, from_process: int = 0) -> Any:
    own = tensors_in(tensor)
    with torch.no_grad():
        sent = ranks.broadcast([full(each.detach()) for each in own], from_process)
        # Every rank writes, since ranks whose weights have been written unequally often are taken to have drifted.
        for each, value in zip(own, sent, strict=True):
            each.data.copy_(value)
    return tensor


def _objects(ranks: Ranks, object_list: list[Any], from_process: int = 0) -> list[Any]:
    object_list[:] = ranks.broadcast(full(object_list), from_process)
    return object_list
