"""Grouping values that travel together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from apir.analysis.routes import shard_bytes
from apir.errors import Error
from apir.ir.module import Module
from apir.ir.types import TensorType

DEFAULT_BUCKET_MB = 25.0
BUCKETS_PER_MODEL = 16
_T = TypeVar("_T")


def bucket_bytes(module: Module) -> float:
    megabytes = module.options.get("bucket_mb", DEFAULT_BUCKET_MB)
    if type(megabytes) not in (int, float) or not megabytes >= 0:
        raise Error(f"bucket_mb={megabytes!r}: give a size in mebibytes")
    return megabytes * 2**20


def state_bucket_bytes(module: Module, limit: float, types: Iterable[TensorType]) -> float:
    """Sharded state is full only in its buckets, so those must be a small part of any model."""
    return min(limit, module.options.get("parts", 1) * sum(map(shard_bytes, types)) / BUCKETS_PER_MODEL)


def fill_buckets(
    items: Iterable[_T], kind: Callable[[_T], Hashable], size: Callable[[_T], int], limit: float
) -> list[list[_T]]:
    """Items of one kind, in order, until they reach the limit. The buckets are in the order of their first items."""
    buckets: list[list[_T]] = []
    filling: dict[Hashable, tuple[list[_T], int]] = {}
    for item in items:
        bucket, filled = filling.pop(kind(item), ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(item)
        if (filled := filled + size(item)) < limit:
            filling[kind(item)] = bucket, filled
    return buckets
