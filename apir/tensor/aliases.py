"""Which tensors share their memory with something else, and so must not get new memory."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from apir.tensor import torch_internals
from apir.tensor.shards import Base, Plain


def aliased(owners: Iterable[Tensor | Base]) -> set[int]:
    """The ids of those whose memory overlaps another's, or can be reached by something that is not among them.

    The owners are distinct: plain tensors, and bases that have a source, which stand for that source.
    """
    groups: dict[Hashable, list[Tensor | Base]] = {}
    for owner in owners:
        groups.setdefault(_memory_of(owner)[0], []).append(owner)
    return {id(each) for group in groups.values() if _is_shared(group) for each in group}


def has_held_gradient(parameters: Iterable[Tensor]) -> bool:
    """Whether a `.grad` can be read by another way than through its parameter."""
    with_gradient = [each for each in parameters if each.is_leaf and each.grad is not None]
    probe = torch.empty(0, device="cpu")
    probe.grad = torch.empty_like(probe)
    if any(sys.getrefcount(each.grad) > sys.getrefcount(probe.grad) for each in with_gradient):
        return True
    gradients: list[Any] = [each.grad for each in with_gradient]
    if any(sys.getrefcount(each._shards.base) > 2 for each in gradients if hasattr(each, "_shards")):
        return True
    return bool(aliased(each for each in gradients if type(each) is Tensor and each.layout is torch.strided))


def _is_shared(group: list[Tensor | Base]) -> bool:
    if _memory_of(group[0])[1] > len(group):
        return True
    spans = sorted(map(_span, group)) if len(group) > 1 else []
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def _memory_of(owner: Tensor | Base) -> tuple[Hashable, int]:
    """Its identity, and how many things refer to it."""
    if isinstance(owner, Tensor):
        return torch_internals.storage_and_users(owner)
    assert owner.source is not None
    if isinstance(owner.source, Plain):
        return _memory_of(owner.source.tensor)
    # Each sharded tensor or view refers to its base once, and so does the argument here.
    users = sys.getrefcount(owner.source.base) - 1
    return id(owner.source.base), users + (owner.source.base.source is not None)


def _span(owner: Tensor | Base) -> tuple[int, int]:
    if isinstance(owner, Base):
        source = owner.source
        assert source is not None
        return _span(source.tensor if isinstance(source, Plain) else source.view_of(source.base.blank("meta")))
    start = int(owner.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(owner.shape, owner.stride())) if owner.numel() else 0
    return start * owner.itemsize, (start + length) * owner.itemsize
