"""Moving a tensor between any two layouts, of one mesh or two. A rank receives just the elements that it lacks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.analysis.routes import sender
from apir.comm.collectives import Communicator
from apir.comm.resharding import LocalShards, agree_on_source
from apir.comm.transport import Steps, unflatten
from apir.comm.world import World
from apir.ir.dims import Dim
from apir.ir.mesh import STAGE_AXIS, Coordinates, Mesh
from apir.ir.shards import runs_of
from apir.ir.types import TensorType


class Placed(NamedTuple):
    world: World
    type: TensorType
    ranks: tuple[int, ...] | None = None
    """If only some ranks have it. A source is then on one, in full."""


class Transfer(NamedTuple):
    source: Placed
    shards: LocalShards
    target: Placed
    outs: LocalShards
    """The target's shards, to be filled. Of embedded ranks that share one, only the first is listed."""


class _Box(NamedTuple):
    """Elements that two shards have in common, by their places in each."""

    in_source: tuple[slice, ...]
    in_target: tuple[slice, ...]


class _Part(NamedTuple):
    """One rank's share of a transfer."""

    sent: list[list[_Box]]
    received: list[list[_Box]]
    shard: Any
    out: Any


def move(transfers: Sequence[Transfer], device: torch.device, what: str, history: int = 0) -> None:
    """All processes call it. The values travel on `device`, each in the narrower of its two dtypes."""
    if not transfers:
        return
    targets = [(each.source[1:], each.target[1:], each.target.world.mesh) for each in transfers]
    agree_on_source(transfers[0].source.world, transfers[0].source.type, str(targets), what, history)
    # Embedded meshes may differ in size.
    world = max(transfers[0].source.world, transfers[0].target.world, key=lambda each: each.mesh.size)
    by_dtype: dict[torch.dtype, dict[int, list[_Part]]] = {}
    for source, shards, target, outs in transfers:
        dtype = min(source.type.dtype, target.type.dtype, key=lambda each: each.itemsize)
        target = target._replace(ranks=tuple(outs)) if world.is_embedded else target
        for rank in world.ranks:
            part = _Part(*_plan(source, target, rank, world.mesh.size), shards.get(rank), outs.get(rank))
            by_dtype.setdefault(dtype, {}).setdefault(rank, []).append(part)

    def swaps(rank: int) -> Steps[None]:
        for dtype, parts in by_dtype.items():
            yield from _swap(world.communicator(rank), parts[rank], torch.empty(0, dtype=dtype, device=device), what)

    world.run({rank: swaps(rank) for rank in world.ranks})


def _swap(comm: Communicator, parts: list[_Part], blank: Tensor, what: str) -> Steps[None]:
    peers = tuple(range(len(parts[0].sent)))
    sent = [[part.shard[box.in_source] for part in parts for box in part.sent[peer]] for peer in peers]
    received = [[part.out[box.in_target] for part in parts for box in part.received[peer]] for peer in peers]
    for out, values in zip(received[comm.rank], sent[comm.rank]):
        out.copy_(values)
    sent[comm.rank] = received[comm.rank] = []
    counts = [[sum(map(Tensor.numel, boxes)) for boxes in side] for side in (sent, received)]
    message = blank.new_empty(sum(counts[0]))
    for values, in_message in _laid_out_in(message, sent):
        in_message.copy_(values)
    message = yield from comm.all_to_all_rows(message, counts[0], counts[1], peers, what)
    for out, in_message in _laid_out_in(message, received):
        out.copy_(in_message)


def _laid_out_in(message: Tensor, by_peer: list[list[Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    boxes = list(itertools.chain(*by_peer))
    return zip(boxes, unflatten(message, [box.shape for box in boxes]) if boxes else ())


@lru_cache(maxsize=2**10)
def _plan(source: Placed, target: Placed, rank: int, size: int) -> tuple[list[list[_Box]], list[list[_Box]]]:
    """What a rank sends to each rank, and what it receives from each."""
    meshes, wanting = (source.world.mesh, target.world.mesh), set(range(size) if target.ranks is None else target.ranks)

    def boxes(giver: int, taker: int) -> list[_Box]:
        at = meshes[1].coordinates(taker)
        serves = giver in source.ranks if source.ranks else _serves(meshes[0], source.type, giver, taker)
        if not (serves and taker in wanting and target.type.is_held_at(at)):
            return []
        pairs = zip(source.type.dims, target.type.dims)
        overlaps = [_overlaps(held, meshes[0].coordinates(giver), wanted, at) for held, wanted in pairs]
        return [
            _Box(
                tuple(slice(start, start + length) for start, _, length in runs),
                tuple(slice(start, start + length) for _, start, length in runs),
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
