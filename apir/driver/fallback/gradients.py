"""Gradients of calls that run in eager fallback."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.comm import World
from apir.ir.types import TensorType
from apir.tensor import ShardedTensor, type_of
from apir.tensor.parameters import copy_in
from apir.tensor.pointwise import with_strides
from apir.tensor.views import geometry_of

_MARK = "apir.keeps_layout"


def moved(tensor: Tensor, world: World, type: TensorType, device: torch.device) -> Tensor:
    """A copy in the type's layout, through which gradients flow."""
    return _Move.apply(tensor, world, type, device, True)


def in_layout(gradient: Tensor | None, world: World, type: TensorType) -> Tensor | None:
    if gradient is None or (type.is_replicated and not isinstance(gradient, ShardedTensor)):
        return gradient
    return _Move.apply(gradient, world, type, gradient.device, False)


def keep_layouts(parameters: Iterable[Tensor], world: World) -> list[Any]:
    """Have each `.grad` laid out like its parameter. It lasts while the result is held, or a graph made meanwhile."""
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return []
    held = []
    for parameter in (each for each in parameters if each.requires_grad and each.is_leaf):
        held.append(accumulator := torch.autograd.graph.get_gradient_edge(parameter).node)
        notes: Any = accumulator.metadata
        if _MARK not in notes:
            own = parameter.world if isinstance(parameter, ShardedTensor) else world
            notes[_MARK] = accumulator.register_prehook(partial(_lay_out, own, type_of(parameter))).id
    return held


def with_zero_gradients(results: Sequence[Tensor], unused: Sequence[Tensor]) -> list[Tensor]:
    """The same results, whose backward also gives zeros to the `unused` tensors."""
    floating = [each for each in results if each.is_floating_point() or each.is_complex()]
    if not floating or not unused:
        return list(results)
    joined = dict(zip(map(id, floating), _Join.apply(len(floating), *floating, *unused)))
    return [joined.get(id(each), each) for each in results]


def _lay_out(world: World, type: TensorType, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return (in_layout(gradients[0], world, type),)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, world: World, type: TensorType, device: torch.device, keeps_strides: bool
    ) -> Tensor:
        ctx.device = tensor.device
        copy = copy_in(world, tensor, type, device)
        if not keeps_strides or tensor.is_contiguous() or not isinstance(copy, ShardedTensor):
            return copy
        # Random numbers are drawn in the order of memory.
        return with_strides(copy, torch.empty_like(geometry_of(tensor)).stride())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.to(ctx.device), None, None, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.unused = [each.detach() for each in tensors[count:]]
        return tuple(each.clone() for each in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients, *map(torch.zeros_like, ctx.unused)
