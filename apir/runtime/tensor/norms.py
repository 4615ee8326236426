"""What clipping and loss scaling need to know about all the gradients, in one collective."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from apir.dialect.aten import aten_op
from apir.ir.mesh import STAGE_AXIS
from apir.runtime.comm import World
from apir.runtime.tensor.sharded import ShardedTensor, check_mesh, first_sharded
from apir.runtime.tensor.shards import Layout
from apir.runtime.tensor.whole import run_whole

_NORM = torch.ops.aten._foreach_norm.Scalar
_WHAT = "the norms of a list of tensors"


def foreach_norm(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Plain norms. A tensor's norm is the norm of its pieces' norms."""
    named = aten_op(_NORM).schema.named(args, kwargs)
    tensors, order, dtype = named["self"], named.get("ord", 2), named.get("dtype")
    leader = first_sharded(args, kwargs)
    kinds = {(tensor.dtype, tensor.device) for tensor in tensors}
    if len(kinds) > 1:
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    if order <= 0 or not (leader.is_floating_point() or leader.is_complex()):
        return run_whole(_NORM, args, kwargs)

    world = leader.world
    shares: dict[int, tuple[list[int], list[Tensor]]] = {rank: ([], []) for rank in world.ranks}
    plain = {}
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, ShardedTensor):
            plain[index] = tensor
            continue
        check_mesh(world, tensor)
        held = tensor._shards
        for rank, piece in zip(_counted_by(held.layout), held.read(_WHAT)):
            if rank is not None and piece.numel():
                shares[rank][0].append(index)
                shares[rank][1].append(piece)

    result_dtype = (dtype or leader.dtype).to_real()
    rows = {rank: torch.zeros(len(tensors), dtype=result_dtype, device=leader.device) for rank in world.ranks}
    for rank, (indices, pieces) in shares.items():
        if pieces:
            rows[rank][indices] = torch.stack(_NORM(pieces, order, dtype))
    norms = list(torch.linalg.vector_norm(_from_all(world, rows, _WHAT), order, dim=0).unbind())
    for index, norm in zip(plain, _NORM(list(plain.values()), order, dtype) if plain else ()):
        norms[index] = norm
    return norms


def any_rank(world: World, flag: Tensor, what: str) -> Tensor:
    return _from_all(world, dict.fromkeys(world.ranks, flag), what).amax(0)


def _from_all(world: World, rows: dict[int, Tensor], what: str) -> Tensor:
    """Every rank's row, stacked."""
    if not world.is_embedded:
        ((rank, row),), group = rows.items(), tuple(range(world.mesh.size))
        world.meet(what, f"{row.dtype} {list(row.shape)}")
        steps = world.link(rank).all_gather(row, [tuple(row.shape)] * len(group), group, what)
        return torch.stack(world.run({rank: steps})[rank])
    return torch.stack(list(rows.values()))


@lru_cache(maxsize=2**12)
def _counted_by(layout: Layout) -> list[int | None]:
    """For each distinct piece here, the one replica that counts it; None if that is in another process."""
    splitting = {axis.name for dim in layout.dims for axis in dim.axes}
    first = {STAGE_AXIS: layout.stages[0]} if layout.stages else {}

    def is_first(rank: int) -> bool:
        coordinates = layout.world.mesh.coordinates(rank)
        return all(index == first.get(axis, 0) for axis, index in coordinates.items() if axis not in splitting)

    return [next(filter(is_first, group), None) for group in layout.groups]
