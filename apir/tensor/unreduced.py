"""A gradient whose ranks have not added up their shares yet. Reading it does that, so it looks like any other."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from apir.comm import World
from apir.comm.resharding import LocalShards, reshard_together
from apir.ir.types import TensorType
from apir.tensor.sharded import ShardedTensor, distinct_in, tensor_of, type_of, wrap
from apir.tensor.shards import BaseShards, layout_of


class UnreducedGradient(BaseShards):
    """It stands for `total`, if there is one, plus the sum of `shares`."""

    __slots__ = ("_reduced", "_siblings", "is_replaced", "shares", "shares_type", "total")

    def __init__(
        self,
        world: World,
        parameter: Tensor,
        source: TensorType,
        shares: LocalShards,
        siblings: Callable[[], list[UnreducedGradient]],
    ) -> None:
        """`siblings` gives the gradients that are reduced together with this one."""
        held = type_of(parameter)
        super().__init__(layout_of(world, held), held, [], parameter.device)
        self.shares_type, self._siblings, self.total = source, siblings, parameter.grad
        self.shares: LocalShards | None = shares
        self.is_replaced = False
        """Whether `total` has become the `.grad`, so that later shares may be waiting to be added to it."""

    @property
    def distinct(self) -> list[Tensor]:
        if self.shares is not None or self.is_replaced:
            reduce_all(list(dict.fromkeys([*self._siblings(), self])))
        return self._reduced

    @distinct.setter
    def distinct(self, shards: list[Tensor]) -> None:
        self._reduced = shards

    def add(self, shares: LocalShards) -> None:
        assert self.shares is not None
        for own, new in {id(own): (own, shares[rank]) for rank, own in self.shares.items()}.values():
            own.add_(new)
        self.version += 1

    def tensor(self) -> ShardedTensor:
        return tensor_of(self)


def unreduced(gradient: Tensor | None) -> UnreducedGradient | None:
    held = gradient._shards if isinstance(gradient, ShardedTensor) else None
    return held if isinstance(held, UnreducedGradient) else None


def reduce_all(gradients: Sequence[UnreducedGradient]) -> None:
    pending = [(each, each.shares) for each in gradients if each.shares is not None]
    if not pending:
        return
    world, device = pending[0][0].layout.world, pending[0][0].device
    items = [(shares, each.shares_type, each.layout.type(each.shares_type.dtype)) for each, shares in pending]
    with torch.inference_mode(False), torch.no_grad():
        for (each, _), shards in zip(pending, reshard_together(world, items, device, "syncing gradients")):
            distinct = [shard.to(each.type.dtype) for shard in each.layout.distinct(shards)]
            reduced = wrap(world, each.type, each.layout.spread(distinct), device)
            each.shares, each.total = None, reduced if each.total is None else each.total.add_(reduced)
            each.distinct = distinct_in(each.layout, each.total, "syncing gradients")
