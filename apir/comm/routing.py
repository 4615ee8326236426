"""Sending rows to the ranks of their experts and back, in numbers that are known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from apir.comm.collectives import Communicator
from apir.comm.transport import Group, Steps
from apir.ir.dims import Factor
from apir.ir.mesh import Axis


@dataclass(frozen=True)
class Routes:
    """A row whose expert does not exist stays at home, after those that arrive."""

    groups: Tensor
    """The expert of each row that this rank works on, in order."""
    order: Tensor
    """Sorts this rank's own rows by expert."""
    sent: list[int]
    """How many of its own rows are for each member of the axis, and how many are for none."""
    received: list[int]
    """How many rows come from each member, and how many stay."""
    regroup: Tensor | None
    """Sorts those by expert. None if all members have the same rows, so that none need arrive."""

    def __len__(self) -> int:
        return len(self.groups)


def route(
    comm: Communicator, group: Group, ids: Tensor, axis: Axis, experts: int, repeated: bool, what: str
) -> Steps[Routes]:
    place = group.index(comm.rank)
    shares = [Factor(experts, (axis,)).bounds({axis.name: index}) for index in range(axis.size)]
    first, count = shares[place]
    keys, order = ids.masked_fill((ids < 0) | (ids >= experts), experts).sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(experts + 2, device=ids.device))
    counts = ends.diff().split([*(size for _, size in shares), 1])
    if repeated:
        sent = torch.stack([each.sum() for each in counts]).tolist()
        return Routes(_own_rows(keys, sent, place), order, sent, [], None)
    arriving = yield from comm.all_to_all(counts[:-1], [(count,)] * axis.size, group, what)
    arriving.append(counts[-1])
    sizes = torch.stack([each.sum() for each in (*counts, *arriving)]).tolist()
    sent, received = sizes[: len(counts)], sizes[len(counts) :]
    labels = torch.tensor([*range(first, first + count)] * axis.size + [experts], device=ids.device)
    groups, regroup = labels.repeat_interleave(torch.cat(arriving), output_size=sum(received)).sort(stable=True)
    return Routes(groups, order, sent, received, regroup)


def dispatch(comm: Communicator, group: Group, x: Tensor, routes: Routes, what: str) -> Steps[Tensor]:
    if routes.regroup is None:
        return x.index_select(0, _own_rows(routes.order, routes.sent, group.index(comm.rank)))
    *parts, staying = x.index_select(0, routes.order).split(routes.sent)
    arrived = yield from _exchange(comm, group, parts, routes.received, what)
    return torch.cat([*arrived, staying]).index_select(0, routes.regroup)


def combine(comm: Communicator, group: Group, x: Tensor, routes: Routes, what: str) -> Steps[Tensor]:
    if routes.regroup is None:
        own, staying = x.split([routes.sent[group.index(comm.rank)], routes.sent[-1]])
        parts = [own] * len(group)
    else:
        *parts, staying = _unsorted(x, routes.regroup).split(routes.received)
    returned = yield from _exchange(comm, group, parts, routes.sent, what)
    return _unsorted(torch.cat([*returned, staying]), routes.order)


def _exchange(
    comm: Communicator, group: Group, parts: Sequence[Tensor], sizes: list[int], what: str
) -> Steps[list[Tensor]]:
    return comm.all_to_all(parts, [(size, *parts[0].shape[1:]) for size in sizes[:-1]], group, what)


def _own_rows(ordered: Tensor, sizes: list[int], place: int) -> Tensor:
    parts = ordered.split(sizes)
    return torch.cat([parts[place], parts[-1]])


def _unsorted(x: Tensor, order: Tensor) -> Tensor:
    return x.new_empty(x.shape).index_copy_(0, order, x)
