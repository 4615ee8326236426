"""`apir.compile`, as it takes settings from outside the script."""

from __future__ import annotations

import contextlib
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from apir.comm import world_for
from apir.driver.api import checked, strategy_of
from apir.driver.compiled import CompiledForward, device_for
from apir.driver.settings import Settings, current_settings
from apir.frontend.capture import is_inside_a_call
from apir.frontend.invocation import Invocation
from apir.ir.mesh import Mesh, for_this_job, launched
from apir.planner import api as planner
from apir.planner.plan import Plan
from apir.runtime.torch_internals import hidden_from_torch_compile
from apir.strategy import Strategy
from apir.tune.job.adapting import adapted, cut_for, from_other_meshes, rows_of
from apir.tune.job.optimizers import optimizers_of, states_kept
from apir.tune.job.predicting import Call
from apir.tune.job.watching import Watch, current_watch

_Model = TypeVar("_Model", bound=nn.Module)


def compile(
    model: _Model, mesh: Mesh | Plan | Literal["auto"], strategy: Strategy | None = None, **options: Any
) -> _Model:
    """Make the model run on the mesh, in place, and return it. It compiles at its first call.

    The options are the fields of `apir.Strategy`, and override those of `strategy`. A plan brings its mesh and its
    strategy. With "auto" the first call measures the job's machines and plans for them. A file of settings that the
    environment variable APIR_SETTINGS names overrides all of these.
    """
    if (settings := current_settings()) is None:
        planner.compile(model, mesh, strategy, **options)
        if isinstance(tuned := vars(checked(model, Mesh()))["forward"], TunedForward):
            tuned.own_mesh, tuned.micro_batch_size = tuned.mesh, None
        return model
    inner, watch = checked(model, Mesh()), current_watch()
    if watch is not None and inner not in watch.models:
        watch.models.append(inner)
    if isinstance(mesh, Plan) and strategy is None:
        strategy, mesh = mesh.strategy, mesh.mesh
    elif mesh == "auto" and (settings.mesh is not None or (watch is not None and watch.surveys)):
        mesh = Mesh(dp=-1)
    if not isinstance(mesh, Mesh):
        return planner.compile(model, mesh, strategy, **options | dict(settings.options))
    asked = strategy_of(strategy, options)
    if watch is not None and watch.surveys:
        # The script's own mesh may not fit the job, and any will do.
        settings = Settings(dict(for_this_job(mesh) if launched() else mesh))
    with contextlib.nullcontext() if watch is None else watch.guarding(blames_settings=True):
        planner.compile(model, *adapted(mesh, asked, settings, watch is not None))
    earlier = vars(inner)["forward"]
    is_again = isinstance(earlier, TunedForward) and mesh == earlier.mesh
    inner.forward = forward = TunedForward(earlier, earlier.own_mesh if is_again else mesh, settings.micro_batch_size)
    forward.surveyed = asked if watch is not None and watch.surveys else None
    return model


class TunedForward(CompiledForward):
    def __init__(self, plain: CompiledForward, own_mesh: Mesh, size: int | None) -> None:
        vars(self).update(vars(plain))
        self.own_mesh = own_mesh
        """The one that the script gave, by which it cuts its data."""
        self.surveyed: Strategy | None = None
        """The script's options, in a run that only predicts."""
        self.micro_batch_size, self.most_rows = size, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs) if is_inside_a_call() else self._watched(args, kwargs)

    def cut_for(self, rows: int) -> None:
        """The largest batch so far decides the number of micro-batches, so a short one compiles nothing more."""
        if rows <= self.most_rows:
            return
        self.most_rows, strategy = rows, cut_for(self.mesh, self.strategy, rows, self.micro_batch_size)
        if strategy != self.strategy:
            copies = [each for each in self._copies if (each.mesh, each.strategy) == (self.mesh, self.strategy)]
            for forward in (self, *copies):
                forward.strategy = strategy
                forward.forget_programs()

    @hidden_from_torch_compile
    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch, (args, kwargs) = current_watch(), from_other_meshes((args, kwargs), self.mesh)
        watch = None if watch is None or watch.is_busy else watch
        with contextlib.nullcontext() if watch is None else watch.guarding():
            self._prepare(args, kwargs, watch)
            return super().__call__(*args, **kwargs)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], watch: Watch | None) -> None:
        if not torch.is_grad_enabled() or (watch is None and self.micro_batch_size is None):
            return
        rows, inputs = rows_of(self.__wrapped__, args, kwargs, self.strategy)
        self.cut_for(rows)
        if watch is None or not any(each.requires_grad for each in self.model.parameters()):
            return
        if self.surveyed is not None:
            invocation = Invocation(self.model, self.__wrapped__, args, kwargs)
            watch.survey(
                Call([invocation], rows, self.own_mesh, self.surveyed, states_kept(optimizers_of([self.model])))
            )
        if watch.first_trained(self.model):
            device = device_for(self.model, self.mesh, self.strategy, inputs)
            watch.begin_batch(world_for(self.mesh, self.strategy.timeout, device), device, rows, inputs)
