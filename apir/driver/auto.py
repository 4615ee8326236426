"""`apir.compile(model, "auto")`: the first call measures the job's machines, plans for them, and compiles the plan."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from apir.comm import world_for
from apir.cost.cluster import Cluster
from apir.driver import api as runtime
from apir.driver.compiled import CompiledForward, device_for
from apir.errors import Error
from apir.frontend.capture import is_inside_a_call
from apir.frontend.invocation import Invocation
from apir.frontend.refusal import Refusal
from apir.ir.mesh import Mesh, launched
from apir.planner.request import Request
from apir.planner.rough import OPTIMIZER_STATES
from apir.planner.search import OutOfMemory
from apir.planner.space import SEARCHED
from apir.runtime.torch_internals import hidden_from_torch_compile
from apir.strategy import Strategy
from apir.tensor import ShardedTensor

Choice = tuple[dict[str, int], dict[str, Any]]
"""The mesh's sizes, and the options that were searched."""


def compile_at_first_call(model: nn.Module, strategy: Strategy | None, options: Mapping[str, Any]) -> None:
    """Until then the model is compiled for data parallelism, which gives every rank the weights of rank 0."""
    request, earlier = Request(model, strategy, options), vars(model).get("forward")
    if isinstance(earlier, CompiledForward) and earlier.placing.placed:
        raise Error(
            f'the parameters are placed on {earlier.mesh!r} already, so "auto" has nothing to choose; '
            "call apir.uncompile(model) first"
        )
    waiting = Strategy(device=request.strategy.device, timeout=request.strategy.timeout)
    runtime.compile(model, Mesh(dp=(launched() or (0, 1))[1]), waiting)
    model.forward = AutoForward(vars(model)["forward"], request)


class AutoForward(CompiledForward):
    def __init__(self, plain: CompiledForward, request: Request) -> None:
        vars(self).update(vars(plain))
        self.request: Request | None = request
        """None once the mesh is chosen."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.request is not None and not is_inside_a_call() and not self.placing.placed:
            self._choose(self.request, args, kwargs)
        return super().__call__(*args, **kwargs)

    @hidden_from_torch_compile
    def _choose(self, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Rank 0 plans, so that all are sure to agree."""
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        request.mesh = next((each.world.mesh for each in tensors if isinstance(each, ShardedTensor)), None)
        device = device_for(self.model, self.mesh, self.strategy, tensors)
        world, cluster = world_for(self.mesh, self.strategy.timeout, device), Cluster.measure(device)
        outcome: Choice | Exception | None = None
        try:
            outcome = self._plan(request, args, kwargs, cluster) if world.ranks[0] == 0 else None
        except Exception as error:
            outcome = error
        failed = isinstance(outcome, Exception)
        told = world.gather_objects(f"{type(outcome).__name__}: {outcome}" if failed else outcome, "planning")[0]
        if isinstance(outcome, Exception):
            raise outcome
        if isinstance(told, str):
            raise Error(f"planning failed on rank 0, with {told}")
        copies = [each for each in self._copies if each.mesh == self.mesh and not each.placing.placed]
        for forward in (self, *copies):
            forward.mesh, forward.strategy = Mesh(**told[0]), dataclasses.replace(request.strategy, **told[1])
            forward.forget_programs()
        self.request, self.cluster = None, cluster

    def _plan(self, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any], cluster: Cluster) -> Choice:
        """For training, even if the first call only evaluates: parameters are placed once."""
        try:
            try:
                with _training(self.model):
                    plan = request.plan(Invocation(self.model, self.__wrapped__, args, kwargs), cluster)
            except (OutOfMemory, Refusal):
                if torch.is_grad_enabled() and self.model.training:
                    raise
                plan = request.plan(Invocation(self.model, self.__wrapped__, args, kwargs), cluster)
        except Refusal:
            # The call will run in eager fallback, with no graph to cost. Half the memory is left for activations.
            state = sum(each.nbytes * (2 + OPTIMIZER_STATES) for each in self.model.parameters())
            return dict(request.mesh or {"dp" if 2 * state <= cluster.memory else "fsdp": cluster.devices}), {}
        return dict(plan.mesh), {name: getattr(plan.strategy, name) for name in SEARCHED}


@contextlib.contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """A model that is in training keeps the modes of its parts, such as a frozen trunk's."""
    modes = {module: module.training for module in model.modules()}
    if not model.training and any(each.requires_grad for each in model.parameters()):
        model.train()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
