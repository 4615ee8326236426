"""What a rank's generated code calls. The methods for ops of the IR take those ops' attributes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from apir.comm import routing, sequence
from apir.comm.collectives import Communicator, HierarchicalReducer
from apir.comm.splits import split_of
from apir.comm.transport import Pending, Steps, dense
from apir.comm.world import World
from apir.ir.dims import Dim
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS, Axis
from apir.ir.shards import put, take
from apir.kernels.fused import LazyMatmul, LazyRows, Total
from apir.kernels.updates import UndoLog

Started = tuple[Pending[list[Tensor]], int]
Kept = dict[torch.dtype, Tensor]
"""The gathered copies of one parameter that one rank keeps between calls."""


class Rank:
    def __init__(self, world: World, rank: int, device: torch.device) -> None:
        self.number, self.device, self.is_last = rank, device, True
        self.coordinates = world.mesh.coordinates(rank) | {MICROBATCH_AXIS: 0}
        self.sends: list[Pending[None]] = []
        self.draws_full = False
        """Draw full tensors and keep a shard, so that random numbers do not depend on layouts."""
        self.posted: deque[Pending[Tensor]] = deque()
        """The receives of the running step that were begun ahead of it, in the order in which it needs them."""
        self.kept: Mapping[int, Kept] = {}
        self.undo_log: UndoLog | None = None
        self.holds_sends = False
        """Start a step's sends only when it ends or waits for another stage. A device that loads a kernel first waits
        for all that are running, and a send runs until it is received."""
        self._held: list[tuple[Tensor, int, str]] = []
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
        if axis.name == STAGE_AXIS:
            self.release_sends()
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
        splits = [split_of(x.shape, axis, index, each) for x, index, each in zip(bucket, dim, layout)]
        pending = self._reducer(hierarchical).start_scattering(bucket, splits, self._groups[axis.name], reduction, what)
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
        splits = [split_of(bucket[i].shape, axis, source_dim[i], source[i]) for i in missing]
        pending = self._comm.start_joining([bucket[i] for i in missing], splits, self._groups[axis.name], what)
        dtypes = [x.dtype for x in bucket]

        def finish() -> Steps[list[Tensor]]:
            for index, full in zip(missing, (yield from pending.wait())):
                kept[index][dtypes[index]] = full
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
        split = split_of(x.shape, axis, source_dim, source)
        return (yield from self._comm.start_joining([x], [split], self._groups[axis.name], what).wait())[0]

    def reduce_scatter(self, x: Tensor, axis: Axis, reduction: str, dim: int, layout: Dim, what: str) -> Steps[Tensor]:
        return self._comm.scatter(x, split_of(x.shape, axis, dim, layout), self._groups[axis.name], reduction, what)

    def all_to_all(
        self, x: Tensor, axis: Axis, source_dim: int, source: Dim, dim: int, layout: Dim, what: str
    ) -> Steps[Tensor]:
        if dim == source_dim:
            return sequence.redistribute(self._comm, self._groups[axis.name], x, axis, dim, source, layout, what)
        cut = split_of(x.shape, axis, dim, layout)
        joined = split_of(cut.shard_shape(self.coordinates[axis.name]), axis, source_dim, source)
        return self._comm.resplit(x, cut, joined, self._groups[axis.name], what)

    def all_to_all_heads(self, x: Tensor, axis: Axis, **attrs: Any) -> Steps[Tensor]:
        return sequence.to_heads(self._comm, self._groups[axis.name], x, axis, **attrs)

    def all_to_all_sequence(self, x: Tensor, axis: Axis, **attrs: Any) -> Steps[Tensor]:
        return sequence.to_sequence(self._comm, self._groups[axis.name], x, axis, **attrs)

    def route(self, ids: Tensor, axis: Axis, experts: int, what: str, repeated: bool = False) -> Steps[routing.Routes]:
        return routing.route(self._comm, self._groups[axis.name], ids, axis, experts, repeated, what)

    def all_to_all_dispatch(self, x: Tensor, routes: routing.Routes, axis: Axis, what: str) -> Steps[Tensor]:
        return routing.dispatch(self._comm, self._groups[axis.name], x, routes, what)

    def all_to_all_combine(self, x: Tensor, routes: routing.Routes, axis: Axis, what: str) -> Steps[Tensor]:
        return routing.combine(self._comm, self._groups[axis.name], x, routes, what)

    def open_lines(self, targets: Iterable[int], sources: Iterable[int]) -> None:
        """To the stages that the program sends to, and from those that it receives from."""
        stages = self._groups.get(STAGE_AXIS, ())
        self._comm.open_lines([stages[to] for to in targets], [stages[at] for at in sources], "connecting the stages")

    def send(self, x: Tensor, to: int, what: str) -> None:
        # The receiver expects it on the device, even if it is a generator's state.
        self._held.append((dense(x.to(self.device)), self._groups[STAGE_AXIS][to], what))
        if not self.holds_sends:
            self.release_sends()

    def release_sends(self) -> None:
        self.sends += [self._comm.send(*held) for held in self._held]
        self._held.clear()

    def recv(self, shape: Sequence[int], dtype: torch.dtype, source: int, what: str) -> Steps[Tensor]:
        self.release_sends()
        return (self.posted.popleft() if self.posted else self.start_recv(shape, dtype, source, what)).wait()

    def start_recv(self, shape: Sequence[int], dtype: torch.dtype, source: int, what: str) -> Pending[Tensor]:
        return self._comm.start_recv(tuple(shape), dtype, self.device, self._groups[STAGE_AXIS][source], what)

    def accumulate(self, x: Tensor | LazyMatmul | LazyRows, key: str, reduction: str) -> Tensor | None:
        """An all-reduce over micro-batches. The last one gets the result."""
        self._totals.setdefault(key, Total(reduction)).add(x)
        return self._totals.pop(key).result() if self.is_last else None

    def collect(self, x: Tensor, key: str, source_dim: int, source: Dim) -> Tensor | None:
        """An all-gather over micro-batches. The last one gets the result."""
        self._totals[key] = put(self._totals.get(key), x, source_dim, source, self.coordinates)
        return self._totals.pop(key) if self.is_last else None
