"""Elementwise ops. They run straight on the shards, and no argument of theirs enters a cache."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from apir.containers import tree_map_only
from apir.dialect.torch_internals import OpOverload, kernel_of
from apir.tensor.by_rule import compute, is_expanding
from apir.tensor.gathered import run_gathered
from apir.tensor.history import NUMBERS, digest
from apir.tensor.sharded import Handler, ShardedTensor, adopt, distinct_in, tensor_of
from apir.tensor.shards import BaseShards, LocalLayout, Strides
from apir.tensor.views import geometry_of


def with_fast_path(op: OpOverload, general: Handler, in_place: bool) -> Handler:
    """For nearly every op of an optimizer's step: numbers, and tensors that own their shards and have one layout.

    It gives the results and the history that `general` would.
    """
    name, kernel = str(op), kernel_of(op)

    def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(args[0]) is not ShardedTensor:
            return general(args, kwargs)
        first: Any = args[0]._shards
        layout = first.layout
        columns: list[Any] = []
        notes: list[Any] = [name]
        tensors = 0
        for arg in args:
            if type(arg) is ShardedTensor:
                held = arg._shards
                if type(held) is not BaseShards or held.layout is not layout or held.source or not arg.is_contiguous():
                    return general(args, kwargs)
                columns.append(held.distinct)
                notes.append(held.history)
                tensors += 1
            elif type(arg) in NUMBERS:
                columns.append(repeat(arg))
                notes.append(arg)
            else:
                return general(args, kwargs)
        if not NUMBERS.issuperset(map(type, kwargs.values())) or layout.is_replicated or not layout.groups:
            return general(args, kwargs)
        distinct = [kernel(*operands, **kwargs) for operands in zip(*columns)]
        history = 0 if layout.world.is_embedded else digest([*notes, *kwargs.values()])
        if in_place:
            first.version, first.history = first.version + 1, history
            return args[0]
        result = adopt(layout, distinct, distinct[0])
        base = result._shards.base
        base.history, base.is_weight = history, tensors == 1 and first.is_weight
        return result

    return run


def elementwise(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    tensors = [arg for arg in args if isinstance(arg, ShardedTensor) or (isinstance(arg, Tensor) and arg.dim())]
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    if not sharded:
        return run_gathered(op, args, kwargs)
    strides = None
    if "memory_format" in kwargs or not all(map(Tensor.is_contiguous, tensors)):
        strides = _result_strides(op, args, kwargs, tensors)
    layout, shape = sharded[0]._shards.layout, sharded[0].shape
    if any(each._shards.layout is not layout for each in sharded) or any(each.shape != shape for each in tensors):
        return with_strides(compute(op, args, kwargs, keep_small=True), strides)
    kernel = kernel_of(op)
    distinct = [kernel(*shards, **kwargs) for shards in _arguments(op, layout, args)]
    like = distinct[0] if distinct else kernel(*map(empty_operand, args), **kwargs)
    if layout.is_replicated:
        return with_strides(like, strides)
    result = adopt(layout, distinct, like, strides)
    result._shards.base.is_weight = len(tensors) == 1 and sharded[0]._shards.base.is_weight
    return result


def elementwise_in_place(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    target = args[0]
    if not isinstance(target, ShardedTensor):
        return run_gathered(op, args, kwargs)
    shape, held, kernel = target.shape, target._shards, kernel_of(op)
    if any(isinstance(arg, Tensor) and arg.shape != shape and arg.dim() for arg in args[1:]):
        args = [arg.expand(shape) if isinstance(arg, Tensor) and arg.dim() else arg for arg in args]
    if 0 in target.stride() and any(size > 1 and not stride for size, stride in zip(shape, target.stride())):
        return run_gathered(op, (target, *args[1:]), kwargs)
    for shards in _arguments(op, held.layout, args):
        kernel(*shards, **kwargs)
    held.written(op.__name__)
    return target


def new_tensor(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """`new_zeros` and its kind read no data. Autograd fills what they make, so one of the same shape is split alike."""
    source, size, *rest = args
    layout = source._shards.layout
    # An expansion may call its own op on a small new tensor, and would never end if that were split too.
    if tuple(size) != source.shape or layout.is_replicated or is_expanding.get():
        return op(empty_operand(source), size, *rest, **kwargs)
    strides = None
    if op is torch.ops.aten.new_empty_strided.default:
        op, strides, rest = torch.ops.aten.new_empty.default, tuple(rest[0]), []
    like = op(empty_operand(source), [0], *rest, **kwargs)
    shapes = [source.dist_type.local_shape(layout.world.mesh.coordinates(group[0])) for group in layout.groups]
    return adopt(layout, [op(like, shape, *rest) for shape in shapes], like, strides)


def empty_operand(arg: Any) -> Any:
    """Next to nothing to compute on, for a rank that holds no shard but must know the result's dtype."""
    if isinstance(arg, ShardedTensor) or (isinstance(arg, Tensor) and arg.dim()):
        return torch.ones([0] * arg.dim(), dtype=arg.dtype, device=arg.device)
    return arg


def _arguments(op: OpOverload, layout: LocalLayout, args: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The arguments for each distinct shard."""
    count, what = len(layout.groups), op.__name__
    columns = []
    for arg in args:
        if isinstance(arg, ShardedTensor) and layout.dims and not arg._shards.type.dims:
            arg = arg._shards.gather(what)
        is_per_shard = isinstance(arg, ShardedTensor) or (isinstance(arg, Tensor) and arg.dim())
        columns.append(distinct_in(layout, arg, what) if is_per_shard else [arg] * count)
    return list(zip(*columns))


def _result_strides(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Strides:
    if len(tensors) == 1:
        shaped = torch.empty_like(geometry_of(tensors[0]), memory_format=kwargs.get("memory_format"))
    else:
        shaped = op(*tree_map_only(Tensor, geometry_of, args), **kwargs)
    return None if shaped.is_contiguous() else shaped.stride()


def with_strides(result: Tensor, strides: Strides) -> Tensor:
    if not isinstance(result, ShardedTensor):
        if strides is None or result.stride() == strides:
            return result.contiguous() if strides is None else result
        return result.new_empty_strided(result.shape, strides).copy_(result)
    if not strides:
        return result
    held = result._shards
    return tensor_of(BaseShards(held.layout, held.type, held.distinct, held.device, strides), strides)
