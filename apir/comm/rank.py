"""What a rank's generated code calls. The methods for ops of the IR take those ops' attributes."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from apir.comm import routing
from apir.comm.collectives import Communicator, HierarchicalReducer
from apir.comm.transport import Pending, Steps, unflatten
from apir.comm.world import World
from apir.ir.dims import Dim
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS, Axis
from apir.ir.shards import join, points, take
from apir.kernels.fused import LazyMatmul, LazyRows, Total

Started = tuple[Pending[list[Tensor]], int]
Kept = dict[torch.dtype, Tensor]
"""The gathered copies of one parameter that one rank keeps between calls."""


class Rank:
    def __init__(self, world: World, rank: int, device: torch.device) -> None:
        self.device, self.is_last = device, True
        self.coordinates = world.mesh.coordinates(rank) | {MICROBATCH_AXIS: 0}
        self.sends: list[Pending[None]] = []
        self.draws_full = False
        """Draw full tensors and keep a shard, so that random numbers do not depend on layouts."""
        self.posted: deque[Pending[Tensor]] = deque()
        """The receives of the running step that were begun ahead of it, in the order in which it needs them."""
        self.kept: Mapping[int, Kept] = {}
        self.world, self._comm = world, world.communicator(rank)
        self._groups = {axis: world.mesh.group(rank, axis) for axis in world.mesh}
        self._totals: dict[str, Any] = {}

    def begin(self, microbatch: int, is_last: bool, posted: Mapping[int, Pending[Tensor]]) -> None:
        """`is_last` says that every other micro-batch has been through the function that runs now."""
        self.posted = deque(posted[position] for position in sorted(posted))
        self.coordinates[MICROBATCH_AXIS] = microbatch
        self.is_last = is_last
        self.sends = []

    def slice(self, x: Tensor, axis: Axis, dim: int, layout: Dim) -> Tensor:
        return take(x, dim, layout, self.coordinates)

    def all_reduce(
        self,
        x: Tensor,
        axis: Axis,
        reduction: str,
        what: str,
        stages: Sequence[int] = (),
        overwrites: Sequence[int] = (),
    ) -> Steps[Tensor]:
        group = self._groups[axis.name]
        members = tuple(group[stage] for stage in stages) or group
        return self._comm.all_reduce(x, members, reduction, what, is_spare=bool(overwrites))

    def all_reduce_start(
        self,
        *bucket: Tensor,
        axis: Axis,
        reduction: str,
        what: str,
        hierarchical: bool = False,
        overwrites: Sequence[int] = (),
    ) -> list[Started]:
        group = self._groups[axis.name]
        pending = self._reducer(hierarchical).start_all_reduce(bucket, group, reduction, what, overwrites)
        return [(pending, index) for index in range(len(bucket))]

    def reduce_scatter_start(
        self,
        *bucket: Tensor,
        axis: Axis,
        reduction: str,
        dim: Sequence[int],
        layout: Sequence[Dim],
        what: str,
        hierarchical: bool = False,
    ) -> list[Started]:
        places = points([axis])
        parts = [[take(x, index, split, at) for at in places] for x, index, split in zip(bucket, dim, layout)]
        pending = self._reducer(hierarchical).start_reduce_scatter(parts, self._groups[axis.name], reduction, what)
        return [(pending, index) for index in range(len(bucket))]

    def all_gather_start(
        self,
        *bucket: Tensor,
        axis: Axis,
        source_dim: Sequence[int],
        source: Sequence[Dim],
        what: str,
        keep: Sequence[int] = (),
    ) -> list[Started]:
        kept = [self.kept.get(number, {}) for number in keep] or [{} for _ in bucket]
        missing = [i for i, x in enumerate(bucket) if x.dtype not in kept[i]]
        targets = [gather_layout(bucket[i].shape, axis, source_dim[i], source[i]) for i in missing]
        shards, counts = [bucket[i] for i in missing], [target.counts for target in targets]
        pending = self._comm.start_concatenating(shards, counts, self._groups[axis.name], what)
        dtypes = [x.dtype for x in bucket]

        def finish() -> Steps[list[Tensor]]:
            for index, target, flat in zip(missing, targets, (yield from pending.wait())):
                kept[index][dtypes[index]] = target.full(flat)
            return [copies[dtype] for copies, dtype in zip(kept, dtypes)]

        finishing = Pending(finish())
        return [(finishing, index) for index in range(len(bucket))]

    def _reducer(self, hierarchical: bool) -> Communicator | HierarchicalReducer:
        return HierarchicalReducer(self._comm, self.world.nodes()) if hierarchical else self._comm

    def wait(self, *started: Started) -> Steps[list[Tensor]]:
        results = []
        for pending, index in started:
            results.append((yield from pending.wait())[index])
        return results

    def all_gather(self, x: Tensor, axis: Axis, source_dim: int, source: Dim, what: str) -> Steps[Tensor]:
        target = gather_layout(x.shape, axis, source_dim, source)
        (flat,) = yield from self._comm.start_concatenating([x], [target.counts], self._groups[axis.name], what).wait()
        return target.full(flat)

    def reduce_scatter(self, x: Tensor, axis: Axis, reduction: str, dim: int, layout: Dim, what: str) -> Steps[Tensor]:
        parts = [take(x, dim, layout, at) for at in points([axis])]
        return self._comm.reduce_scatter(parts, self._groups[axis.name], reduction, what)

    def all_to_all(
        self, x: Tensor, axis: Axis, source_dim: int, source: Dim, dim: int, layout: Dim, what: str
    ) -> Steps[Tensor]:
        outgoing = [take(x, dim, layout, at) for at in points([axis])]
        shapes = gather_layout(outgoing[self.coordinates[axis.name]].shape, axis, source_dim, source).shapes
        parts = yield from self._comm.all_to_all(outgoing, shapes, self._groups[axis.name], what)
        return join(list(zip(points([axis]), parts)), source_dim, source)

    def route(self, ids: Tensor, axis: Axis, experts: int, what: str, repeated: bool = False) -> Steps[routing.Routes]:
        return routing.route(self._comm, self._groups[axis.name], ids, axis, experts, repeated, what)

    def all_to_all_dispatch(self, x: Tensor, routes: routing.Routes, axis: Axis, what: str) -> Steps[Tensor]:
        return routing.dispatch(self._comm, self._groups[axis.name], x, routes, what)

    def all_to_all_combine(self, x: Tensor, routes: routing.Routes, axis: Axis, what: str) -> Steps[Tensor]:
        return routing.combine(self._comm, self._groups[axis.name], x, routes, what)

    def send(self, x: Tensor, to: int, what: str) -> None:
        self.sends.append(self._comm.send(x, self._groups[STAGE_AXIS][to], what))

    def recv(self, shape: Sequence[int], dtype: torch.dtype, source: int, what: str) -> Steps[Tensor]:
        return (self.posted.popleft() if self.posted else self.start_recv(shape, dtype, source, what)).wait()

    def start_recv(self, shape: Sequence[int], dtype: torch.dtype, source: int, what: str) -> Pending[Tensor]:
        return self._comm.start_recv(tuple(shape), dtype, self.device, self._groups[STAGE_AXIS][source], what)

    def accumulate(self, x: Tensor | LazyMatmul | LazyRows, key: str, reduction: str) -> Tensor | None:
        """An all-reduce over micro-batches. The last one gets the result."""
        self._totals.setdefault(key, Total(reduction)).add(x)
        return self._totals.pop(key).result() if self.is_last else None

    def collect(self, x: Tensor, key: str, source_dim: int, source: Dim) -> Tensor | None:
        """An all-gather over micro-batches. The last one gets the result."""
        self._totals.setdefault(key, []).append((dict(self.coordinates), x))
        return join(self._totals.pop(key), source_dim, source) if self.is_last else None


class GatherLayout:
    """How gathered shards make the full tensor. `counts` are the elements of each member's shard."""

    def __init__(self, shape: tuple[int, ...], axis: Axis, index: int, dim: Dim) -> None:
        self._places, self._index, self._dim = points([axis]), index, dim
        self.shapes = [(*shape[:index], dim.local_size(at), *shape[index + 1 :]) for at in self._places]
        self.counts = tuple(map(math.prod, self.shapes))
        self._shape = (*shape[:index], dim.size, *shape[index + 1 :])
        self._is_in_order = math.prod(shape[:index]) == 1 and len(dim.segments) == 1 and bool(dim.segments[0][0].axes)

    def full(self, flat: Tensor) -> Tensor:
        """From the shards, end to end. Where it can, it is a view of them."""
        if self._is_in_order:
            return flat.view(self._shape)
        return join(list(zip(self._places, unflatten(flat, self.shapes))), self._index, self._dim)


gather_layout = lru_cache(4096)(GatherLayout)
