"""Copying many tensors from rank 0, in messages of bounded size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from apir.comm.link import Link
from apir.comm.tensors import SMALL_BYTES, dense, flatten, unflatten
from apir.comm.transport import Group, Steps

MAX_MESSAGE_BYTES = 16 * 2**20


def broadcast_all(link: Link, tensors: Sequence[Tensor], group: Group, what: str) -> Steps[None]:
    for batch in _batches(tensors):
        message = dense(batch[0]) if len(batch) == 1 else flatten(batch)
        yield from link.broadcast(message, group, what)
        if link.rank != group[0] and not (len(batch) == 1 and message.is_set_to(batch[0])):
            for x, values in zip(batch, unflatten(message.view(-1), [x.shape for x in batch])):
                _overwrite(x, values)


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors, or slices of them, for each message. Strides play no part: they may differ between ranks."""
    small: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for x in tensors:
        if x.is_meta or not x.numel():
            continue
        if x.nbytes >= SMALL_BYTES:
            yield from ([part] for part in _slices(x.data))
            continue
        batch = small.setdefault((x.dtype, x.device), [])
        batch.append(x.data)
        if len(batch) == MAX_MESSAGE_BYTES // SMALL_BYTES:
            yield small.pop((x.dtype, x.device))
    yield from small.values()


def _slices(x: Tensor) -> Iterator[Tensor]:
    if x.nbytes <= MAX_MESSAGE_BYTES:
        yield x
        return
    for half in x.chunk(2, dim=next(dim for dim, size in enumerate(x.shape) if size > 1)):
        yield from _slices(half)


def _overwrite(x: Tensor, values: Tensor) -> None:
    # An expanded tensor can be written only where each element is stored.
    stored = tuple(slice(None) if stride else slice(1) for stride in x.stride())
    with torch.inference_mode():
        x[stored].copy_(values[stored])
