"""`apir.compile`, and the other functions that take a model or a mesh."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor, nn

from apir.analysis.dependence import role_of
from apir.comm import World, world_for
from apir.containers import map_tensors, tensors_in
from apir.cost.cluster import Cluster
from apir.driver.auto import Auto
from apir.driver.compiled import CompiledForward, compiled_forward, compiled_in
from apir.driver.explanation import Explanation, FallbackExplanation, explanation_of
from apir.driver.memory_limit import agree_on_capacity
from apir.driver.methods import install_methods, remove_methods
from apir.driver.methods import no_sync as no_sync
from apir.driver.optimizer_steps import divide_steps_for
from apir.driver.submodules.calls import last_called
from apir.errors import Error
from apir.frontend.capture import capture as capture_invocation
from apir.frontend.guards.invocation import Invocation
from apir.frontend.inner_tensors import flat_state
from apir.ir.binding import bind, values_for
from apir.ir.interface import Role
from apir.ir.mesh import Mesh, filling, mesh_for_job
from apir.ir.module import Module
from apir.launchers import launched
from apir.materialize.filling import submit
from apir.materialize.initialization import Initialization
from apir.materialize.replay import request_replay
from apir.passes.registry import load_plugins
from apir.planner.plan import Plan
from apir.planner.request import PlanRequest
from apir.runtime.torch_internals import without_torch_compile_wrapper
from apir.strategy import Strategy, check_names, device_for, strategy_of
from apir.tensor import ShardedTensor, full, gather_model
from apir.tensor.convert import join_rows
from apir.tensor.metrics import count_samples_once
from apir.tune.job.settings import Settings, SettingsOverride, adapted, current_settings, loading_mesh, running_mesh
from apir.tune.job.watching import current_watch
from apir.verify.interpreter import evaluate

_Model = TypeVar("_Model", bound=nn.Module)


def compile(
    model: _Model, mesh: Mesh | Plan | Literal["auto"], strategy: Strategy | None = None, **options: Any
) -> _Model:
    """Make the model run on the mesh, in place, and return it. It compiles at its first call.

    The options are the fields of `apir.Strategy`, and override those of `strategy`. A plan brings its mesh and its
    strategy. With "auto" the first call measures the job's machines and plans for them. A file of settings that the
    environment variable APIR_SETTINGS names overrides all of these.
    """
    settings, watch, cluster = current_settings(), current_watch(), None
    if isinstance(mesh, Plan):
        if strategy is not None:
            raise Error("a plan has a strategy of its own; give options to change it, or give plan.mesh with yours")
        strategy, cluster, mesh = mesh.strategy, mesh.cluster, mesh.mesh
    elif isinstance(mesh, str) and mesh != "auto":
        raise Error(f'the mesh must be an apir.Mesh, a plan or "auto", not {mesh!r}; try apir.Mesh.parse')
    inner = _checked(model, Mesh() if isinstance(mesh, str) else mesh)
    if watch is not None and inner not in watch.models:
        watch.models.append(inner)
    is_survey = watch is not None and watch.surveys

    if isinstance(mesh, str):
        if settings is None or (settings.mesh is None and not is_survey):
            _install_auto(inner, PlanRequest(inner, strategy, options | dict(settings.options if settings else {})))
            return model
        mesh = Mesh(dp=-1)
    strategy = strategy_of(strategy, options)

    if settings is None:
        forward = _install(inner, mesh, strategy)
        forward.cluster = cluster or forward.cluster
        # Both stay in a settled state, so that a loader that was made under them goes on working.
        forward.auto = forward.auto and Auto(None)
        forward.override = forward.override and SettingsOverride(mesh)
        return model

    if is_survey:
        # The script's own mesh may not fit the job, and any will do.
        settings = Settings(dict(mesh_for_job(mesh) if launched() else mesh))
    with contextlib.nullcontext() if watch is None else watch.guarding(blames_settings=True):
        forward = _install(inner, *adapted(mesh, strategy, settings, watch is not None))
    own_mesh = forward.override.own_mesh if forward.override is not None and mesh == forward.mesh else mesh
    forward.auto = None
    forward.override = SettingsOverride(own_mesh, settings.micro_batch_size, strategy if is_survey else None)
    return model


def _install(model: nn.Module, mesh: Mesh, strategy: Strategy) -> CompiledForward:
    """Give every rank the weights of rank 0, and the model a compiled `forward` for this mesh and strategy."""
    check_names(model, mesh, strategy)
    state = flat_state(model)
    for name, tensor in state.items():
        if isinstance(tensor, ShardedTensor) and tensor.world.mesh != mesh:
            raise Error(
                f"{name} is placed on {tensor.world.mesh!r} and cannot move to {mesh!r}; "
                "call apir.uncompile(model) first, or load apir.full(model.state_dict()) into a new model"
            )
    load_plugins()
    world = world_for(mesh, strategy.timeout, device := device_for(model, mesh, strategy))
    replicated = [tensor.detach() for tensor in state.values() if not isinstance(tensor, ShardedTensor)]
    world.broadcast(replicated, f"compiling {type(model).__name__}")
    agree_on_capacity(world, device)
    divide_steps_for(model)
    count_samples_once(world)

    if (forward := compiled_forward(model)) is None:
        model.forward = forward = CompiledForward(model, mesh, strategy)
        install_methods(model)
    elif forward.mesh != mesh:
        forward.placing.placed = {}
        forward.retarget(mesh, strategy)
    elif forward.strategy != strategy:
        moves = (forward.strategy.shard, forward.strategy.stages) != (strategy.shard, strategy.stages)
        if forward.placing.placed and moves and (strategy.shard or strategy.stages):
            raise Error("the parameters are placed already, so shard= and stages= cannot change; compile a new model")
        forward.retarget(mesh, strategy)
    return forward


def _install_auto(model: nn.Module, request: PlanRequest) -> None:
    """Until its first call the model is compiled for data parallelism."""
    if (earlier := compiled_forward(model)) is not None and earlier.placing.placed:
        raise Error(
            f'the parameters are placed on {earlier.mesh!r} already, so "auto" has nothing to choose; '
            "call apir.uncompile(model) first"
        )
    waiting = Strategy(device=request.strategy.device, timeout=request.strategy.timeout)
    forward = _install(model, Mesh(dp=(launched() or (0, 1))[1]), waiting)
    forward.auto, forward.override = Auto(request), None


def uncompile(model: _Model) -> _Model:
    """Make a compiled model an ordinary one again, in place, and return it. Every rank calls it, and gets all of it."""
    if not isinstance(model, nn.Module):
        raise Error(f"apir.uncompile takes the model, not a {type(model).__name__}")
    forwards = compiled_in(model)
    for forward in forwards:
        forward.accumulation.sync()
        # With nothing to gather, nothing can be mixed, and one rank may call this alone.
        if any(isinstance(each, ShardedTensor) for each in flat_state(forward.model).values()):
            forward.agreement.compare_state(forward.home()[0], "apir.uncompile")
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
    inner = initialized_module(model)
    if type(seed) is not int:
        raise Error(f"apir.initialize: seed must be an integer, not {seed!r}")
    if init is not None and not callable(init):
        raise Error(f"apir.initialize: init must be a function that takes a module, not a {type(init).__name__}")
    submit(inner, [Initialization(inner, seed, init)], world_of(inner))
    return model


def capture(model: nn.Module, mesh: Mesh, /, *args: Any, **kwargs: Any) -> Module:
    """The IR of one call, before any pass. The model is left as it was."""
    model = _checked(model, mesh)
    load_plugins()
    invocation = Invocation(model, model, args, kwargs)
    device = device_for(model, mesh, Strategy(), invocation.inputs)
    return capture_invocation(invocation, mesh, "fast", device).module


def plan(
    model: nn.Module,
    cluster: Cluster,
    batch: tuple[Any, ...] | list[Any] | Mapping[str, Any] | Tensor,
    mesh: Mesh | None = None,
    strategy: Strategy | None = None,
    **options: Any,
) -> Plan:
    """The mesh and the options with the fastest step that fits the cluster's memory. The model is left as it was.

    `batch` holds the arguments of one call, for the global batch. It and the model may be on the meta device. A mesh,
    and options of `apir.compile`, that are given are kept; the rest is searched.
    """
    inner = _checked(model, Mesh() if mesh is None else mesh)
    if not isinstance(cluster, Cluster):
        raise Error(f"the cluster must be an apir.Cluster, not a {type(cluster).__name__}; try apir.Cluster.measure()")
    mesh = None if mesh is None else filling(mesh, cluster.devices)
    if mesh is not None and mesh.size > cluster.devices:
        raise Error(f"{mesh!r} has {mesh.size} ranks, but the cluster has {cluster.devices} devices")
    if not isinstance(batch, tuple | list | Mapping | Tensor):
        raise Error(f"the batch must be a tuple or a dict of the model's inputs, not a {type(batch).__name__}")
    batch = (batch,) if isinstance(batch, Tensor) else batch
    args, kwargs = ((), dict(batch)) if isinstance(batch, Mapping) else (batch, {})
    return PlanRequest(inner, strategy, options, mesh).plan(Invocation(inner, inner, args, kwargs), cluster)


@overload
def explain(model: Plan) -> Plan: ...
@overload
def explain(model: nn.Module) -> Explanation | FallbackExplanation: ...
def explain(model: nn.Module | Plan) -> Explanation | FallbackExplanation | Plan:
    """The plan of the model's last call: print it, or `save` it as a page. It does not communicate."""
    if isinstance(model, Plan):
        return model
    forward = last_called(without_torch_compile_wrapper(model)) if isinstance(model, nn.Module) else None
    if forward is None:
        raise Error("apir.explain needs a model that has been through apir.compile")
    return explanation_of(forward)


def from_local(x: Any, mesh: Mesh, dim: int = 0) -> Any:
    """A global batch from each data-parallel rank's own samples, which may differ in number.

    `x` may be a dict, list or tuple. Embedded, this process's samples are the global batch.
    """
    if not isinstance(mesh, Mesh):
        raise Error(f"apir.from_local needs an apir.Mesh, not a {type(mesh).__name__}")
    tensors = tensors_in(x)
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            raise Error(f"apir.from_local takes a rank's own samples, but {tensor!r} is a global batch already")
        if type(dim) is not int or not -tensor.dim() <= dim < tensor.dim():
            raise Error(f"apir.from_local: a tensor of shape {list(tensor.shape)} has no dimension {dim!r}")
    if mesh.data_size == 1:
        return x
    running = running_mesh(mesh)
    mesh = loading_mesh(mesh, running)
    joined = iter(join_rows(world_for(mesh), tensors, dim))
    return map_tensors(lambda _: next(joined) if mesh == running else full(next(joined)), x)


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
            shape, fill = bind(arg.type.shape, sizes), int(role_of(arg) == Role.TANGENT)
            tensors.append(torch.full(shape, fill, dtype=arg.type.dtype, device=module.entry.device))
        else:
            tensors.append(bound[index] if index in bound else next(given))
    return evaluate(module, full(tensors))


def initialized_module(model: nn.Module) -> nn.Module:
    """The model without the wrapper of `torch.compile`. It must have no lazy parameters.

    Those from `apir.deferred_init` go to the meta device now, and get their values at the first call.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise Error(f"{name}, of a lazy module, has no shape yet; call the model once to initialize it")
    request_replay(without_torch_compile_wrapper(model))
    return without_torch_compile_wrapper(model)


def world_of(model: nn.Module) -> World | None:
    return None if (forward := compiled_forward(model)) is None else forward.home()[0]


def _checked(model: nn.Module, mesh: Mesh) -> nn.Module:
    inner = initialized_module(model)
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel | torch.jit.ScriptModule):
        raise Error(f"give apir the unwrapped model, not a {type(model).__name__}")
    for name, module in inner.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and module.state_dict():
            raise Error(f"{name} is a TorchScript module, which cannot be captured; use the one that it was made from")
    if not isinstance(mesh, Mesh):
        raise Error(f"the mesh must be an apir.Mesh, such as apir.Mesh(dp=2), not a {type(mesh).__name__}")
    return inner
