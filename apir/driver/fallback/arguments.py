"""Resharding the arguments of an eager call, and the gradients that flow back from it."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from apir.comm import World
from apir.errors import Error
from apir.frontend.guards.invocation import names_of
from apir.frontend.guards.side_effects import state_refs_in
from apir.frontend.structure import MAX_DEPTH
from apir.frontend.torch_internals import memory_range
from apir.ir.graph import Function
from apir.ir.interface import Role
from apir.ir.mesh import Axis, Mesh
from apir.ir.module import Module
from apir.ir.types import TensorType
from apir.passes.sharding.annotations import batch_layouts, with_sequence
from apir.runtime.agreement import unify_replicas
from apir.strategy import Strategy
from apir.tensor import ShardedTensor, type_of, version_of
from apir.tensor.elementwise import with_strides
from apir.tensor.parameters import copy_in
from apir.tensor.views import geometry_of

Path = tuple[Any, ...]
_MARK = "apir.keeps_layout"


class EagerArguments:
    """The tensors in tuples, lists, dicts and dataclasses. Other objects, such as a cache, are passed as they are."""

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.forward, self._given = forward, (args, kwargs)
        found: dict[Path, Tensor] = {}
        _replace(self._given, lambda tensor, path: found.setdefault(path, tensor), (), set())
        self.tensors, self.names = list(found.values()), names_of(forward, list(found))

    @contextmanager
    def split(self, strategy: Strategy, world: World, device: torch.device) -> Iterator[Any]:
        """Gives `args` and `kwargs` with split copies. Afterwards, what the model wrote to a copy is in its source."""
        inputs = tuple(zip(self.names, map(type_of, self.tensors)))
        types = _batch_types(world.mesh, tuple(strategy.inputs.items()), inputs)
        copies = {
            id(tensor): (name, tensor, copy := _Move.apply(tensor, world, held, device, True), version_of(copy))
            for name, tensor, held in zip(self.names, self.tensors, types)
            if tensor.layout is torch.strided and (held != type_of(tensor) or tensor.device != device)
        }
        swaps = {key: copy for key, (_, _, copy, _) in copies.items()}
        try:
            yield _replace(self._given, lambda tensor, _: swaps.get(id(tensor), tensor), (), set())
        finally:
            sources = {id(copy): tensor for _, tensor, copy, _ in copies.values()}
            _replace(self._given, lambda tensor, _: sources.get(id(tensor), tensor), (), set())
        for name, tensor, copy, version in copies.values():
            if copy.shape != tensor.shape:
                raise Error(f"the model changes the shape of its input {name!r} in place. Use the op without the _")
            if version_of(copy) != version:
                self._check_is_private(name, tensor)
                with torch.set_grad_enabled(torch.is_grad_enabled() and not (tensor.is_leaf and tensor.requires_grad)):
                    tensor.copy_(copy)

    def _check_is_private(self, name: str, written: Tensor) -> None:
        start, end = memory_range(written)
        for other, tensor in zip(self.names, self.tensors):
            if tensor is not written and (span := memory_range(tensor))[0] < end and start < span[1]:
                raise Error(f"{name!r} and {other!r} share memory, and the model writes to one of them. Pass a clone")


def _replace(value: Any, function: Callable[[Tensor, Path], Tensor], path: Path, seen: set[int]) -> Any:
    """Unlike `map_tensors`, it changes the caller's own containers in place. Only tuples are made anew."""
    if isinstance(value, Tensor):
        return function(value, path)
    if len(path) > MAX_DEPTH:
        raise Error(f"the model's arguments are nested more than {MAX_DEPTH} deep; flatten them")
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_replace(item, function, (*path, index), seen) for index, item in enumerate(value)]
        return value if all(new is old for new, old in zip(items, value)) else getattr(value, "_make", tuple)(items)
    is_container = isinstance(value, list | dict | UserDict | SimpleNamespace) or dataclasses.is_dataclass(type(value))
    if is_container and id(value) not in seen:
        seen.add(id(value))
        for ref in state_refs_in(value):
            old = ref.read()
            new = {key: _replace(item, function, (*path, key), seen) for key, item in old.items()}
            if any(new[key] is not item for key, item in old.items()):
                ref.write(new)
    return value


@lru_cache(maxsize=256)
def _batch_types(mesh: Mesh, option: Any, inputs: tuple[tuple[str, TensorType], ...]) -> list[TensorType]:
    """As the passes would split these inputs."""
    function = Function("step")
    for name, held in inputs:
        function.add_result(function.add_arg(held, name, {"role": Role.INPUT, "name": name}), {})
    module = Module(mesh, function)
    module.options["inputs"] = option
    layouts = with_sequence(module, batch_layouts(module), Axis("sp", mesh.get("sp", 1)))
    return [arg.type.with_dims(layouts.get(arg, arg.type.dims)) for arg in function.args]


def in_layout(gradient: Tensor | None, world: World, type: TensorType) -> Tensor | None:
    if gradient is None or gradient.is_sparse or (type.is_replicated and not isinstance(gradient, ShardedTensor)):
        return gradient
    return _Move.apply(gradient, world, type, gradient.device, False)


class GradientLayouts:
    """Has each `.grad` laid out like its parameter. That lasts while this is held, or a graph made meanwhile."""

    def __init__(self, parameters: Iterable[Tensor], world: World) -> None:
        self._held: dict[int, tuple[Any, _LayOut, bool]] = {}
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return
        for parameter in (each for each in parameters if each.requires_grad and each.is_leaf):
            accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
            notes: Any = accumulator.metadata
            if (hook := notes.get(_MARK)) is None:
                own = parameter.world if isinstance(parameter, ShardedTensor) else world
                accumulator.register_prehook(hook := notes.setdefault(_MARK, _LayOut(own, type_of(parameter))))
            self._held[id(parameter)], hook.is_needed = (accumulator, hook, hook.is_needed), True

    def leave_to_programs(self, parameters: Set[int]) -> None:
        """These, by id, get gradients only from programs, which lay them out. An earlier graph may still need it."""
        for key in parameters & self._held.keys():
            _, hook, was_needed = self._held[key]
            hook.is_needed = was_needed


@dataclasses.dataclass
class _LayOut:
    world: World
    type: TensorType
    is_needed: bool = False

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
        if not self.is_needed:
            return None
        if (gradient := in_layout(gradients[0], self.world, self.type)) is not None:
            unify_replicas(self.world, gradient, "backward in eager fallback")
        return (gradient,)


def with_zero_gradients(results: Sequence[Tensor], unused: Sequence[Tensor]) -> list[Tensor]:
    """The same results, whose backward also gives zeros to the `unused` tensors."""
    floating = [each for each in results if each.is_floating_point() or each.is_complex()]
    if not floating or not unused:
        return list(results)
    joined = dict(zip(map(id, floating), _Join.apply(len(floating), *floating, *unused)))
    return [joined.get(id(each), each) for each in results]


class _Move(torch.autograd.Function):
    """A copy in the type's layout, through which gradients flow."""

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
