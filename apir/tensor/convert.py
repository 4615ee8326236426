"""Between sharded and ordinary tensors: `apir.full`, `apir.local`, and the joining of samples for `apir.from_local`."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.accelerators import is_accelerator
from apir.comm import World
from apir.comm.checksums import checksum, checksum_on_device
from apir.containers import map_tensors
from apir.errors import Error
from apir.frontend.inner_tensors import map_inner
from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Mesh
from apir.ir.shards import points
from apir.ir.types import TensorType
from apir.tensor.sharded import ShardedTensor, wrap
from apir.tensor.torch_internals import shares_memory

_FROM_LOCAL = "apir.from_local"
_BY_DATA_RANK = "sample and seed by mesh.data_rank and mesh.data_size, not by the rank"


def full(x: Any, rank: int | None = None, device: torch.device | str | None = None) -> Any:
    """Ordinary tensors for `x`, or for any dict, list or tuple of them; other values pass through.

    Every rank calls it. With `rank`, only that rank gets the result, and the others get None.
    """
    if rank is not None and (type(rank) is not int or rank < 0):
        raise Error(f"apir.full: rank={rank!r} is not a rank")
    is_wanted = rank in (None, Mesh().rank)

    def gathered(tensor: Tensor) -> Tensor | None:
        if isinstance(tensor, ShardedTensor):
            if rank is not None and rank >= tensor.world.mesh.size:
                raise Error(f"apir.full: the mesh ({tensor.world.mesh}) has no rank {rank}")
            tensor = tensor.view_as(tensor) if tensor._shards.is_ordinary else _Gather.apply(tensor)
        return None if not is_wanted else tensor if device is None else tensor.to(device)

    result = map_tensors(partial(map_inner, gathered), x)
    return result if is_wanted else None


def local(x: Any) -> Any:
    """This process's shard (embedded: rank 0's); empty where it holds none. Treat it as read-only."""

    def shard(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        if tensor._shards.is_ordinary:
            return tensor.view_as(tensor)
        held = tensor._shards.resharded(tensor.dist_type, "apir.local").get(tensor.world.ranks[0])
        if held is None:
            return torch.empty([0] * max(tensor.dim(), 1), dtype=tensor.dtype, device=tensor.device)
        return held.detach()

    return map_tensors(partial(map_inner, shard), x)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        full_tensor = tensor._shards.gather("apir.full")
        # Otherwise a write to the result would reach the tensor on some ranks and not on others.
        if any(shares_memory(full_tensor, shard) for shard in tensor._shards.distinct):
            return full_tensor.clone(memory_format=torch.contiguous_format)
        return full_tensor.contiguous().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Rows(NamedTuple):
    """What the ranks tell each other about one tensor."""

    item: str
    length: int
    checksum: int


def join_rows(world: World, tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Each tensor end to end over the axes that split the batch, in the shards that a compiled model expects."""
    mesh, (rank,) = world.mesh, world.ranks
    has_replicas, told = mesh.size > mesh.data_size, None
    if not _are_even(world, tensors, dim):
        told = world.gather_objects([_describe(tensor, dim, has_replicas) for tensor in tensors], _FROM_LOCAL)
        _check(world, told)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise Error(f"{_FROM_LOCAL} passes no gradient back; detach the rows, and call requires_grad_() on its result")
    if told is None:
        return [_as_shard(world, tensor.detach(), dim % tensor.dim()) for tensor in tensors]
    group = _data_group(mesh, rank)
    return [
        _rebalance(world, tensor.detach(), dim % tensor.dim(), [told[member][index].length for member in group])
        for index, tensor in enumerate(tensors)
    ]


def _are_even(world: World, tensors: Sequence[Tensor], dim: int) -> bool:
    """Whether all ranks have rows, of the same shapes. It neither loops over the ranks nor waits for a device."""
    mesh, (rank,) = world.mesh, world.ranks
    splitting, replicas = {axis.name for axis in mesh.data_axes}, mesh.size // mesh.data_size
    # The first replica's checksum counts against the others'.
    weight = 1 if any(at for axis, at in mesh.coordinates(rank).items() if axis not in splitting) else 1 - replicas
    unread = [each for each in tensors if weight and is_accelerator(each.device)]
    read = [each for each in tensors if weight and not is_accelerator(each.device)]
    shapes = zlib.crc32(repr([(each.dtype, each.shape, each.device.type) for each in tensors]).encode())
    reply = world.handshake(_FROM_LOCAL, fingerprint=shapes, balance=weight * checksum(read))
    if reply.differing or not reply.is_balanced or not all(each.shape[dim] for each in tensors):
        return False

    def on_failure() -> None:
        raise Error(f"{_FROM_LOCAL}: ranks with the same mesh.data_rank had different rows; {_BY_DATA_RANK}")

    if unread:
        world.check_later(
            weight * checksum_on_device(unread)[None], lambda total: not total[0], on_failure, _FROM_LOCAL
        )
    return True


def _as_shard(world: World, tensor: Tensor, dim: int) -> Tensor:
    split = Dim.split(tensor.shape[dim] * world.mesh.data_size, *world.mesh.data_axes)
    shards = {world.ranks[0]: tensor.clone(memory_format=torch.contiguous_format)}
    return wrap(world, TensorType.of(tensor.dtype, tensor.shape).with_dim(dim, split), shards, tensor.device)


def _data_group(mesh: Mesh, rank: int) -> tuple[int, ...]:
    group: tuple[int, ...] = (rank,)
    for axis in mesh.data_axes:
        group = tuple(member for each in group for member in mesh.group(each, axis.name))
    return group


def _describe(tensor: Tensor, dim: int, with_checksum: bool) -> _Rows:
    sizes = list(map(str, tensor.shape))
    sizes[dim] = "rows"
    return _Rows(f"{tensor.dtype}[{', '.join(sizes)}]", tensor.shape[dim], checksum([tensor]) if with_checksum else 0)


def _check(world: World, told: list[list[_Rows]]) -> None:
    items = [[rows.item for rows in each] for each in told]
    first_with_data: dict[int, int] = {}
    for rank, each in enumerate(told):
        if items[rank] != items[0]:
            raise Error(
                f"{_FROM_LOCAL}: only the number of rows may differ between ranks, but rank 0 has "
                f"{', '.join(items[0])} and rank {rank} has {', '.join(items[rank])}; pad them to one shape"
            )
        first = first_with_data.setdefault(world.mesh.data_rank_of(rank), rank)
        if each != told[first]:
            raise Error(
                f"{_FROM_LOCAL}: ranks {first} and {rank} have the same mesh.data_rank but different rows; "
                f"{_BY_DATA_RANK}"
            )


def _rebalance(world: World, tensor: Tensor, dim: int, lengths: list[int]) -> Tensor:
    (rank,), axes, total = world.ranks, world.mesh.data_axes, sum(lengths)
    place, group = world.mesh.data_rank_of(rank), _data_group(world.mesh, rank)
    full_type = TensorType.of(tensor.dtype, (*tensor.shape[:dim], total, *tensor.shape[dim + 1 :]))
    if total < 2:
        # The rules split no dimension this short, so every rank takes all of it.
        type, wanted = full_type, [range(total)] * len(group)
    else:
        bounds = [Factor(total, axes).bounds(at) for at in points(axes)]
        type, wanted = full_type.with_dim(dim, Dim.split(total, *axes)), [range(at, at + n) for at, n in bounds]
    held = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))

    def part(source: range, target: range) -> tuple[int, int]:
        start, stop = max(source.start, target.start), min(source.stop, target.stop)
        return (start - source.start, stop - start) if start < stop else (0, 0)

    if held == wanted:
        shard = tensor.clone(memory_format=torch.contiguous_format)
    else:
        outgoing = [tensor.narrow(dim, *part(held[place], target)) for target in wanted]
        shapes = [full_type.with_dim(dim, Dim.unsharded(part(source, wanted[place])[1])).shape for source in held]
        steps = world.communicator(rank).all_to_all(outgoing, shapes, group, _FROM_LOCAL)
        shard = torch.cat(world.run({rank: steps})[rank], dim)
    return wrap(world, type, {rank: shard}, tensor.device)
