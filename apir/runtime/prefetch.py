"""Gathering ahead across programs: each run ends by gathering the first weights of the one that is expected next.

`gather-parameters` marks those gathers with `keep`, so they take what they find in `Rank.kept`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.comm import Steps, World
from apir.comm.rank import Kept, Rank, Started
from apir.tensor import ShardedTensor, shards_in, type_of
from apir.tensor.shards import BaseShards


class _Bucket(NamedTuple):
    weights: list[Tensor]
    bases: list[Any]
    """Their shards, which a weight swaps for others when it moves."""
    dtypes: list[torch.dtype]
    attrs: dict[str, Any]


@dataclass
class _Gathers:
    """Those of one rank in one run."""

    first: _Bucket | None = None
    count: int = 0


class GatherHistory(defaultdict[tuple[str, int], _Gathers]):
    """Of a submodule's last run, by direction and rank."""

    def __init__(self) -> None:
        super().__init__(_Gathers)


class Gathered(dict[tuple[int, int], tuple[Any, Kept]]):
    """What one run leaves for the next, by rank and the `id` of a weight: the state that it was in, and the copy."""


@dataclass
class Prefetch:
    """For one call."""

    own: GatherHistory
    following: Mapping[str, GatherHistory | None]
    """By direction."""
    gathered: Gathered
    weights: Mapping[int, Tensor] = field(default_factory=dict)
    """By the number of the argument."""


class PrefetchingRank(Rank):
    def __init__(self, world: World, rank: int, device: torch.device, prefetch: Prefetch, direction: str) -> None:
        super().__init__(world, rank, device)
        self._prefetch, self._key = prefetch, (direction, rank)
        following = prefetch.following[direction]
        self._wanted = None if following is None else following[self._key].first
        self._expected, self._gathers = prefetch.own[self._key].count, _Gathers()
        self._started: list[tuple[Tensor, Started]] = []
        found = {key[1]: prefetch.gathered.pop(key) for key in list(prefetch.gathered) if key[0] == rank}
        self.kept = {
            number: found[id(weight)][1]
            for number, weight in prefetch.weights.items()
            if id(weight) in found and found[id(weight)][0] == _state_of(weight)
        }

    def all_gather_start(self, *bucket: Tensor, keep: Sequence[int] = (), **attrs: Any) -> list[Started]:
        started = super().all_gather_start(*bucket, keep=keep, **attrs)
        if keep and self._gathers.first is None:
            weights = [self._prefetch.weights[number] for number in keep]
            self._gathers.first = _Bucket(weights, list(map(_base_of, weights)), [each.dtype for each in bucket], attrs)
        self.kept = {number: copies for number, copies in self.kept.items() if number not in keep}
        self._gathers.count += 1
        # Any sooner, it would hold up what this run needs itself.
        if self._gathers.count == self._expected:
            self._start()
        return started

    def finish(self) -> Steps[None]:
        self._start()
        self._prefetch.own[self._key] = self._gathers
        for weight, started in self._started:
            (copy,) = yield from self.wait(started)
            self._prefetch.gathered[self.number, id(weight)] = _state_of(weight), {copy.dtype: copy}

    def _start(self) -> None:
        bucket, self._wanted = self._wanted, None
        if bucket is not None and None not in bucket.bases and list(map(_base_of, bucket.weights)) == bucket.bases:
            own = [shards_in(self.world, each, type_of(each), bucket.attrs["what"]) for each in bucket.weights]
            shards = [each[self.number].to(dtype) for each, dtype in zip(own, bucket.dtypes)]
            self._started = list(zip(bucket.weights, super().all_gather_start(*shards, **bucket.attrs)))


def _base_of(weight: Tensor) -> BaseShards | None:
    """None where a write could go unnoticed."""
    held = weight._shards if isinstance(weight, ShardedTensor) else None
    return held if type(held) is BaseShards and held.source is None else None


def _state_of(weight: Tensor) -> tuple[BaseShards, int] | None:
    base = _base_of(weight)
    return None if base is None else (base, base.writes)
