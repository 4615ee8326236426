"""`apir.compile`, `apir.capture` and `apir.explain`."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from apir.errors import Error
from apir.frontend.capture import capture as capture_invocation
from apir.frontend.invocation import Invocation
from apir.ir.annotation import layout_from_axes
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.ir.module import Module, Role
from apir.passes.dependence import role_of
from apir.passes.registry import load_plugins
from apir.runtime.comm import world_for
from apir.runtime.compiled import CompiledForward, device_for
from apir.runtime.evaluate import evaluate
from apir.runtime.explanation import Explanation
from apir.runtime.strategy import Strategy, with_options
from apir.runtime.tensor import ShardedTensor, full
from apir.runtime.torch_internals import without_torch_compile_wrapper

_Model = TypeVar("_Model", bound=nn.Module)


def compile(model: _Model, mesh: Mesh, strategy: Strategy | None = None, **options: Any) -> _Model:
    """Make the model run on the mesh, in place, and return it. It compiles at its first call.

    The options are the fields of `apir.Strategy`, and override those of `strategy`.
    """
    inner = _checked(model, mesh)
    if strategy is not None and not isinstance(strategy, Strategy):
        raise Error(f"strategy must be an apir.Strategy, not a {type(strategy).__name__}; try apir.Strategy.load(path)")
    strategy = with_options(strategy or Strategy(), options)
    _check_names(inner, mesh, strategy)
    state = dict((*inner.named_parameters(), *inner.named_buffers()))
    for name, tensor in state.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(f"{name} has no values yet; initialize the model before compiling it")
        if isinstance(tensor, ShardedTensor) and tensor.world.mesh != mesh:
            raise Error(
                f"{name} is placed on {tensor.world.mesh!r} and cannot move to {mesh!r}; "
                "load apir.full(model.state_dict()) into a new model, and compile that"
            )
    load_plugins()
    world = world_for(mesh, strategy.timeout, device_for(inner, strategy))
    plain = [tensor.detach() for tensor in state.values() if not isinstance(tensor, ShardedTensor)]
    world.broadcast(plain, f"compiling {type(inner).__name__}")

    earlier = vars(inner).get("forward")
    if not isinstance(earlier, CompiledForward):
        inner.forward = CompiledForward(inner, mesh, strategy)
    elif (earlier.mesh, earlier.strategy) != (mesh, strategy):
        placing = [(each.shard, each.stages) for each in (earlier.strategy, strategy)]
        if earlier.mesh == mesh and earlier.placed and placing[0] != placing[1] and (strategy.shard or strategy.stages):
            raise Error("the parameters are placed already, so shard= and stages= cannot change; compile a new model")
        earlier.placed = earlier.placed if earlier.mesh == mesh else {}
        earlier.mesh, earlier.strategy = mesh, strategy
        earlier.forget_programs()
    return model


def capture(model: nn.Module, mesh: Mesh, /, *args: Any, **kwargs: Any) -> Module:
    """The IR of one call, before any pass. The model is left as it was."""
    model = _checked(model, mesh)
    load_plugins()
    invocation = Invocation(model, model, args, kwargs)
    device = device_for(model, Strategy(), invocation.inputs)
    return capture_invocation(invocation, mesh, "fast", torch.device("cpu") if device.type == "meta" else device).module


def explain(model: nn.Module) -> Explanation:
    """The plan of the model's last call; print it. It does not communicate."""
    forward = vars(without_torch_compile_wrapper(model)).get("forward") if isinstance(model, nn.Module) else None
    if not isinstance(forward, CompiledForward):
        raise Error("apir.explain needs a model that has been through apir.compile")
    if forward.last is None:
        raise Error("the model compiles at its first call, so there is no plan to explain until then")
    return Explanation(*forward.last)


def run_module(module: Module, *inputs: Tensor) -> tuple[Tensor, ...]:
    """`Module.run`. Where they are left out, the incoming gradients are ones and the seed is 0."""
    args = module.entry.args
    optional = [arg for arg in args if role_of(arg) in (Role.TANGENT, Role.RANDOM)]
    if len(inputs) == len(args):
        return evaluate(module, full(inputs))
    bound = module.bound if len(inputs) != len(args) - len(optional) else {}
    if len(inputs) != (expected := len(args) - len(optional) - len(bound)):
        raise Error(
            f"@{module.entry.name} takes {expected} tensors, or {len(args)} for all its arguments, not {len(inputs)}"
        )
    given, tensors = iter(inputs), []
    for index, arg in enumerate(args):
        if arg in optional:
            fill = int(role_of(arg) == Role.TANGENT)
            tensors.append(torch.full(arg.type.shape, fill, dtype=arg.type.dtype, device=module.entry.device))
        else:
            tensors.append(bound[index] if index in bound else next(given))
    return evaluate(module, full(tensors))


Module.runner = run_module


def _checked(model: nn.Module, mesh: Mesh) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise Error(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel | torch.jit.ScriptModule):
        raise Error(f"give apir the plain model, not a {type(model).__name__}")
    if not isinstance(mesh, Mesh):
        raise Error(f"the mesh must be an apir.Mesh, such as apir.Mesh(dp=2), not a {type(mesh).__name__}")
    return without_torch_compile_wrapper(model)


def _check_names(model: nn.Module, mesh: Mesh, strategy: Strategy) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for glob, axes in strategy.shard.items():
        if not (names := [name for name in parameters if fnmatchcase(name, glob)]):
            raise Error(f"shard={{{glob!r}: ...}} matches no parameter; their names are like {list(parameters)[:3]}")
        for name in names:
            layout_from_axes(mesh, parameters[name].shape, axes, f"shard={{{glob!r}: {axes}}}, for {name}")
    for glob, axes in strategy.inputs.items():
        layout_from_axes(mesh, [1] * len(axes), axes, f"inputs={{{glob!r}: {axes}}}")
    if strategy.stages is not None:
        modules, count = dict(model.named_modules(remove_duplicate=False)), mesh.get(STAGE_AXIS, 1)
        if unknown := [name for name in strategy.stages if name not in modules]:
            raise Error(f"stages={list(strategy.stages)}: the model has no module {unknown[0]!r}")
        if len(strategy.stages) != count - 1:
            raise Error(
                f"stages={list(strategy.stages)}: {count} stages need {count - 1} names, one for each but the first"
            )
