"""Turning a model's parameters into sharded ones, in place."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from apir.errors import Error
from apir.ir.types import TensorType
from apir.runtime.comm import World
from apir.runtime.tensor import torch_internals
from apir.runtime.tensor.convert import full
from apir.runtime.tensor.optimizer_state import gather_state_before_steps, split_state_before_steps
from apir.runtime.tensor.sharded import ShardedTensor, distinct_in, type_of, wrap
from apir.runtime.tensor.shards import layout_of


def place_parameters(
    world: World, model: nn.Module, placements: Sequence[tuple[nn.Parameter, TensorType]], device: torch.device | str
) -> None:
    """Give each parameter its type. The object stays the same, with its gradient, attributes and hooks.

    One from the meta device gets unfilled pieces.
    """
    device = torch.empty(0, device=device).device
    moving = {id(p): (p, type) for p, type in placements if type_of(p) != type or p.device != device}
    if not moving:
        return
    split_state_before_steps()
    torch.clear_autocast_cache()
    with torch.inference_mode(False), torch.no_grad(), torch_internals.weak_references_dropped(model):
        for parameter, _ in moving.values():
            if not _is_free(parameter):
                name = next((name for name, each in model.named_parameters() if each is parameter), "?")
                raise Error(
                    f"cannot place the parameter {name} while something else holds it: a view of it, a weak "
                    "reference, DistributedDataParallel, or the graph of an earlier call. Delete that, or run its "
                    "backward(), before the first compiled call or apir.uncompile"
                )
        for parameter, type in moving.values():
            _place(world, parameter, type, device)


def in_use(model: nn.Module, parameters: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    """The ids of the plain parameters that something else would lose sight of if they moved."""
    pending: list[Any] = [tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None]
    seen = set(pending)
    for node in pending:
        pending += (following := {each for each, _ in node.next_functions if each is not None} - seen)
        seen |= following
    behind_inputs = {id(node.variable) for node in seen if hasattr(node, "variable")}
    torch.clear_autocast_cache()
    with torch.inference_mode(False), torch.no_grad(), torch_internals.weak_references_dropped(model):
        plain = [each for each in parameters if not isinstance(each, ShardedTensor) and not each.is_meta]
        used = {id(p) for p in plain if not _is_free(p)}
        if used:
            # A graph that is still to be run keeps some parameters, and of others only where their gradient goes.
            used.update(id(p) for p in plain if torch_internals.holder_count(p))
        return used | {id(p) for p in plain if id(p) in behind_inputs or torch_internals.has_aliases(p)}


def gather_model(model: nn.Module) -> None:
    """Make the parameters plain again, and the buffers and other tensors that the modules hold directly."""
    groups: dict[tuple[World, torch.device], list[Any]] = {}
    for each in model.parameters():
        if isinstance(each, ShardedTensor):
            groups.setdefault((each.world, each.device), []).append((each, each.dist_type.plain))
    for (world, device), placements in groups.items():
        place_parameters(world, model, placements, device)
    for parameter in model.parameters():
        if isinstance(parameter.grad, ShardedTensor):
            parameter.grad = full(parameter.grad)
    for module in model.modules():
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if isinstance(value, ShardedTensor):
                setattr(module, name, full(value))
    gather_state_before_steps()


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
    new = copy_in(world, parameter, type, device)
    gradient = None if parameter.grad is None else copy_in(world, parameter.grad, type, device)
    if type.is_plain:
        new = nn.Parameter(new, parameter.requires_grad)
    else:
        setattr(new.requires_grad_(parameter.requires_grad), torch_internals.PARAMETER_MARK, True)
    if isinstance(new, ShardedTensor):
        new._shards.base.is_weight = True
    own = ("_shards", torch_internals.PARAMETER_MARK)
    vars(new).update({name: value for name, value in vars(parameter).items() if name not in own})
    if torch_internals.holder_count(parameter):
        torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(_refuse_old_graph)
    parameter.grad = None
    torch.utils.swap_tensors(parameter, new)
    parameter.grad = gradient
    torch_internals.renew_hooks(parameter)


def copy_in(world: World, tensor: Tensor, type: TensorType, device: torch.device) -> Tensor:
    """A copy that has the type's layout, and memory of its own."""
    layout = layout_of(world, type)
    if tensor.is_meta or device.type == "meta":
        shapes = [type.local_shape(world.mesh.coordinates(group[0])) for group in layout.groups]
        copies = [torch.empty(shape, dtype=tensor.dtype, device=device) for shape in shapes]
    else:
        pieces = distinct_in(layout, tensor, "placing a parameter")
        # Copies, since a slice would keep the whole in memory.
        copies = [piece.to(device, memory_format=torch.contiguous_format, copy=True) for piece in pieces]
    return wrap(world, layout.type(tensor.dtype), layout.spread(copies), device)


def _refuse_old_graph(gradients: Any) -> NoReturn:
    raise Error("this graph was built before its parameters were placed on the mesh; call the model again")
