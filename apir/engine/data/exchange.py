"""From the shares of all processes to one whole batch."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.comm import World
from apir.driver.api import from_local
from apir.engine.data.batches import Unlike, checksum, join_batches, leaves_of, moved, rows_in
from apir.engine.data.shares import Epoch, Share
from apir.errors import Error, warn
from apir.tensor.convert import map_tensors

_WHAT = "loading a batch"
BY_DATA_RANK = "cut the shards by mesh.data_rank and mesh.data_size, not by the rank"


class Whole(NamedTuple):
    parts: list[Any]
    """One batch, unless ready batches cannot be joined."""
    rows: list[int]
    items: int
    """How far it moves the position in the data."""


class _Header(NamedTuple):
    items: int
    order: int
    checksum: int
    form: Hashable
    """Equal where `from_local` can join the shares; None where it cannot."""
    rows: bytes | None
    is_last: bool


class Exchange:
    def __init__(self, world: World, device: torch.device) -> None:
        self.world, self._device, mesh = world, device, world.mesh
        self.is_alone = world.is_embedded or mesh.size == 1
        self._places = [0] if self.is_alone else list(map(mesh.data_rank_of, range(mesh.size)))
        self._leaders = [self._places.index(place) for place in range(max(self._places) + 1)]
        """The first rank of each data rank, whose rows count."""
        self.active: list[int] = []
        """The data ranks that may have more rows."""

    def begin(self) -> None:
        self.active = list(range(len(self._leaders)))

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.is_alone else self.world.gather_objects(value, _WHAT)

    def by_place(self, value: Any) -> tuple[list[Any], bool]:
        """Each data rank's value, and whether the ranks that share rows agree."""
        values = self.gather(value)
        led = [values[leader] for leader in self._leaders]
        return led, all(each == led[place] for each, place in zip(values, self._places))

    def whole(self, share: Share | None, epoch: Epoch, start: int, is_split: bool, is_sharded: bool) -> Whole | None:
        """None at the end of the data. Unless `is_split`, each process has loaded all of the batch."""
        if self.is_alone:
            return share and self._of(share.batches, share.items, epoch)
        share = share or Share(0, [], is_last=True)
        leaders = self._leaders if is_split else [0]
        headers = self.gather(self._header(share, is_split, self.world.ranks[0] in leaders))
        led = [headers[leader] for leader in leaders]
        agree = self._check(headers, [led[place if is_split else 0] for place in self._places], is_sharded)
        self.active = [place for place, header in enumerate(led) if not header.is_last]
        if not (items := sum(header.items for header in led)):
            return Whole([], [], 0) if self.active else None
        if not is_split and agree:
            return self._of(share.batches, items, epoch)
        if any(header.rows for header in led):
            rows = [row for header in led if header.rows for row in pickle.loads(header.rows)]
            return self._of([epoch.collate(rows, start)], items, epoch)
        if agree and led[0].form is not None and all(header.form == led[0].form for header in led):
            batch = from_local(moved(share.batches[0], self._device), self.world.mesh)
            return Whole([batch], [rows_in(batch)], items)
        sent = self.gather(map_tensors(torch.clone, share.batches) if self.world.ranks[0] in leaders else None)
        whole = self._of([batch for leader in leaders for batch in sent[leader]], items, epoch)
        if is_split and len(whole.parts) > 1:
            self._refuse_unlike(whole.parts)
        return whole

    def _header(self, share: Share, is_split: bool, is_leader: bool) -> _Header:
        total = 0
        if not is_split or len(self._places) > len(self._leaders):
            total = checksum(share.batches if share.rows is None else pickle.loads(share.rows))
        form = _form(share.batches[0]) if is_split and len(share.batches) == 1 else None
        return _Header(share.items, share.order, total, form, share.rows if is_leader else None, share.is_last)

    def _check(self, headers: list[_Header], leading: list[_Header], is_sharded: bool) -> bool:
        """Whether the ranks that share rows have loaded the same."""
        for rank, (header, leader) in enumerate(zip(headers, leading)):
            if is_sharded and header.items != leader.items:
                raise Error(f"rank {rank} has other rows than the ranks with its mesh.data_rank; {BY_DATA_RANK}")
            if not is_sharded and (header.items, header.order) != (leader.items, headers[0].order):
                raise Error(
                    f"rank {rank} has another batch than rank 0: its sampler or its stream differs. If each data rank "
                    "has a shard of its own, pass sharded=True; otherwise seed them alike"
                )
        if all(header.checksum == leader.checksum for header, leader in zip(headers, leading)):
            return True
        warn(
            "ranks that share rows have loaded different ones, so the first of them sends its own to the others. "
            f"Draw random numbers from the global generators of torch, NumPy or Python, and {BY_DATA_RANK}"
        )
        return False

    def _of(self, batches: list[Any], items: int, epoch: Epoch) -> Whole:
        try:
            batches = [join_batches(batches)]
        except Unlike:
            return Whole(moved(batches, self._device), list(map(rows_in, batches)), items)
        return Whole(moved(batches, self._device), [items if epoch.recipe.has_rows else rows_in(batches[0])], items)

    def _refuse_unlike(self, batches: Sequence[Any]) -> None:
        try:
            join_batches(batches)
        except Unlike as error:
            raise Error(
                f"the ranks' parts of a batch cannot be joined: {error}. Pass rows, a batch_size and a collate_fn "
                "that pads them"
            ) from None


def _form(batch: Any) -> Hashable:
    rows, leaves = rows_in(batch), leaves_of(batch)
    if not all(leaf is None or (isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,)) for leaf in leaves):
        return None
    names = tuple(batch) if isinstance(batch, Mapping) else ()
    return names, tuple(None if leaf is None else (leaf.dtype, leaf.shape[1:]) for leaf in leaves)
