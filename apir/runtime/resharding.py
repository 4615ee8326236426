"""Changing the layout of a tensor outside a compiled call, by the route that the passes would take."""

from __future__ import annotations

import torch
from torch import Tensor

from apir.dialect.collectives import Collective
from apir.ir.definition import lookup
from apir.ir.mesh import STAGE_AXIS
from apir.ir.pieces import take
from apir.ir.types import TensorType
from apir.passes.routes import Hop, route, sender
from apir.runtime.comm import Steps, World
from apir.runtime.rank import Rank

Pieces = dict[int, Tensor]
"""By rank, for this process's ranks that hold the value. Ranks with the same piece share one tensor."""


def everywhere(world: World, tensor: Tensor) -> Pieces:
    return dict.fromkeys(world.ranks, tensor)


def replicas(world: World, type: TensorType) -> list[list[int]]:
    """This process's ranks that hold a value, grouped by the piece that they hold."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in world.ranks:
        if type.is_held_at(at := world.mesh.coordinates(rank)):
            groups.setdefault(tuple(at[axis.name] for axis in sorted(type.axes)), []).append(rank)
    return list(groups.values())


def reshard(
    world: World, pieces: Pieces, source: TensorType, target: TensorType, device: torch.device, what: str
) -> Pieces:
    """The results may share memory with the given pieces."""
    hops, groups = route(source, target), replicas(world, target)
    if any(hop.communicates for hop in hops):
        world.meet(what, f"{source} to {target}")
        pieces = world.run({r: _travel(world, r, pieces.get(r), hops, device, what) for r in world.ranks})
        return {rank: pieces[group[0]] for group in groups for rank in group}
    sliced = {}
    for group in groups:
        piece, at = pieces[group[0]], world.mesh.coordinates(group[0])
        for hop in hops:
            piece = take(piece, hop.attrs["dim"], hop.attrs["layout"].along(hop.attrs["axis"], at), at)
        sliced |= dict.fromkeys(group, piece)
    return sliced


def _travel(
    world: World, number: int, piece: Tensor | None, hops: tuple[Hop, ...], device: torch.device, what: str
) -> Steps[Tensor | None]:
    rank = Rank(world, number, device)
    for hop in hops:
        definition = lookup(hop.op)[0]
        if not isinstance(definition, Collective):
            piece = yield from _transfer(rank, piece, hop, world.mesh[STAGE_AXIS], what)
        elif piece is not None and hop.result.is_held_at(rank.coordinates):
            attrs = definition.local_attrs(hop.source, hop.attrs, rank.coordinates)
            method = getattr(rank, hop.op.removeprefix("dist."))
            piece = (yield from method(piece, **attrs, what=what)) if hop.communicates else method(piece, **attrs)
    for send in rank.sends:
        yield from send.wait()
    return piece


def _transfer(rank: Rank, piece: Tensor | None, hop: Hop, stages: int, what: str) -> Steps[Tensor | None]:
    own, holders = rank.coordinates[STAGE_AXIS], hop.source.stages or ()
    for stage in (stage for stage in hop.result.stages or range(stages) if stage not in holders):
        if piece is not None and own == sender(holders, stage):
            rank.send(piece, stage, what)
        elif own == stage:
            shape = hop.source.local_shape(rank.coordinates)
            piece = yield from rank.recv(shape, hop.source.dtype, sender(holders, stage), what)
    return piece
