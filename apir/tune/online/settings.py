"""What is tuned, for which model, and the buckets that follow from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from apir.passes.buckets import DEFAULT_BUCKET_MB, fill_buckets

DTYPES = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
    "c32": torch.complex32, "c64": torch.complex64, "c128": torch.complex128, "u8": torch.uint8, "i64": torch.int64,
}  # fmt: skip
MAX_BUCKET_SIZE = 2**53 - 1
"""Clients echo it, and many read JSON's numbers as doubles."""
_SIZES = [2**power for power in range(10, 32)]


class Setting(NamedTuple):
    bucket_size: int = int(DEFAULT_BUCKET_MB * 2**20)
    """In bytes."""
    is_hierarchical_reduce: bool = False

    def __str__(self) -> str:
        """As options of `apir.compile`, with every digit that it takes to get the same buckets."""
        return f"bucket_mb={self.bucket_size / 2**20:.17g}, hierarchical={self.is_hierarchical_reduce}"


class Advice(NamedTuple):
    setting: Setting
    is_final: bool = False


class Gradient(NamedTuple):
    name: str
    num_elements: int
    dtype: str
    group: int = 0
    """Those of different groups, such as stages, cannot share a bucket."""
    max_bucket_size: int = MAX_BUCKET_SIZE

    @property
    def nbytes(self) -> int:
        return self.num_elements * DTYPES[self.dtype].itemsize

    def fields(self) -> dict[str, Any]:
        """As it is sent. Clients that know only the first three fields get only those back."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}


@dataclass(frozen=True)
class Model:
    gradients: tuple[Gradient, ...]
    default: Setting
    tunes_size: bool = True
    tunes_hierarchy: bool = True

    def candidates(self, ordered: Sequence[Gradient]) -> list[Setting]:
        """A setting for each different way to fill the buckets, the default among them, from small to large."""
        sizes: dict[tuple[tuple[Gradient, ...], ...], int] = {}
        # Up to the smallest gradient all sizes are alike. The largest stands for them, next to the other candidates.
        least = min(_SIZES[-1], *(each.nbytes for each in ordered))
        for size in (self.default.bucket_size, *(each for each in _SIZES if self.tunes_size and 2 * each > least)):
            sizes.setdefault(tuple(map(tuple, buckets_of(ordered, size))), size)
        ways = (False, True) if self.tunes_hierarchy else (self.default.is_hierarchical_reduce,)
        return [Setting(size, way) for size in sorted(sizes.values()) for way in ways]


def buckets_of(ordered: Sequence[Gradient], size: int) -> list[list[Gradient]]:
    """As sync-gradients fills them."""

    def filled() -> Iterator[list[Gradient]]:
        by_limit: dict[int, list[Gradient]] = {}
        for each in ordered:
            by_limit.setdefault(min(size, each.max_bucket_size), []).append(each)
        for limit, alike in by_limit.items():
            yield from fill_buckets(alike, lambda each: (each.dtype, each.group), lambda each: each.nbytes, limit)

    places = {each.name: index for index, each in enumerate(ordered)}
    return sorted(filled(), key=lambda bucket: places[bucket[0].name])


def hyperparameters(setting: Setting, ordered: Sequence[Gradient]) -> dict[str, Any]:
    buckets = [[each.fields() for each in bucket] for bucket in buckets_of(ordered, setting.bucket_size)]
    return {"buckets": buckets, **setting._asdict()}
