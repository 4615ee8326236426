"""Rank 0 reads any box of any sharded tensor, while the other ranks wait for its requests and send their parts."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from apir.comm import World
from apir.errors import Error
from apir.ir.mesh import STAGE_AXIS, Coordinates, Mesh
from apir.ir.shards import runs_of
from apir.ir.types import TensorType
from apir.materialize.slots import local_shards
from apir.storage.boxes import Box, split
from apir.storage.lazy import LazyTensor, Source, lazy
from apir.tensor import ShardedTensor, type_of

T = TypeVar("T")
BLOCK_BYTES = 4 * 2**20
"""The most that travels at once."""
_EXCHANGE = threading.Lock()
"""The work may read on several threads, and the other ranks answer one request at a time."""


class _Request(NamedTuple):
    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class _Part(NamedTuple):
    in_shard: tuple[slice, ...]
    in_box: tuple[slice, ...]
    numel: int


def on_first_rank(
    world: World | None, tensors: Mapping[str, Tensor], work: Callable[[dict[str, LazyTensor]], T], what: str
) -> T | None:
    """Every rank calls it. Rank 0 does the work, on lazy tensors, and the others return None when that has ended.

    Without a world, the tensors are replicated, and each process that calls it does the work.
    """
    held = {name: _Held(name, tensor, world, what) for name, tensor in tensors.items()}
    if world is not None:
        world.handshake(what, repr([(name, str(each.type)) for name, each in held.items()]))
    if world is not None and world.ranks[0]:
        while isinstance(message := world.gather_objects(None, what)[0], _Request):
            held[message.name].exchange(message)
        if message is not None:
            raise Error(f"{what} failed on rank 0: {message}")
        return None
    try:
        result = work({name: lazy(each, each.type.shape, each.type.dtype) for name, each in held.items()})
    except Exception as error:
        # The other ranks have had the same error, or are gone.
        if world is not None and not any(each.is_exchanging for each in held.values()):
            world.gather_objects(str(error) if isinstance(error, Error) else repr(error), what)
        raise
    finally:
        for each in held.values():
            each.has_ended = True
    if world is not None:
        world.gather_objects(None, what)
    return result


def lazy_here(tensor: Tensor) -> LazyTensor:
    """Of one that this process has in full, on any device."""
    return lazy(_Held("", tensor, None, ""), tensor.shape, tensor.dtype)


class _Held(Source):
    has_ended = False

    def __init__(self, name: str, tensor: Tensor, world: World | None, what: str) -> None:
        self._name, self._tensor, self._world, self._what = name, tensor, world, what
        self.type, self._shards, self.is_exchanging = type_of(tensor), local_shards(tensor), False
        self._is_local = not isinstance(tensor, ShardedTensor) or tensor.world.is_embedded or self.type.is_replicated

    def read(self, boxes: list[Box]) -> None:
        if self.has_ended:
            raise Error(f"this copy of {self._name} has no values, since the call that made it failed ({self._what})")
        for offsets, target in (part for box in boxes for part in split(box, BLOCK_BYTES // self._tensor.itemsize)):
            request = _Request(self._name, offsets, tuple(target.shape))
            for at, shard in self._shards:
                for part in _parts(self.type, at, request):
                    target[part.in_box].copy_(shard[part.in_shard])
            if not self._is_local:
                assert self._world is not None
                with _EXCHANGE:
                    self.is_exchanging = True
                    self._world.gather_objects(request, self._what)
                    received = self.exchange(request)
                    self.is_exchanging = False
                for part, values in received:
                    target[part.in_box].copy_(values.view(target[part.in_box].shape))

    def exchange(self, request: _Request) -> list[tuple[_Part, Tensor]]:
        """On rank 0, what the others have sent."""
        tensor: Any = self._tensor
        world, (rank,), everyone = tensor.world, tensor.world.ranks, tuple(range(tensor.world.mesh.size))
        sent = self._sent_by(world.mesh, rank, request)
        received = [[] if rank else self._sent_by(world.mesh, peer, request) for peer in everyone]
        message = torch.empty(_count(sent), dtype=tensor.dtype, device=tensor.device)
        for part, room in zip(sent, message.split_with_sizes([part.numel for part in sent])):
            values = self._shards[0][1][part.in_shard]
            room.view(values.shape).copy_(values)
        counts = [len(message), *[0] * (len(everyone) - 1)], list(map(_count, received))
        steps = world.communicator(rank).all_to_all_rows(message, *counts, everyone, self._what)
        parts = list(itertools.chain(*received))
        return list(zip(parts, world.run({rank: steps})[rank].split_with_sizes([part.numel for part in parts])))

    def _sent_by(self, mesh: Mesh, rank: int, request: _Request) -> list[_Part]:
        """The first rank that holds a shard sends it, unless that is rank 0."""
        at, splitting = mesh.coordinates(rank), {axis.name for axis in self.type.split_axes}
        first = {STAGE_AXIS: min(self.type.stages)} if self.type.stages else {}
        is_first = all(place == first.get(axis, 0) for axis, place in at.items() if axis not in splitting)
        return _parts(self.type, at, request) if rank and is_first else []


def _count(parts: Sequence[_Part]) -> int:
    return sum(part.numel for part in parts)


def _parts(type: TensorType, at: Coordinates, request: _Request) -> list[_Part]:
    """What a shard has of the box."""
    by_dim = [
        [
            (slice(place + first - start, place + end - start), slice(first - offset, end - offset), end - first)
            for start, place, length in runs_of(dim, at)
            if (first := max(start, offset)) < (end := min(start + length, offset + size))
        ]
        for dim, offset, size in zip(type.dims, request.offsets, request.sizes)
    ]
    return [
        _Part(tuple(run[0] for run in runs), tuple(run[1] for run in runs), math.prod(run[2] for run in runs))
        for runs in itertools.product(*by_dim)
    ]
