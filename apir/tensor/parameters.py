"""Sharding a model's parameters in place, gathering them again, and laying the optimizer's state out like them."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from apir.comm import World
from apir.dialect.rules.convolution import is_channels_last
from apir.errors import Error
from apir.frontend.inner_tensors import OWN_CLASS, OwnClass, flat_parameters, flat_state, own_class, unsharded_class
from apir.frontend.torch_internals import PARAMETER_MARK, mark_as_parameter
from apir.frontend.tracing.backward import nodes_behind
from apir.ir.types import TensorType
from apir.tensor import torch_internals
from apir.tensor.aliases import aliased, in_arrays
from apir.tensor.convert import full
from apir.tensor.elementwise import with_strides
from apir.tensor.sharded import ShardedTensor, adopt, distinct_in, type_of, wrap
from apir.tensor.shards import BaseShards, ReplicatedSource, Shards, layout_of

_WHAT = "placing a parameter"


def place_parameters(
    world: World, model: nn.Module, placements: Sequence[tuple[Tensor, TensorType]], device: torch.device | str
) -> None:
    """Give each parameter its type. The object stays the same, with its gradient, attributes and hooks.

    One from the meta device gets unfilled shards.
    """
    device = torch.empty(0, device=device).device
    moving = {id(p): (p, type) for p, type in placements if not _rests(p, type, device)}
    if not moving:
        return
    split_state_before_steps()
    torch.clear_autocast_cache()
    with torch.inference_mode(False), torch.no_grad(), torch_internals.weak_references_dropped(model):
        for parameter, _ in moving.values():
            if not _is_free(parameter):
                name = next((name for name, each in flat_parameters(model).items() if each is parameter), "?")
                raise Error(
                    f"cannot place the parameter {name} while something else holds it: a view of it, a weak "
                    "reference, DistributedDataParallel, or the graph of an earlier call. Delete that, or run its "
                    "backward(), before the first compiled call or apir.uncompile"
                )
        for parameter, type in moving.values():
            _place(world, parameter, type, device)


def _rests(parameter: Tensor, type: TensorType, device: torch.device) -> bool:
    is_sharded = isinstance(parameter, ShardedTensor)
    return type_of(parameter) == type and parameter.device == device and is_sharded != type.is_replicated


def in_use(model: nn.Module, parameters: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    """The ids of those parameters that something else would lose sight of if they got memory of their own."""
    behind_inputs = {id(node.variable) for node in nodes_behind(inputs) if hasattr(node, "variable")}
    torch.clear_autocast_cache()
    with torch.inference_mode(False), torch.no_grad(), torch_internals.weak_references_dropped(model):
        replicated = [each for each in parameters if not isinstance(each, ShardedTensor) and not each.is_meta]
        used = {id(p) for p in replicated if not _is_free(p)}
        if used:
            # A graph that is still to be run keeps some parameters, and of others only where their gradient goes.
            used.update(id(p) for p in replicated if torch_internals.holder_count(p))
    used.update(id(p) for p in replicated if id(p) in behind_inputs or (p.is_cpu and p.is_shared()))
    state = (*parameters, *flat_state(model).values())
    shared = aliased({id(each): each for tensor in state for each in _memories(tensor)}.values())
    behind = {id(each): _replicated_behind(each) for p in parameters for each in _memories(p) if id(each) not in shared}
    found = in_arrays((each for each in behind.values() if each is not None), model)
    shared |= {key for key, each in behind.items() if id(each) in found}
    return used | {id(p) for p in parameters if any(id(each) in shared for each in _memories(p))}


def _replicated_behind(memory: Tensor | BaseShards) -> Tensor | None:
    if isinstance(memory, Tensor):
        return memory
    return memory.source.tensor if isinstance(memory.source, ReplicatedSource) else None


def has_source(tensor: Tensor) -> bool:
    """Whether it is a sharded tensor whose `.data` was set to a tensor of another layout, which it still follows."""
    return isinstance(tensor, ShardedTensor) and tensor._shards.base.source is not None


def _memories(tensor: Tensor) -> list[Tensor | BaseShards]:
    """What would be replaced of a tensor and its gradient, but cannot be made to follow them."""
    if isinstance(tensor, ShardedTensor):
        return [tensor._shards.base] if has_source(tensor) else []
    both = [tensor] if not tensor.is_leaf or tensor.grad is None else [tensor, tensor.grad]
    return [x for x in both if type(x) is not ShardedTensor and x.layout is torch.strided and not x.is_meta]


def gather_model(model: nn.Module) -> None:
    """Make the parameters replicated again, and the buffers and other tensors that the modules hold directly."""
    groups: dict[tuple[World, torch.device], list[Any]] = {}
    for each in flat_parameters(model).values():
        if isinstance(each, ShardedTensor):
            groups.setdefault((each.world, each.device), []).append((each, each.dist_type.replicated))
    for (world, device), placements in groups.items():
        place_parameters(world, model, placements, device)
    with torch.inference_mode(False):
        for parameter in model.parameters():
            if isinstance(parameter.grad, ShardedTensor):
                parameter.grad = _replicated_alias(parameter.grad._shards)
        for module in model.modules():
            for name, value in (*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()):
                if isinstance(value, ShardedTensor):
                    setattr(module, name, full(value) if value.requires_grad else _replicated_alias(value._shards))
    gather_state_before_steps()


def _replicated_alias(held: Shards) -> Tensor:
    """A replicated tensor, which the sharded one and its aliases follow from now on."""
    base = held.base
    if not isinstance(source := base.source, ReplicatedSource):
        full_tensor = base.mirror(_WHAT) if source is None else _replicated_alias(source)
        source = base.source = ReplicatedSource(base.layout.world, full_tensor)
    return held.view_of(source.tensor).detach()


def _moved(world: World, tensor: Tensor, type: TensorType, device: torch.device) -> Tensor:
    """In the type's layout. What shared a sharded tensor's memory follows the result."""
    if not isinstance(tensor, ShardedTensor) or tensor.device != device:
        return _like(tensor, copy_in(world, tensor, type, device))
    if type.is_replicated:
        return _replicated_alias(tensor._shards)
    new = _like(tensor, copy_in(world, tensor, type, device))
    if isinstance(held := tensor._shards, BaseShards) and held.source is None:
        held.source = cast(ShardedTensor, new)._shards
    return new


def _like(original: Tensor, new: Tensor) -> Tensor:
    """In `channels_last`, if the original is."""
    return with_strides(new, original.stride()) if is_channels_last(original.shape, original.stride()) else new


def _is_free(parameter: Tensor) -> bool:
    if weakref.getweakrefs(parameter):
        return False
    holders = torch_internals.holder_count(parameter)
    if holders != 1 or not parameter.requires_grad:
        return holders == 0
    # A loss that outlives its backward() still holds the node that accumulates the gradient. That does no harm.
    accumulator = torch.autograd.graph.get_gradient_edge(parameter)
    is_only_holder = torch_internals.holder_count(parameter) == 1
    del accumulator
    return is_only_holder


def _place(world: World, parameter: Tensor, type: TensorType, device: torch.device) -> None:
    new = _moved(world, parameter, type, device)
    if (gradient := parameter.grad) is not None:
        gradient = gradient.to(device) if gradient.is_sparse else _moved(world, gradient, type, device)
    new = _of_the_same_kind(parameter, new)
    if isinstance(new, ShardedTensor):
        new._shards.base.is_weight = True
    own = ("_shards", PARAMETER_MARK, OWN_CLASS)
    vars(new).update({name: value for name, value in vars(parameter).items() if name not in own})
    if torch_internals.holder_count(parameter):
        torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(_refuse_old_graph)
    parameter.grad = None
    torch.utils.swap_tensors(parameter, new)
    # An old loss keeps what the parameter was. That is no alias, and needs no shards.
    vars(new).pop("_shards", None)
    parameter.grad = gradient
    torch_internals.renew_hooks(parameter)


def _of_the_same_kind(old: Tensor, new: Tensor) -> Tensor:
    """The old one is a parameter, maybe of a subclass, or else an inner tensor of one."""
    kind, is_parameter = unsharded_class(old), isinstance(old, nn.Parameter)
    is_subclass = own_class(old) is not None or nn.Parameter in kind.__mro__[1:]
    if not isinstance(new, ShardedTensor):
        new = nn.Parameter(new, old.requires_grad) if is_parameter else new.requires_grad_(old.requires_grad)
        new.__class__ = kind if is_subclass else new.__class__
        return new
    if is_subclass:
        vars(new)[OWN_CLASS] = OwnClass(kind)
        _keep_instances()
        _keep_class_attributes(kind)
    if is_parameter:
        mark_as_parameter(new)
    return new.requires_grad_(old.requires_grad)


@cache
def _keep_instances() -> None:
    """Code that tells parameters apart by their classes must take the same way once they are sharded."""
    torch_internals.widen_isinstance(lambda each: unsharded_class(each) if type(each) is ShardedTensor else object)


class _FromOwnClass:
    """An attribute of those sharded tensors whose own class has it. A `__getattr__` would slow every other one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        kind = owner if tensor is None else unsharded_class(tensor)
        found = inspect.getattr_static(kind, self._name, self)
        if tensor is not None and self._name in vars(tensor) and not self._setter(tensor):
            return vars(tensor)[self._name]
        if found is self:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return found.__get__(tensor, kind) if hasattr(type(found), "__get__") else found

    def __set__(self, tensor: Tensor, value: Any) -> None:
        if setter := self._setter(tensor):
            setter(tensor, value)
        else:
            vars(tensor)[self._name] = value

    def __delete__(self, tensor: Tensor) -> None:
        if vars(tensor).pop(self._name, self) is self:
            raise AttributeError(self._name)

    def _setter(self, tensor: Tensor) -> Any:
        found = inspect.getattr_static(unsharded_class(tensor), self._name, self)
        return None if found is self else getattr(found, "__set__", None)


@cache
def _keep_class_attributes(kind: type) -> None:
    """Its constants, properties and methods, by which a script may choose an optimizer's groups."""
    for name in set(dir(kind)).difference(dir(ShardedTensor), dir(nn.Parameter)):
        if not name.startswith("__"):
            setattr(ShardedTensor, name, _FromOwnClass(name))


def copy_in(world: World, tensor: Tensor, type: TensorType, device: torch.device) -> Tensor:
    """A copy that has the type's layout, and memory of its own."""
    layout = layout_of(world, type)
    if tensor.is_meta or device.type == "meta":
        shapes = [type.local_shape(world.mesh.coordinates(group[0])) for group in layout.groups]
        copies = [torch.empty(shape, dtype=tensor.dtype, device=device) for shape in shapes]
    else:
        shards = distinct_in(layout, tensor, _WHAT)
        # Copies, since a slice would keep the full tensor in memory.
        copies = [shard.to(device, memory_format=torch.contiguous_format, copy=True) for shard in shards]
    return wrap(world, layout.type(tensor.dtype), layout.spread(copies), device)


def _refuse_old_graph(gradients: Any) -> NoReturn:
    raise Error("this graph was built before its parameters were placed on the mesh; call the model again")


@cache
def split_state_before_steps() -> None:
    """Replicated state gives the same results, but every rank would keep all of it, and each step gather into it."""
    register_optimizer_step_pre_hook(_split_state)


@cache
def gather_state_before_steps() -> None:
    """For parameters that `apir.uncompile` has made replicated again."""
    register_optimizer_step_pre_hook(_gather_state)


def move_state_before_steps() -> None:
    """For state that was loaded in shards before it was known where its parameters would be."""
    split_state_before_steps()
    gather_state_before_steps()


def _gather_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for parameter, state in optimizer.state.items() if is_pytorchs(optimizer) else ():
        if type(parameter) is not ShardedTensor:
            for name, value in [each for each in state.items() if type(each[1]) is ShardedTensor]:
                # Fused kernels pair elements by their places in memory.
                state[name] = _like(parameter, full(value)) if value.shape == parameter.shape else full(value)


def is_pytorchs(optimizer: Optimizer) -> bool:
    """Another optimizer may keep aliases of its state, which would no longer follow it."""
    return type(optimizer).__module__.startswith(f"{torch.optim.__name__}.")


def _split_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not is_pytorchs(optimizer):
        return
    for parameter, state in optimizer.state.items():
        if type(parameter) is not ShardedTensor:
            continue
        layout = parameter._shards.layout
        for name, value in state.items():
            is_elsewhere = value._shards.layout is not layout if type(value) is ShardedTensor else type(value) is Tensor
            # Step counts have no dimensions, and must stay replicated even if their parameter has none either.
            is_alike = is_elsewhere and value.dim() and value.shape == parameter.shape
            if is_alike and not value.requires_grad and not value.is_sparse:
                shards = distinct_in(layout, value, "splitting optimizer state")
                state[name] = adopt(layout, [shard.clone() for shard in shards], value)
