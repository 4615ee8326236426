"""Whether the ranks hold the same values where they should: a cheap check, and a thorough one for when that fails."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from apir.comm import World
from apir.comm.checksums import checksum, checksum_on_device
from apir.comm.meeting import user_line
from apir.comm.resharding import describe_drift
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.ir.types import TensorType
from apir.tensor import ShardedTensor, full, type_of
from apir.tensor.sharded import history_of
from apir.tensor.shards import Base, Layout
from apir.tensor.torch_internals import storage_and_users

BYTES_READ = 2**17
"""Of a model's state at each call, or as many as cover all of it in `LONGEST_PERIOD` calls."""
LONGEST_PERIOD = 256
ROUNDING_STEPS = 4
"""Replicas that are no further apart than this have only rounded otherwise, as kernels with atomic sums do."""


class Balance:
    """Checksums of what has replicas. The first replica's counts against the others', so all ranks' add up to 0."""

    def __init__(
        self, world: World, inputs: Sequence[Tensor], state: Sequence[Tensor], turn: int, device: torch.device
    ) -> None:
        """What is on `device`, unless that is the CPU, is summed there and is known only later."""
        whole, later = _weight(world, None), is_read_later(device)
        self.now, self._weights, sums = 0, list[int](), list[Tensor]()
        period = max(1, min(sum(each.numel() * each.itemsize for each in state) // BYTES_READ, LONGEST_PERIOD))
        for tensors, every in ((inputs, 1), (state, period)):
            groups: dict[tuple[tuple[Hashable, int], bool], list[Tensor]] = {}
            for tensor in tensors:
                weight, piece = whole, tensor
                if type(tensor) is ShardedTensor:
                    if (held := _own_piece(tensor)) is None:
                        continue
                    weight, piece = _weight(world, tensor._shards.layout), held
                if weight[1]:
                    groups.setdefault((weight, later and piece.device == device), []).append(piece)
            for ((_, weight_of_rank), is_later), pieces in groups.items():
                if is_later:
                    self._weights.append(weight_of_rank)
                    sums.append(checksum_on_device(pieces, every, turn))
                else:
                    self.now += weight_of_rank * checksum(pieces, every, turn)
        self._sums = torch.stack(sums).to("cpu", non_blocking=True) if sums else None
        self._copied = (
            torch.accelerator.current_stream(device).record_event() if sums and device.type != "cpu" else None
        )

    def later(self) -> int:
        """It waits for no work that was queued after the checksums."""
        if self._copied is not None:
            self._copied.synchronize()
        sums = [] if self._sums is None else self._sums.tolist()
        return sum(weight * hash((each,)) for weight, each in zip(self._weights, sums))


class Arrays:
    """Which plain tensors NumPy has been given. That makes a storage one that cannot be resized, for good."""

    def __init__(self) -> None:
        self._were_resizable: set[int] = set()
        self._given: set[int] = set()

    def may_have_written(self, state: Sequence[Tensor]) -> bool:
        """Whether an array of one has been made since the last time, or is still alive."""
        found = False
        for tensor in state:
            if type(tensor) is not ShardedTensor and tensor.is_cpu and tensor.layout is torch.strided:
                if tensor.untyped_storage().resizable():
                    self._were_resizable.add(id(tensor))
                    self._given.discard(id(tensor))
                elif id(tensor) in self._were_resizable:
                    found |= id(tensor) not in self._given or storage_and_users(tensor)[1] > 1
                    self._given.add(id(tensor))
        return found


def is_read_later(device: torch.device) -> bool:
    return device.type != "cpu"


class _Report(NamedTuple):
    """What a rank knows of one tensor."""

    type: str
    history: int
    piece: Hashable
    """Equal on replicas."""
    checksum: int
    is_new: bool


def reconcile(world: World, state: Mapping[str, Tensor], new: Set[int], what: str) -> None:
    """Raise unless the ranks' tensors are equal. First, rank 0's count for `new` ones, by id, and against rounding."""
    reports = world.gather_objects({name: _report(world, x, id(x) in new) for name, x in state.items()}, what)

    def refusal(name: str, rank: int, first: int = 0) -> Error:
        return Error(f"in {what} at {user_line()}, {describe_drift(name, rank, first)}")

    differing: dict[str, tuple[int, int]] = {}
    for name in dict.fromkeys(name for each in reports for name in each):
        firsts: dict[Hashable, int] = {}
        for rank, each in enumerate(reports):
            if name not in each or name not in reports[0] or each[name][:2] != reports[0][name][:2]:
                raise refusal(name, rank or next(other for other, theirs in enumerate(reports) if name in theirs))
            if each[name].checksum != reports[first := firsts.setdefault(each[name].piece, rank)][name].checksum:
                differing.setdefault(name, (rank, first))
    for name, ranks in differing.items():
        with torch.no_grad():
            own = full(state[name].detach())
            if own.layout is not torch.strided:
                raise refusal(name, *ranks)
            world.broadcast([rank_0s := own.clone()], what)
            is_new = all(each[name].is_new for each in reports)
            if not is_new and not all(world.gather_objects(_is_rounding(own, rank_0s), what)):
                raise refusal(name, *ranks)
            if isinstance(state[name], ShardedTensor):
                state[name].data.copy_(rank_0s)
            else:
                world.broadcast([own], what)


def history_in(tensor: Tensor) -> int:
    return history_of(tensor._shards.base) if type(tensor) is ShardedTensor else 0


def _report(world: World, tensor: Tensor, is_new: bool) -> _Report:
    held, rank = type_of(tensor), world.ranks[0]
    if not isinstance(tensor, ShardedTensor):
        return _Report(str(held), 0, (), checksum([tensor]), is_new)
    if (piece := _own_piece(tensor)) is None:
        return _Report(str(held), history_in(tensor), None, 0, False)
    return _Report(str(held), history_in(tensor), _piece_at(world.mesh, held, rank), checksum([piece]), False)


def _own_piece(tensor: ShardedTensor) -> Tensor | None:
    """None also where reading it might communicate."""
    held = tensor._shards
    return held.distinct[0] if type(held) is Base and held.source is None and held.distinct else None


def _piece_at(mesh: Mesh, type: TensorType, rank: int) -> tuple[int, ...] | None:
    at = mesh.coordinates(rank)
    return tuple(at[axis.name] for axis in sorted(type.axes)) if type.is_held_at(at) else None


@lru_cache(maxsize=2**12)
def _weight(world: World, layout: Layout | None) -> tuple[Hashable, int]:
    """A name for the ranks that hold this rank's piece, and what this rank's checksum counts."""
    mesh, rank = world.mesh, world.ranks[0]
    replicas: Sequence[int] = range(mesh.size)
    if layout is not None:
        type = layout.type(torch.bool)
        replicas = [each for each in replicas if _piece_at(mesh, type, each) == _piece_at(mesh, type, rank)]
    return hash(tuple(replicas)), 1 - len(replicas) if rank == replicas[0] else 1


def _is_rounding(own: Tensor, first: Tensor) -> bool:
    if not (own.is_floating_point() or own.is_complex()) or own.itemsize == 1:
        return torch.equal(own, first)
    largest = first.abs().nan_to_num(0, 0).max().item()
    # In half precision, a step of the largest item would cover up real changes of the others.
    least = ROUNDING_STEPS * min(torch.finfo(own.dtype).eps, torch.finfo(torch.float32).eps) * largest
    return torch.allclose(own, first, torch.finfo(own.dtype).eps, least, equal_nan=True)
