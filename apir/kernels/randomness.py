"""What the `rng` ops do. The process's own generators are never advanced here."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apir.ir.mesh import Coordinates
from apir.ir.shards import shard_of
from apir.ir.types import TensorType
from apir.rng import drawing_from


def fill(
    source: Tensor,
    device: torch.device,
    method: str,
    args: Sequence[Any],
    size: Sequence[int],
    dtype: torch.dtype,
    stride: Sequence[int] | None = None,
    draw: int | None = None,
    shard: Sequence[int] = (),
) -> list[Tensor]:
    generator = _start(torch.Generator(device), source, draw, shard)
    blank = torch.empty(size, dtype=dtype, device=device)
    if stride is not None and draw is None:
        blank = torch.empty_strided(size, stride, dtype=dtype, device=device)
    drawn = getattr(blank, method)(*args, generator=generator)
    return [drawn, generator.get_state()] if draw is None else [drawn]


def fill_shard(
    source: Tensor, device: torch.device, global_type: TensorType, at: Coordinates, draws_full: bool, **attrs: Any
) -> list[Tensor]:
    """Each shard has a stream of its own, and its replicas the same."""
    if draws_full:
        attrs["size"] = global_type.shape
        return [shard_of(fill(source, device, **attrs)[0], global_type, at)]
    return fill(source, device, **attrs, shard=[at[axis.name] for axis in global_type.split_axes])


def call(source: Tensor, device: torch.device, draw: int | None, op: Callable[[], Any]) -> list[Tensor]:
    """Run a random op."""
    generator = _start(torch.Generator(device), source, draw, ())
    with drawing_from(generator):
        returned = op()
    drawn = [item for item in (returned if isinstance(returned, list | tuple) else [returned]) if torch.is_tensor(item)]
    return [*drawn, generator.get_state()] if draw is None else drawn


def _start(generator: torch.Generator, source: Tensor, draw: int | None, shard: Sequence[int]) -> torch.Generator:
    if draw is None:
        return generator.set_state(source.cpu())
    stream = hashlib.blake2b(repr((int(source), draw, *shard)).encode(), digest_size=8).digest()
    return generator.manual_seed(int.from_bytes(stream))
