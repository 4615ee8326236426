"""The memory behind a `ShardedTensor`, shared by all its aliases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from apir.comm import World
from apir.comm.moving import Placed
from apir.comm.resharding import LocalShards, everywhere, replicas, reshard
from apir.ir.dims import Dim
from apir.ir.types import Stages, TensorType
from apir.tensor.torch_internals import write_count

Strides = tuple[int, ...] | None
"""None for contiguous."""
postponed_ops: ContextVar[Callable[[], None] | None] = ContextVar("postponed_ops", default=None)
"""Runs what an optimizer's step has put off, which must happen before shards are read outside an op."""


@dataclass(frozen=True, eq=False)
class LocalLayout:
    """A type without its dtype, as this process sees it. Tensors with one layout line up shard by shard."""

    world: World
    dims: tuple[Dim, ...]
    stages: Stages
    groups: list[list[int]]
    """This process's ranks that hold the value, by distinct shard."""

    @cached_property
    def is_replicated(self) -> bool:
        return self.stages is None and not any(dim.axes for dim in self.dims)

    def type(self, dtype: torch.dtype) -> TensorType:
        return _typed(self, dtype)

    def spread(self, distinct: Sequence[Tensor]) -> LocalShards:
        return {rank: shard for group, shard in zip(self.groups, distinct) for rank in group}

    def distinct(self, shards: LocalShards) -> list[Tensor]:
        return [shards[group[0]] for group in self.groups]

    def blank_shards(self, dtype: torch.dtype, device: torch.device) -> LocalShards:
        """The distinct ones, unfilled, each under the first rank that holds it."""
        shapes = {first: self.type(dtype).local_shape(self.world.mesh.coordinates(first)) for first, *_ in self.groups}
        return {rank: torch.empty(shape, dtype=dtype, device=device) for rank, shape in shapes.items()}


@lru_cache(maxsize=2**12)
def layout_of(world: World, type: TensorType) -> LocalLayout:
    if type.dtype != torch.bool:
        return layout_of(world, replace(type, dtype=torch.bool))
    return LocalLayout(world, type.dims, type.stages, replicas(world, type))


@lru_cache(maxsize=2**12)
def _typed(layout: LocalLayout, dtype: torch.dtype) -> TensorType:
    return TensorType(dtype, layout.dims, stages=layout.stages)


class Shards:
    """What a tensor and its views have in common. Shards hold the right numbers, but not with the full strides."""

    __slots__ = ("device", "distinct", "layout", "type")

    def __init__(self, layout: LocalLayout, type: TensorType, distinct: list[Tensor], device: torch.device) -> None:
        self.layout, self.type, self.distinct, self.device = layout, type, distinct, device

    @property
    def base(self) -> BaseShards:
        raise NotImplementedError

    @property
    def is_ordinary(self) -> bool:
        """Whether it only stands in for an ordinary tensor, which is its one shard."""
        return False

    def read(self, what: str) -> list[Tensor]:
        """This process's distinct shards, up to date."""
        raise NotImplementedError

    def written(self, what: str) -> None:
        """Call after writing to the shards that `read` gave."""
        raise NotImplementedError

    def view_of(self, full_base: Tensor) -> Tensor:
        """The same view of a replicated tensor that stands for the base."""
        raise NotImplementedError

    def check_writable(self) -> None:
        """Raise if a write could not reach the base."""

    def blank_like(self, device: torch.device | str) -> Tensor:
        """An unfilled replicated tensor with no gaps, and the order of strides that this has on one device."""
        return torch.empty_like(self.view_of(self.base.blank("meta")), device=device)

    def placed(self, what: str) -> tuple[Placed, LocalShards]:
        """As the source of a transfer."""
        return Placed(self.layout.world, self.type), self.layout.spread(self.read(what))

    def resharded(self, type: TensorType, what: str) -> LocalShards:
        if (catch_up := postponed_ops.get()) is not None:
            catch_up()
        held = self.layout.spread(self.read(what))
        if type is self.type or type == self.type:
            return held
        return reshard(self.layout.world, held, self.type, type, self.device, what, self.base.history)

    def gather(self, what: str) -> Tensor:
        """The full tensor. It may be one of the shards."""
        return next(iter(self.resharded(self.type.replicated, what).values()))


class BaseShards(Shards):
    """A tensor that owns its shards, which are contiguous."""

    __slots__ = ("__weakref__", "history", "is_weight", "kept", "source", "strides", "version")

    def __init__(
        self,
        layout: LocalLayout,
        type: TensorType,
        distinct: list[Tensor],
        device: torch.device,
        strides: Strides = None,
    ) -> None:
        self.layout, self.type, self.device = layout, type, device
        self.distinct = [shard.contiguous() for shard in distinct]
        self.strides = strides
        self.version = 0
        self.is_weight = False
        """Whether it is a parameter, or a cast or copy of one."""
        self.kept: tuple[int, dict[int, dict[torch.dtype, Tensor]]] | None = None
        """A version, and each rank's gathered copies of it."""
        self.source: Shards | None = None
        """An alias in another layout. The shards are copied from it before each read, and to it after each write."""
        self.history = 0
        """A checksum of the ops that gave it its values, which is equal on ranks that ran the same."""

    @property
    def base(self) -> BaseShards:
        return self

    @property
    def writes(self) -> int:
        """Unlike `version`, it counts those through `apir.local` too."""
        return self.version + sum(map(write_count, self.distinct))

    def read(self, what: str) -> list[Tensor]:
        if (source := self.source) is not None:
            _copy(self.distinct, self.layout.distinct(source.resharded(self.type, what)))
        return self.distinct

    def written(self, what: str) -> None:
        self.version, self.history = self.version + 1, 0
        if (source := self.source) is not None:
            source.check_writable()
            own = self.layout.spread(self.distinct)
            new = reshard(self.layout.world, own, self.type, source.type, self.device, what)
            _copy(source.read(what), source.layout.distinct(new))
            source.written(what)

    def view_of(self, full_base: Tensor) -> Tensor:
        return full_base

    def blank(self, device: torch.device | str) -> Tensor:
        """An unfilled replicated tensor with the full tensor's shape and strides."""
        if self.strides is None:
            return torch.empty(self.type.shape, dtype=self.type.dtype, device=device)
        return torch.empty_strided(self.type.shape, self.strides, dtype=self.type.dtype, device=device)

    def mirror(self, what: str) -> Tensor:
        """A full copy with the full tensor's strides, on which any view or write does what it does on one device."""
        return self.blank(self.device).copy_(self.gather(what))

    def scatter(self, full_tensor: Tensor, what: str) -> None:
        world = self.layout.world
        shards = reshard(world, everywhere(world, full_tensor), self.type.replicated, self.type, self.device, what)
        for own, new in zip(self.distinct, self.layout.distinct(shards)):
            own.copy_(new)
        self.written(what)


class ReplicatedSource(BaseShards):
    """A replicated tensor, with any strides, as the source of a sharded one."""

    __slots__ = ("tensor",)

    def __init__(self, world: World, tensor: Tensor) -> None:
        type = TensorType.of(tensor.dtype, tensor.shape)
        super().__init__(layout_of(world, type), type, [], tensor.device)
        self.tensor = tensor.detach()
        self.distinct = [self.tensor]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    # Either side may have been made in inference mode.
    with torch.inference_mode():
        for target, source in zip(targets, sources):
            target.copy_(source)
