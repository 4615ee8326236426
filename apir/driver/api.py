"""The functions that take a model: `apir.compile`, `initialize`, `load_weights`, `capture` and `explain`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from apir.analysis.dependence import role_of
from apir.comm import World, world_for
from apir.driver.compiled import CompiledForward, device_for
from apir.driver.explanation import Explanation
from apir.driver.fallback import FallbackExplanation
from apir.driver.methods import install_methods, remove_methods
from apir.errors import Error
from apir.frontend.capture import capture as capture_invocation
from apir.frontend.invocation import Invocation
from apir.ir.annotation import layout_from_axes
from apir.ir.binding import bind, values_for
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.ir.module import Module, Role
from apir.passes.registry import load_plugins
from apir.runtime.torch_internals import without_torch_compile_wrapper
from apir.schedule.virtual_stages import placement_for
from apir.strategy import Strategy, options_for_passes, with_options
from apir.tensor import ShardedTensor, full, gather_model
from apir.tensor.aliases import has_held_gradient
from apir.tensor.unreduced import unreduced
from apir.verify.interpreter import evaluate
from apir.weights import Initialization, Mismatch, plan_load, submit

_Model = TypeVar("_Model", bound=nn.Module)


def compile(model: _Model, mesh: Mesh, strategy: Strategy | None = None, **options: Any) -> _Model:
    """Make the model run on the mesh, in place, and return it. It compiles at its first call.

    The options are the fields of `apir.Strategy`, and override those of `strategy`.
    """
    inner = checked(model, mesh)
    strategy = strategy_of(strategy, options)
    check_names(inner, mesh, strategy)
    state = dict((*inner.named_parameters(), *inner.named_buffers()))
    for name, tensor in state.items():
        if isinstance(tensor, ShardedTensor) and tensor.world.mesh != mesh:
            raise Error(
                f"{name} is placed on {tensor.world.mesh!r} and cannot move to {mesh!r}; "
                "call apir.uncompile(model) first, or load apir.full(model.state_dict()) into a new model"
            )
    load_plugins()
    world = world_for(mesh, strategy.timeout, device_for(inner, mesh, strategy))
    plain = [tensor.detach() for tensor in state.values() if not isinstance(tensor, ShardedTensor)]
    world.broadcast(plain, f"compiling {type(inner).__name__}")

    earlier = vars(inner).get("forward")
    if not isinstance(earlier, CompiledForward):
        inner.forward = CompiledForward(inner, mesh, strategy)
        install_methods(inner)
    elif (earlier.mesh, earlier.strategy) != (mesh, strategy):
        choices = [(each.shard, each.stages) for each in (earlier.strategy, strategy)]
        if (
            earlier.mesh == mesh
            and earlier.placing.placed
            and choices[0] != choices[1]
            and (strategy.shard or strategy.stages)
        ):
            raise Error("the parameters are placed already, so shard= and stages= cannot change; compile a new model")
        earlier.placing.placed = earlier.placing.placed if earlier.mesh == mesh else {}
        earlier.mesh, earlier.strategy = mesh, strategy
        earlier.forget_programs()
    return model


def uncompile(model: _Model) -> _Model:
    """Make a compiled model an ordinary one again, in place, and return it. Every rank calls it, and gets it whole."""
    if not isinstance(model, nn.Module):
        raise Error(f"apir.uncompile takes the model, not a {type(model).__name__}")
    forwards = [each for module in model.modules() if isinstance(each := vars(module).get("forward"), CompiledForward)]
    for forward in forwards:
        forward.accumulation.sync()
        # With nothing to gather, nothing can be mixed, and one rank may call this alone.
        if any(isinstance(each, ShardedTensor) for each in (*forward.model.parameters(), *forward.model.buffers())):
            forward.agreement.compare_state(_world_for(forward), "apir.uncompile")
    gather_model(model)
    for forward in forwards:
        remove_methods(forward.model)
        del forward.model.forward
        if forward.own_forward is not None:
            forward.model.forward = forward.own_forward
    return model


def initialize(model: _Model, seed: int = 0, init: Callable[[nn.Module], Any] | None = None) -> _Model:
    """Give the model new values, the same on any mesh, and return it. On the meta device, at its first call.

    By default each module initializes itself as its library would. `init(module)` is called for each instead.
    """
    inner = _with_shapes(model)
    if type(seed) is not int:
        raise Error(f"apir.initialize: seed must be an integer, not {seed!r}")
    if init is not None and not callable(init):
        raise Error(f"apir.initialize: init must be a function that takes a module, not a {type(init).__name__}")
    submit(inner, [Initialization(inner, seed, init)], _world_of(inner))
    return model


def load_weights(model: nn.Module, path: str | os.PathLike[str], strict: bool = True) -> Mismatch:
    """Load a safetensors file or a Hugging Face folder, each rank reading only its own pieces.

    The headers are checked now. On the meta device, the reading waits for the model's first call. It returns the
    `missing_keys` and `unexpected_keys`, which are an error if `strict`.
    """
    inner = _with_shapes(model)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"apir.load_weights needs the path of a file or folder, not a {type(path).__name__}")
    requests, mismatch = plan_load(inner, Path(os.path.expanduser(path)).absolute(), strict)
    submit(inner, requests, _world_of(inner))
    return mismatch


def capture(model: nn.Module, mesh: Mesh, /, *args: Any, **kwargs: Any) -> Module:
    """The IR of one call, before any pass. The model is left as it was."""
    model = checked(model, mesh)
    load_plugins()
    invocation = Invocation(model, model, args, kwargs)
    device = device_for(model, mesh, Strategy(), invocation.inputs)
    return capture_invocation(invocation, mesh, "fast", device).module


def explain(model: nn.Module) -> Explanation | FallbackExplanation:
    """The plan of the model's last call; print it. It does not communicate."""
    forward = vars(without_torch_compile_wrapper(model)).get("forward") if isinstance(model, nn.Module) else None
    if not isinstance(forward, CompiledForward):
        raise Error("apir.explain needs a model that has been through apir.compile")
    if forward.last is None and forward.refusals.last is not None:
        return FallbackExplanation(forward.mesh, forward.placing.placed, forward.refusals.last)
    if forward.last is None:
        raise Error("the model compiles at its first call, so there is no plan to explain until then")
    program, ran_backward_inside, sizes = forward.last
    cluster, title = getattr(forward, "cluster", None), type(forward.model).__name__
    return Explanation(program.for_reading(sizes), ran_backward_inside, cluster, title)


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """A hint while accumulating: `.grad` stays partial until the next `backward()` outside it, or until it is read.

    Results are the same without it. It does nothing to a model that is not compiled.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"apir.no_sync takes the model, not a {type(model).__name__}")
    forwards = [vars(module).get("forward") for module in model.modules()]
    accumulations = [each.accumulation for each in forwards if isinstance(each, CompiledForward) and _may_defer(each)]
    for accumulation in accumulations:
        accumulation.depth += 1
    try:
        yield
    finally:
        for accumulation in accumulations:
            accumulation.depth -= 1


def _may_defer(forward: CompiledForward) -> bool:
    """Not if a rank holds a `.grad` from before, which would not show the shares that wait."""
    is_held = has_held_gradient(each for each in forward.model.parameters() if unreduced(each.grad) is None)
    return not (_world_for(forward).meet("apir.no_sync", fingerprint=is_held).differing or is_held)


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
    taken = [arg.type for index, arg in enumerate(args) if arg not in optional and index not in bound]
    sizes = values_for(module, taken, inputs)
    for index, arg in enumerate(args):
        if arg in optional:
            fill = int(role_of(arg) == Role.TANGENT)
            tensors.append(
                torch.full(bind(arg.type.shape, sizes), fill, dtype=arg.type.dtype, device=module.entry.device)
            )
        else:
            tensors.append(bound[index] if index in bound else next(given))
    return evaluate(module, full(tensors))


Module.runner = run_module


def _with_shapes(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise Error(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise Error(f"{name}, of a lazy module, has no shape yet; call the model once to initialize it")
    return without_torch_compile_wrapper(model)


def _world_of(model: nn.Module) -> World | None:
    return _world_for(forward) if isinstance(forward := vars(model).get("forward"), CompiledForward) else None


def _world_for(forward: CompiledForward) -> World:
    return world_for(forward.mesh, forward.strategy.timeout, device_for(forward.model, forward.mesh, forward.strategy))


def checked(model: nn.Module, mesh: Mesh) -> nn.Module:
    inner = _with_shapes(model)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel | torch.jit.ScriptModule):
        raise Error(f"give apir the plain model, not a {type(model).__name__}")
    if not isinstance(mesh, Mesh):
        raise Error(f"the mesh must be an apir.Mesh, such as apir.Mesh(dp=2), not a {type(mesh).__name__}")
    return inner


def strategy_of(strategy: Strategy | None, options: dict[str, Any]) -> Strategy:
    if strategy is not None and not isinstance(strategy, Strategy):
        raise Error(f"strategy must be an apir.Strategy, not a {type(strategy).__name__}; try apir.Strategy.load(path)")
    return with_options(strategy or Strategy(), options)


def check_names(model: nn.Module, mesh: Mesh, strategy: Strategy) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for glob, axes in strategy.shard.items():
        if not (names := [name for name in parameters if fnmatchcase(name, glob)]):
            raise Error(f"shard={{{glob!r}: ...}} matches no parameter; their names are like {list(parameters)[:3]}")
        for name in names:
            layout_from_axes(mesh, parameters[name].shape, axes, f"shard={{{glob!r}: {axes}}}, for {name}")
    for glob, axes in strategy.inputs.items():
        layout_from_axes(mesh, [1] * len(axes), axes, f"inputs={{{glob!r}: {axes}}}")
    count = len(placement_for(options_for_passes(strategy), mesh.get(STAGE_AXIS, 1)))
    if strategy.stages is not None:
        modules = dict(model.named_modules(remove_duplicate=False))
        if unknown := [name for name in strategy.stages if name not in modules]:
            raise Error(f"stages={list(strategy.stages)}: the model has no module {unknown[0]!r}")
        if len(strategy.stages) != count - 1:
            raise Error(
                f"stages={list(strategy.stages)}: {count} stages need {count - 1} names, one for each but the first"
            )
