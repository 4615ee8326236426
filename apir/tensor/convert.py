"""Between sharded and ordinary tensors: `apir.full`, `apir.local` and `apir.from_local`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apir.containers import (
    MAX_NESTING,  # noqa: F401  # MOVED
    map_tensors,
)
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.tensor.sharded import ShardedTensor
from apir.tensor.torch_internals import shares_memory


def full(x: Any, rank: int | None = None, device: torch.device | str | None = None) -> Any:
    """Ordinary tensors for `x`, or for any dict, list or tuple of them; other values pass through.

    Every rank calls it. With `rank`, only that rank gets the result, and the others get None.
    """
    if rank is not None and (type(rank) is not int or rank < 0):
        raise Error(f"apir.full: rank={rank!r} is not a rank")
    is_wanted = rank in (None, Mesh().rank)

    def gathered(tensor: Tensor) -> Tensor | None:
        nonlocal is_wanted
        if isinstance(tensor, ShardedTensor):
            if rank is not None and rank >= tensor.world.mesh.size:
                raise Error(f"apir.full: the mesh ({tensor.world.mesh}) has no rank {rank}")
            tensor = _Gather.apply(tensor)
        return None if not is_wanted else tensor if device is None else tensor.to(device)

    result = map_tensors(gathered, x)
    return result if is_wanted else None


def local(x: Any) -> Any:
    """This process's piece (embedded: rank 0's); empty where it holds none. Treat it as read-only."""

    def piece(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        held = tensor._shards.pieces(tensor.dist_type, "apir.local").get(tensor.world.ranks[0])
        if held is None:
            return torch.empty([0] * max(tensor.dim(), 1), dtype=tensor.dtype, device=tensor.device)
        return held.detach()

    return map_tensors(piece, x)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        whole = tensor._shards.gather("apir.full")
        # Otherwise a write to the result would reach the tensor on some ranks and not on others.
        is_shared = any(shares_memory(whole, piece) for piece in tensor._shards.distinct)
        return whole.clone(memory_format=torch.contiguous_format) if is_shared else whole.contiguous().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
