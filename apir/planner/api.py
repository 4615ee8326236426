"""`apir.plan`, and `apir.compile` and `apir.explain` as they take a plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeVar, overload

from torch import Tensor, nn

from apir.cost.cluster import Cluster
from apir.driver import api as runtime
from apir.driver.auto import AutoForward, compile_at_first_call
from apir.driver.explanation import Explanation
from apir.driver.fallback import FallbackExplanation
from apir.errors import Error
from apir.frontend.invocation import Invocation
from apir.ir.mesh import Mesh, filling
from apir.planner.plan import Plan
from apir.planner.request import Request
from apir.runtime.torch_internals import without_torch_compile_wrapper
from apir.strategy import Strategy

_Model = TypeVar("_Model", bound=nn.Module)


def plan(
    model: nn.Module,
    cluster: Cluster,
    batch: tuple[Any, ...] | list[Any] | Mapping[str, Any] | Tensor,
    mesh: Mesh | None = None,
    strategy: Strategy | None = None,
    **options: Any,
) -> Plan:
    """The mesh and the options with the fastest step that fits the cluster's memory. The model is left as it was.

    `batch` holds the arguments of one call, for the whole batch. It and the model may be on the meta device. A mesh,
    and options of `apir.compile`, that are given are kept; the rest is searched.
    """
    inner = runtime.checked(model, Mesh() if mesh is None else mesh)
    if not isinstance(cluster, Cluster):
        raise Error(f"the cluster must be an apir.Cluster, not a {type(cluster).__name__}; try apir.Cluster.measure()")
    mesh = None if mesh is None else filling(mesh, cluster.devices)
    if mesh is not None and mesh.size > cluster.devices:
        raise Error(f"{mesh!r} has {mesh.size} ranks, but the cluster has {cluster.devices} devices")
    if not isinstance(batch, tuple | list | Mapping | Tensor):
        raise Error(f"the batch must be a tuple or a dict of the model's inputs, not a {type(batch).__name__}")
    args, kwargs = (
        ((), dict(batch)) if isinstance(batch, Mapping) else ((batch,) if isinstance(batch, Tensor) else batch, {})
    )
    return Request(inner, strategy, options, mesh).plan(Invocation(inner, inner, args, kwargs), cluster)


def compile(
    model: _Model, mesh: Mesh | Plan | Literal["auto"], strategy: Strategy | None = None, **options: Any
) -> _Model:
    """Make the model run on the mesh, in place, and return it. It compiles at its first call.

    The options are the fields of `apir.Strategy`, and override those of `strategy`. A plan brings its mesh and its
    strategy. With "auto" the first call measures the job's machines and plans for them.
    """
    if isinstance(mesh, str):
        if mesh != "auto":
            raise Error(f'the mesh must be an apir.Mesh, a plan or "auto", not {mesh!r}; try apir.Mesh.parse')
        compile_at_first_call(runtime.checked(model, Mesh()), strategy, options)
        return model
    if not isinstance(mesh, Plan):
        runtime.compile(model, mesh, strategy, **options)
    elif strategy is not None:
        raise Error("a plan has a strategy of its own; give options to change it, or give plan.mesh with yours")
    else:
        runtime.compile(model, mesh.mesh, mesh.strategy, **options)
    forward = vars(without_torch_compile_wrapper(model))["forward"]
    if isinstance(mesh, Plan):
        forward.cluster = mesh.cluster
    if isinstance(forward, AutoForward):
        forward.request = None
    return model


@overload
def explain(model: Plan) -> Plan: ...
@overload
def explain(model: nn.Module) -> Explanation | FallbackExplanation: ...
def explain(model: nn.Module | Plan) -> Explanation | FallbackExplanation | Plan:
    """The plan of the model's last call: print it, or `save` it as a page. It does not communicate."""
    return model if isinstance(model, Plan) else runtime.explain(model)
