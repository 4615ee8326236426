"""What a rank's generated code calls. The methods for ops of the IR take those ops' attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apir.ir.dims import Dim
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS, Axis
from apir.ir.pieces import COMBINE, join, points, take
from apir.runtime.comm import Pending, Steps, World

Started = tuple[Pending[list[Tensor]], int]


class Rank:
    def __init__(self, world: World, rank: int, device: torch.device, microbatches: int = 1) -> None:
        self.device, self.is_last = device, microbatches == 1
        self.coordinates = world.mesh.coordinates(rank) | {MICROBATCH_AXIS: 0}
        self.sends: list[Pending[None]] = []
        self.draws_whole = False
        """Draw whole tensors and keep a piece, so that random numbers do not depend on layouts."""
        self._link, self._microbatches = world.link(rank), microbatches
        self._groups = {axis: world.mesh.group(rank, axis) for axis in world.mesh}
        self._totals: dict[str, Any] = {}

    def begin(self, microbatch: int) -> None:
        self.coordinates[MICROBATCH_AXIS] = microbatch
        self.is_last = microbatch == self._microbatches - 1
        self.sends = []

    def slice(self, x: Tensor, axis: Axis, dim: int, layout: Dim) -> Tensor:
        return take(x, dim, layout, self.coordinates)

    def all_reduce(self, x: Tensor, axis: Axis, reduction: str, what: str, stages: Sequence[int] = ()) -> Steps[Tensor]:
        group = self._groups[axis.name]
        return self._link.all_reduce(x, tuple(group[stage] for stage in stages) or group, reduction, what)

    def all_reduce_start(self, *bucket: Tensor, axis: Axis, reduction: str, what: str) -> list[Started]:
        pending = self._link.start_all_reduce(bucket, self._groups[axis.name], reduction, what)
        return [(pending, index) for index in range(len(bucket))]

    def wait(self, *started: Started) -> Steps[list[Tensor]]:
        results = []
        for pending, index in started:
            results.append((yield from pending.wait())[index])
        return results

    def all_gather(self, x: Tensor, axis: Axis, source_dim: int, source: Dim, what: str) -> Steps[Tensor]:
        shapes = _shapes_of_pieces(x, axis, source_dim, source)
        parts = yield from self._link.all_gather(x, shapes, self._groups[axis.name], what)
        return join(list(zip(points([axis]), parts)), source_dim, source)

    def reduce_scatter(self, x: Tensor, axis: Axis, reduction: str, dim: int, layout: Dim, what: str) -> Steps[Tensor]:
        parts = [take(x, dim, layout, at) for at in points([axis])]
        return self._link.reduce_scatter(parts, self._groups[axis.name], reduction, what)

    def all_to_all(
        self, x: Tensor, axis: Axis, source_dim: int, source: Dim, dim: int, layout: Dim, what: str
    ) -> Steps[Tensor]:
        outgoing = [take(x, dim, layout, at) for at in points([axis])]
        shapes = _shapes_of_pieces(outgoing[self.coordinates[axis.name]], axis, source_dim, source)
        parts = yield from self._link.all_to_all(outgoing, shapes, self._groups[axis.name], what)
        return join(list(zip(points([axis]), parts)), source_dim, source)

    def send(self, x: Tensor, to: int, what: str) -> None:
        self.sends.append(self._link.send(x, self._groups[STAGE_AXIS][to], what))

    def recv(self, shape: Sequence[int], dtype: torch.dtype, source: int, what: str) -> Steps[Tensor]:
        return self._link.recv(tuple(shape), dtype, self.device, self._groups[STAGE_AXIS][source], what)

    def accumulate(self, x: Tensor, key: str, reduction: str) -> Tensor | None:
        """An all-reduce over micro-batches, which come in order. The last one gets the result."""
        if (microbatch := self.coordinates[MICROBATCH_AXIS]) > 0:
            total = self._totals[key]
            # The first term may be shared with another value, so only a sum made here is written to.
            x = COMBINE[reduction](total, x, out=total) if microbatch > 1 else COMBINE[reduction](total, x)
        self._totals[key] = x
        return self._totals.pop(key) if self.is_last else None

    def collect(self, x: Tensor, key: str, source_dim: int, source: Dim) -> Tensor | None:
        """An all-gather over micro-batches. The last one gets the result."""
        self._totals.setdefault(key, []).append((dict(self.coordinates), x))
        return join(self._totals.pop(key), source_dim, source) if self.is_last else None


def _shapes_of_pieces(own: Tensor, axis: Axis, index: int, dim: Dim) -> list[tuple[int, ...]]:
    return [(*own.shape[:index], dim.local_size(at), *own.shape[index + 1 :]) for at in points([axis])]
