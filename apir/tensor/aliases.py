"""Which tensors share their memory with another tensor or a NumPy array, and so must not get new memory."""

from __future__ import annotations

import gc
import inspect
import itertools
import sys
import traceback
from collections.abc import Hashable, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

from apir.tensor import torch_internals
from apir.tensor.shards import BaseShards, ReplicatedSource

_MOST_OBJECTS, _DEEPEST = 2**16, 8


def aliased(owners: Iterable[Tensor | BaseShards]) -> set[int]:
    """The ids of those whose memory overlaps another's, or can be reached by something that is not among them.

    The owners are distinct: replicated tensors, and bases that have a source, which stand for that source.
    """
    groups: dict[Hashable, list[Tensor | BaseShards]] = {}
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


def _is_shared(group: list[Tensor | BaseShards]) -> bool:
    if _memory_of(group[0])[1] > len(group):
        return True
    spans = sorted(map(_span, group)) if len(group) > 1 else []
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def _memory_of(owner: Tensor | BaseShards) -> tuple[Hashable, int]:
    """Its identity, and how many things refer to it."""
    if isinstance(owner, Tensor):
        return torch_internals.storage_and_users(owner)
    assert owner.source is not None
    if isinstance(owner.source, ReplicatedSource):
        return _memory_of(owner.source.tensor)
    # Each sharded tensor or view refers to its base once, and so does the argument here.
    users = sys.getrefcount(owner.source.base) - 1
    return id(owner.source.base), users + (owner.source.base.source is not None)


def _span(owner: Tensor | BaseShards) -> tuple[int, int]:
    if isinstance(owner, BaseShards):
        source = owner.source
        assert source is not None
        owner = source.tensor if isinstance(source, ReplicatedSource) else source.view_of(source.base.blank("meta"))
    start = int(owner.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(owner.shape, owner.stride())) if owner.numel() else 0
    return start * owner.itemsize, (start + length) * owner.itemsize


def in_arrays(tensors: Iterable[Tensor], root: object) -> set[int]:
    """The ids of those that lie in an array which `root` or the calling code can reach."""
    foreign = {
        id(each): each.untyped_storage().data_ptr()
        for each in tensors
        if each.is_cpu and each.layout is torch.strided and not each.untyped_storage().resizable()
    }
    addresses, found = set(foreign.values()), set[int]()
    for array in _arrays_near(root) if addresses else ():
        owner = array.base if isinstance(array.base, numpy.ndarray) else array
        start = owner.__array_interface__["data"][0]
        found.update(address for address in addresses if start <= address < start + owner.nbytes)
        if found == addresses:
            break
    return {key for key, address in foreign.items() if address in found}


def _arrays_near(root: object) -> Iterator[Any]:
    level = [root, *(each for frame, _ in traceback.walk_stack(sys._getframe()) for each in _variables(frame))]
    seen: set[int] = set()
    closed = (type, ModuleType, FunctionType, FrameType, Tensor)
    for _ in range(_DEEPEST):
        new = {id(each): each for each in level[:_MOST_OBJECTS] if id(each) not in seen}
        seen.update(new)
        yield from (each for each in new.values() if issubclass(type(each), numpy.ndarray))
        # Small containers first, so that a dataset does not crowd them out.
        parts = (gc.get_referents(each) for each in new.values() if not issubclass(type(each), closed))
        level = [each for part in sorted(parts, key=len) for each in part[:_MOST_OBJECTS]]


def _variables(frame: FrameType) -> list[Any]:
    if str(frame.f_globals.get("__name__")).partition(".")[0] in ("apir", "torch"):
        return []
    variables = [*(own := frame.f_locals).values(), *frame.f_globals.values()]
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(own) == 3:
        # Before Python 3.13 the frame keeps this copy, which would keep alive what the function deletes.
        own.clear()
    return variables
