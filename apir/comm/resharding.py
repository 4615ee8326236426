"""Changing the layout of a tensor outside a compiled call, by the route that the passes would take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apir.analysis.routes import Hop, bucket_attrs, route, sender
from apir.comm.handshake import user_line
from apir.comm.rank import Rank, Started
from apir.comm.transport import Steps, dense
from apir.comm.world import World
from apir.dialect.collectives import Collective
from apir.errors import Error
from apir.ir.definition import lookup
from apir.ir.mesh import STAGE_AXIS
from apir.ir.shards import take
from apir.ir.types import TensorType

LocalShards = dict[int, Tensor]
"""By rank, for this process's ranks that hold the value. Ranks with the same shard share one tensor."""


def everywhere(world: World, tensor: Tensor) -> LocalShards:
    return dict.fromkeys(world.ranks, tensor)


def replicas(world: World, type: TensorType) -> list[list[int]]:
    """This process's ranks that hold a value, grouped by the shard that they hold."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in world.ranks:
        if type.is_held_at(at := world.mesh.coordinates(rank)):
            groups.setdefault(tuple(at[axis.name] for axis in sorted(type.axes)), []).append(rank)
    return list(groups.values())


def reshard(
    world: World,
    shards: LocalShards,
    source: TensorType,
    target: TensorType,
    device: torch.device,
    what: str,
    history: int = 0,
) -> LocalShards:
    """The results may share memory with the given shards. Ranks that exchange any must have the same `history`."""
    hops, groups = route(source, target), replicas(world, target)
    if any(hop.communicates for hop in hops):
        agree_on_source(world, source, str(target), what, history)
        shards = world.run({r: _follow_route(Rank(world, r, device), shards.get(r), hops, what) for r in world.ranks})
        return {rank: shards[group[0]] for group in groups for rank in group}
    sliced: LocalShards = {}
    for group in groups:
        shard, at = shards[group[0]], world.mesh.coordinates(group[0])
        for hop in hops:
            shard = take(shard, hop.attrs["dim"], hop.attrs["layout"].along(hop.attrs["axis"], at), at)
        sliced |= dict.fromkeys(group, shard)
    return sliced


def agree_on_source(world: World, source: TensorType, target: str, what: str, history: int) -> None:
    if differing := world.handshake(what, f"{source} to {target}", history).differing:
        raise Error(f"in {what} at {user_line()}, {describe_drift(str(source), differing[0])}")


def describe_drift(name: str, rank: int, first: int = 0) -> str:
    return (
        f"rank {rank} has given {name} other values than rank {first}. Every rank must make the same writes, loads and "
        "optimizer steps, with the same numbers and replicated tensors; move them out of any `if` on the rank, and "
        "give every rank the same seed"
    )


def reshard_together(
    world: World, items: Sequence[tuple[LocalShards, TensorType, TensorType]], device: torch.device, what: str
) -> list[LocalShards]:
    """`reshard` for many values, each given with its source and target. Their first reductions share buckets."""
    routes = [route(source, target) for _, source, target in items]
    world.handshake(what, "; ".join(f"{source} to {target}" for _, source, target in items))
    given = {rank: [shards.get(rank) for shards, _, _ in items] for rank in world.ranks}
    moved = world.run({r: _follow_routes(Rank(world, r, device), own, routes, what) for r, own in given.items()})
    return [
        {rank: moved[group[0]][index] for group in replicas(world, target) for rank in group}
        for index, (_, _, target) in enumerate(items)
    ]


def _follow_routes(
    rank: Rank, shards: list[Any], routes: Sequence[tuple[Hop, ...]], what: str
) -> Steps[list[Tensor | None]]:
    buckets: dict[tuple[Any, ...], list[int]] = {}
    for index, hops in enumerate(routes):
        is_reduction = bool(hops) and hops[0].op in ("dist.all_reduce", "dist.reduce_scatter")
        if is_reduction and hops[0].axis != STAGE_AXIS and hops[0].result.is_held_at(rank.coordinates):
            source = hops[0].source
            buckets.setdefault((hops[0].op, hops[0].axis, source.dtype, source.partials), []).append(index)
    started: dict[int, Started] = {}
    for (op, *_), indices in buckets.items():
        definition, hops = lookup(f"{op}_start")[0], tuple(routes[index][0] for index in indices)
        assert isinstance(definition, Collective)
        attrs = definition.local_attrs(tuple(hop.source for hop in hops), bucket_attrs(hops), rank.coordinates)
        start = getattr(rank, definition.name.removeprefix("dist."))
        started.update(zip(indices, start(*(shards[index] for index in indices), **attrs, what=what)))
    for index, hops in enumerate(routes):
        if index in started:
            [shards[index]], hops = (yield from rank.wait(started[index])), hops[1:]
        shards[index] = yield from _follow_route(rank, shards[index], hops, what)
    return shards


def _follow_route(rank: Rank, shard: Tensor | None, hops: tuple[Hop, ...], what: str) -> Steps[Tensor | None]:
    for hop in hops:
        definition = lookup(hop.op)[0]
        if not isinstance(definition, Collective):
            shard = yield from _transfer(rank, shard, hop, what)
        elif shard is not None and hop.result.is_held_at(rank.coordinates):
            attrs = definition.local_attrs((hop.source,), hop.attrs, rank.coordinates)
            if hop.axis == STAGE_AXIS:
                attrs["stages"] = hop.source.stages or ()
            method = getattr(rank, hop.op.removeprefix("dist."))
            shard = (yield from method(shard, **attrs, what=what)) if hop.communicates else method(shard, **attrs)
    return shard


def _transfer(rank: Rank, shard: Tensor | None, hop: Hop, what: str) -> Steps[Tensor | None]:
    own, holders = rank.coordinates[STAGE_AXIS], hop.source.stages or ()
    group = rank.world.mesh.group(rank.number, STAGE_AXIS)
    targets = [stage for stage in hop.result.stages or range(len(group)) if stage not in holders]
    if shard is not None and own in holders:
        message = dense(shard)
    else:
        message = torch.empty(hop.source.local_shape(rank.coordinates), dtype=hop.source.dtype, device=rank.device)
    senders = {group[stage]: group[sender(holders, stage)] for stage in targets}
    yield from rank.world.communicator(rank.number).transfer(message, senders, group, what)
    return message if own in targets else shard
