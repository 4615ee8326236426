"""The strides that values will have. The IR has none, but they decide whether a view copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from apir.cost.ops import FIRST, MATMUL, kernel_cost, shard_of
from apir.dialect.aten import AtenOp
from apir.dialect.base import without_layout
from apir.dialect.local import kernel, strides_needed
from apir.ir.definition import attrs_from, attrs_key
from apir.ir.dims import Dim
from apir.ir.graph import Op
from apir.ir.shards import take
from apir.ir.traits import Trait
from apir.ir.types import TensorType

Strides = tuple[int, ...] | None
"""None for a contiguous shard."""


def of_view(op: Op, strides: Strides) -> tuple[bool, tuple[Strides, ...]]:
    """Whether the op shares its operand's memory, and the strides of its results."""
    definition = op.definition
    assert isinstance(definition, AtenOp)
    if strides is None and op.has_trait(Trait.RESHAPE):
        return True, (None,)
    if is_copied_first(definition, strides):
        return False, (None,) * len(op.results)
    return _run_view(definition, op.operand_types, attrs_key(op.attrs), op.site, strides)


@lru_cache(maxsize=2**14)
def of_slice(held: TensorType, strides: Strides, dim: int, layout: Dim) -> tuple[bool, tuple[Strides, ...]]:
    tensor = _meta_tensor(held, strides)
    at = {axis.name: 0 for axis in layout.axes}
    # Other axes may have split the dimension already, and then the shard is not all of `layout`.
    if tensor.shape[dim] != layout.size:
        return _relation(tensor, [tensor.narrow(dim, 0, layout.local_size(at))])
    return _relation(tensor, [take(tensor, dim, layout, at)])


def of_kernel(op: Op, strides: Sequence[Strides]) -> list[Strides]:
    """A kernel that reads any strides lays its result out like an operand of the same shape."""
    cost = kernel_cost(op)
    follows = not isinstance(op.definition, AtenOp) or strides_needed(op.definition) != "contiguous"
    if not follows or (cost and cost.name == MATMUL) or op.name == "aten.cat":
        return [None] * len(op.results)
    if op.attrs.get("memory_format") == torch.contiguous_format:
        return [None] * len(op.results)
    like: dict[tuple[int, ...], Strides] = {}
    for operand, own in zip(op.operands, strides):
        if own is None or 0 not in own:
            like.setdefault(shard_of(operand.type).shape, own)
    shapes = [shard_of(result.type).shape for result in op.results]
    return [_dense(shape, model) if (model := like.get(shape)) else None for shape in shapes]


def is_copied_first(definition: AtenOp, strides: Strides) -> bool:
    needed = strides_needed(definition)
    return strides is not None and (needed == "contiguous" or (needed == "unit_last" and strides[-1] != 1))


@lru_cache(maxsize=2**14)
def _run_view(
    definition: AtenOp, operands: tuple[TensorType, ...], key: tuple[Any, ...], site: Any, strides: Strides
) -> tuple[bool, tuple[Strides, ...]]:
    attrs = attrs_from(key)
    local = {**without_layout(attrs), **definition.place(operands, attrs, site).local_attrs(FIRST)}
    tensors = [_meta_tensor(operands[0], strides), *(_meta_tensor(each, None) for each in operands[1:])]
    args, kwargs = definition.schema.call_arguments(tensors, local, "meta")
    returned = kernel(definition)(*args, **kwargs)
    return _relation(tensors[0], returned if isinstance(returned, list | tuple) else [returned])


def _meta_tensor(held: TensorType, strides: Strides) -> torch.Tensor:
    shape = shard_of(held).shape
    if strides is None:
        return torch.empty(shape, dtype=held.dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=held.dtype, device="meta")


def _relation(operand: torch.Tensor, results: Sequence[torch.Tensor]) -> tuple[bool, tuple[Strides, ...]]:
    shares = all(result.untyped_storage() is operand.untyped_storage() for result in results)
    return shares, tuple(None if result.is_contiguous() else result.stride() for result in results)


@lru_cache(maxsize=2**12)
def _dense(shape: tuple[int, ...], like: tuple[int, ...]) -> Strides:
    order = sorted(range(len(shape)), key=lambda dim: -like[dim])
    if (longer := [dim for dim in order if shape[dim] > 1]) == sorted(longer):
        return None
    return tuple(math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))
