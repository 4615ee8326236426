"""Moving a tensor between any two layouts, of one mesh or two. A rank receives just the elements that it lacks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from apir.analysis.routes import sender
from apir.comm.collectives import Communicator
from apir.comm.resharding import LocalShards, agree_on_source
from apir.comm.transport import Steps
from apir.comm.world import World
from apir.ir.dims import Dim
from apir.ir.mesh import STAGE_AXIS, Coordinates, Mesh
from apir.ir.shards import runs_of
from apir.ir.types import TensorType


class Placed(NamedTuple):
    world: World
    type: TensorType


class _Box(NamedTuple):
    """Elements that two shards have in common, by their places in each."""

    in_source: tuple[slice, ...]
    in_target: tuple[slice, ...]
    numel: int


def move(
    source: Placed,
    shards: LocalShards,
    target: Placed,
    outs: LocalShards,
    device: torch.device,
    what: str,
    history: int = 0,
    receivers: tuple[int, ...] | None = None,
) -> None:
    """Fill `outs`, which are shards of the target. They travel on `device`, in the narrower of the two dtypes.

    All processes call it. With `receivers`, only those ranks get their shards.
    """
    agree_on_source(source.world, source.type, f"{target.type} of {target.world.mesh}", what, history)
    # Embedded meshes may differ in size.
    world = max(source.world, target.world, key=lambda each: each.mesh.size)
    dtype = min(source.type.dtype, target.type.dtype, key=lambda each: each.itemsize)
    blank = torch.empty(0, dtype=dtype, device=device)
    receivers = tuple(outs) if receivers is None and world.is_embedded else receivers
    plans = {rank: _plan(source, target, receivers, rank, world.mesh.size) for rank in world.ranks}
    world.run({r: _swap(world.communicator(r), *plans[r], shards.get(r), outs.get(r), blank, what) for r in plans})


def _swap(
    comm: Communicator,
    sent: list[list[_Box]],
    received: list[list[_Box]],
    shard: Tensor | None,
    out: Tensor | None,
    blank: Tensor,
    what: str,
) -> Steps[None]:
    counts = [
        [0 if peer == comm.rank else sum(box.numel for box in boxes) for peer, boxes in enumerate(side)]
        for side in (sent, received)
    ]
    message = blank.new_empty(sum(counts[0]))
    for box, part in _parts(message, sent, comm.rank):
        assert shard is not None
        values = shard[box.in_source]
        part.view(values.shape).copy_(values)
    message = yield from comm.all_to_all_rows(message, counts[0], counts[1], tuple(range(len(sent))), what)
    for box in received[comm.rank]:
        assert shard is not None and out is not None
        out[box.in_target].copy_(shard[box.in_source])
    for box, part in _parts(message, received, comm.rank):
        assert out is not None
        values = out[box.in_target]
        values.copy_(part.view(values.shape))


def _parts(message: Tensor, by_peer: Sequence[list[_Box]], rank: int) -> Iterator[tuple[_Box, Tensor]]:
    boxes = [box for peer, boxes in enumerate(by_peer) if peer != rank for box in boxes]
    return zip(boxes, message.split_with_sizes([box.numel for box in boxes]) if boxes else ())


@lru_cache(maxsize=2**10)
def _plan(
    source: Placed, target: Placed, receivers: tuple[int, ...] | None, rank: int, size: int
) -> tuple[list[list[_Box]], list[list[_Box]]]:
    """What a rank sends to each rank, and what it receives from each."""
    meshes, wanting = (source.world.mesh, target.world.mesh), set(range(size) if receivers is None else receivers)

    def boxes(giver: int, taker: int) -> list[_Box]:
        at = meshes[1].coordinates(taker)
        if taker not in wanting or not target.type.is_held_at(at) or not _serves(meshes[0], source.type, giver, taker):
            return []
        pairs = zip(source.type.dims, target.type.dims)
        overlaps = [_overlaps(held, meshes[0].coordinates(giver), wanted, at) for held, wanted in pairs]
        return [
            _Box(
                tuple(slice(start, start + length) for start, _, length in runs),
                tuple(slice(start, start + length) for _, start, length in runs),
                math.prod(length for _, _, length in runs),
            )
            for runs in itertools.product(*overlaps)
        ]

    return [boxes(rank, peer) for peer in range(size)], [boxes(peer, rank) for peer in range(size)]


def _serves(mesh: Mesh, type: TensorType, giver: int, taker: int) -> bool:
    """Of the replicas of a shard, the one that is nearest to the taker does. That may be the taker itself."""
    nearest, splitting = mesh.coordinates(taker), {axis.name for axis in type.split_axes}
    if type.stages is not None:
        nearest[STAGE_AXIS] = sender(type.stages, nearest[STAGE_AXIS])
    at = mesh.coordinates(giver)
    return giver < mesh.size and all(at[axis] == nearest[axis] for axis in mesh if axis not in splitting)


def _overlaps(held: Dim, held_at: Coordinates, wanted: Dim, wanted_at: Coordinates) -> list[tuple[int, int, int]]:
    """Each common run's start in the one shard, its start in the other, and its length."""
    found = []
    for (start, place, length), (other, other_place, other_length) in itertools.product(
        runs_of(held, held_at), runs_of(wanted, wanted_at)
    ):
        if (first := max(start, other)) < (end := min(start + length, other + other_length)):
            found.append((place + first - start, other_place + first - other, end - first))
    return found
