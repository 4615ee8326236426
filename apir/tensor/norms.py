"""What clipping and loss scaling need to know about all the gradients, in one collective."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from apir.comm import World
from apir.dialect.aten import aten_op
from apir.dialect.torch_internals import kernel_of
from apir.ir.mesh import STAGE_AXIS, Coordinates
from apir.tensor.sharded import ShardedTensor, check_mesh, first_sharded
from apir.tensor.shards import Layout
from apir.tensor.whole import run_whole

_NORM = torch.ops.aten._foreach_norm.Scalar
_WHAT = "the norms of a list of tensors"


def foreach_norm(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Plain norms. A tensor's norm is the norm of its pieces' norms."""
    named = aten_op(_NORM).schema.named(args, kwargs)
    tensors, order, dtype = named["self"], named.get("ord", 2), named.get("dtype")
    held: list[Any] = [tensor._shards if type(tensor) is ShardedTensor else None for tensor in tensors]
    kinds = {(each.type.dtype, each.device) if each else (t.dtype, t.device) for each, t in zip(held, tensors)}
    if len(kinds) > 1:
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    ((own_dtype, device),), world = kinds, first_sharded(args, kwargs).world
    if order <= 0 or not (own_dtype.is_floating_point or own_dtype.is_complex):
        return run_whole(_NORM, args, kwargs)
    for tensor, each in zip(tensors, held):
        if each and each.layout.world is not world:
            check_mesh(world, tensor)

    pieces = [each.read(_WHAT) if each else [tensor] for each, tensor in zip(held, tensors)]
    counted, places = _shares(world, tuple(each and each.layout for each in held), device)
    table = torch.zeros(len(world.ranks), len(tensors), dtype=(dtype or own_dtype).to_real(), device=device)
    if counted:
        norms = kernel_of(_NORM)([pieces[index][number] for index, number in counted], order, dtype)
        table.view(-1).index_copy_(0, places, torch.stack(norms))
    return list(torch.linalg.vector_norm(_from_all(world, table, _WHAT), order, dim=0).unbind())


def any_rank(world: World, flag: Tensor, what: str) -> Tensor:
    return _from_all(world, flag[None], what).amax(0)


def _from_all(world: World, rows: Tensor, what: str) -> Tensor:
    """The rows of every process, given this one's."""
    if world.is_embedded:
        return rows
    (rank,), group = world.ranks, tuple(range(world.mesh.size))
    world.meet(what, f"{rows.dtype} {list(rows.shape)}")
    steps = world.link(rank).all_gather(rows, [tuple(rows.shape)] * len(group), group, what)
    return torch.cat(world.run({rank: steps})[rank])


@lru_cache(maxsize=2**6)
def _shares(
    world: World, layouts: tuple[Layout | None, ...], device: torch.device
) -> tuple[list[tuple[int, int]], Tensor]:
    """Which piece of which tensor this process counts, and their places in a table of its ranks by tensors."""
    counted, places = [], []
    for index, layout in enumerate(layouts):
        for number, group in enumerate(layout.groups if layout else [list(world.ranks)]):
            for rank in (rank for rank in group if _counts(world.mesh.coordinates(rank), layout)):
                counted.append((index, number))
                places.append(world.ranks.index(rank) * len(layouts) + index)
    with torch.inference_mode(False):
        return counted, torch.tensor(places, dtype=torch.int64, device=device)


def _counts(coordinates: Coordinates, layout: Layout | None) -> bool:
    """Only the first replica of a piece does, unless it is empty: that has no infinity norm."""
    if layout is None:
        return not any(coordinates.values())
    splitting = {axis.name for dim in layout.dims for axis in dim.axes}
    first = {STAGE_AXIS: layout.stages[0]} if layout.stages else {}
    is_first = all(index == first.get(axis, 0) for axis, index in coordinates.items() if axis not in splitting)
    return is_first and all(layout.type(torch.bool).local_shape(coordinates))
