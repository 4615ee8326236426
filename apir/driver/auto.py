"""`apir.compile(model, "auto")`: the first call measures the job's machines, and plans for them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from apir.comm import World
from apir.cost.cluster import Cluster
from apir.cost.ops import OPTIMIZER_STATES
from apir.errors import Error
from apir.frontend.graph_break import GraphBreak
from apir.frontend.guards.invocation import Invocation
from apir.frontend.prologue import is_ordinary, on_host
from apir.ir.mesh import Mesh
from apir.planner.request import PlanRequest
from apir.planner.search import OutOfMemory
from apir.planner.space import SEARCHED
from apir.strategy import Strategy

_Chosen = tuple[dict[str, int], dict[str, Any]]
"""The mesh's sizes, and the options that were searched."""


@dataclasses.dataclass
class Auto:
    request: PlanRequest | None
    """None once the mesh is chosen."""

    def choose(
        self,
        model: nn.Module,
        invocation: Callable[[], Invocation],
        mesh: Mesh | None,
        world: World,
        device: torch.device,
    ) -> tuple[Mesh, Strategy, Cluster]:
        """Rank 0 plans, so that all are sure to agree. `mesh` is that of the batch, if it is sharded already."""
        request = self.request
        assert request is not None
        request.mesh, cluster = mesh, Cluster.measure(device)
        invocation = _with_gathered_inputs(invocation)
        try:
            chosen = _plan(request, model, invocation, cluster) if world.ranks[0] == 0 else None
        except Exception as error:
            world.gather_objects(f"{type(error).__name__}: {error}", "planning")
            raise
        if isinstance(told := world.gather_objects(chosen, "planning")[0], str):
            raise Error(f"planning failed on rank 0, with {told}")
        self.request = None
        return Mesh(**told[0]), dataclasses.replace(request.strategy, **told[1]), cluster


def _with_gathered_inputs(invocation: Callable[[], Invocation]) -> Callable[[], Invocation]:
    """The model may read their values, and rank 0 cannot gather them alone."""
    copies: dict[Any, Any] = {}
    with contextlib.suppress(GraphBreak):
        for tensor in (each for each in invocation().inputs if not is_ordinary(each)):
            on_host(tensor, copies)

    def made() -> Invocation:
        (call := invocation()).ahead.update(copies)
        return call

    return made


def _plan(request: PlanRequest, model: nn.Module, invocation: Callable[[], Invocation], cluster: Cluster) -> _Chosen:
    """For training, even if the first call only evaluates: parameters are placed once."""
    try:
        try:
            with _training(model):
                plan = request.plan(invocation(), cluster)
        except (OutOfMemory, GraphBreak):
            if torch.is_grad_enabled() and model.training:
                raise
            plan = request.plan(invocation(), cluster)
    except GraphBreak:
        # The call will run in eager fallback, with no graph to cost. Half the memory is left for activations.
        state = sum(each.nbytes * (2 + OPTIMIZER_STATES) for each in model.parameters())
        return dict(request.mesh or {"dp" if 2 * state <= cluster.usable_memory else "fsdp": cluster.devices}), {}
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
