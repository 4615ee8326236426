"""Layouts for the parameters of a model whose call has a graph break."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from apir.analysis.dependence import args_with
from apir.comm import World
from apir.driver.program import apply_types
from apir.errors import Error, silenced_warnings
from apir.frontend.graph_break import GraphBreak
from apir.frontend.guards.invocation import Invocation
from apir.frontend.speculative import SpeculativeTrace, speculative_traces
from apir.ir import facts
from apir.ir.dims import layout_from_axes
from apir.ir.interface import Role
from apir.ir.mesh import Mesh
from apir.ir.pass_manager import Pipeline
from apir.ir.types import TensorType
from apir.materialize.filling import parking_types
from apir.passes.registry import default_passes
from apir.strategy import Strategy, options_for_passes
from apir.tensor import type_of

ModelCall = tuple[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def plan_parameters(
    call: ModelCall,
    placed: Mapping[str, TensorType],
    strategy: Strategy,
    world: World,
    device: torch.device,
    unplanned: Mapping[str, Tensor],
) -> dict[str, TensorType]:
    """A type for each of `unplanned`: from the passes where a speculative trace uses it, or else by its size."""
    mesh, planned = world.mesh, dict[str, TensorType]()
    if not strategy.shard and all(size == 1 for name, size in mesh.items() if name != "dp"):
        return {name: type_of(each).replicated for name, each in unplanned.items()}
    with silenced_warnings():
        for trace in _traces(call, mesh, device):
            missing = {id(each) for name, each in unplanned.items() if name not in planned}
            if missing & trace.parameters:
                found = _plan(trace, missing, {**placed, **planned}, strategy)
                planned = {name: held for name, held in found.items() if name in unplanned} | planned
    rest = {name: each for name, each in unplanned.items() if name not in planned}
    for name, held in zip(rest, parking_types(mesh, list(rest.values()))):
        given = [axes for glob, axes in strategy.shard.items() if fnmatchcase(name, glob)]
        planned[name] = held.with_dims(layout_from_axes(mesh, held.shape, given[-1], name)) if given else held
    # Guesses can differ between ranks, as can what the model's own generators give.
    return world.gather_objects(planned if world.ranks[0] == 0 else None, "placing the parameters")[0]


def _traces(call: ModelCall, mesh: Mesh, device: torch.device) -> list[SpeculativeTrace]:
    try:
        return speculative_traces(Invocation(*call), mesh, device)
    except GraphBreak:
        return []


def _plan(
    trace: SpeculativeTrace, free: set[int], placed: Mapping[str, TensorType], strategy: Strategy
) -> dict[str, TensorType]:
    module = trace.module
    tensors = [torch.empty(x.shape, dtype=x.dtype, device="meta") if id(x) in free else x for x in trace.tensors]
    apply_types(module, tensors, placed)
    module.options |= options_for_passes(strategy) | {"microbatches": 1}
    passes = default_passes() if strategy.passes is None else strategy.passes
    planning = itertools.takewhile(lambda each: facts.COLLECTIVES_EXPLICIT not in each.guarantees, passes)
    try:
        Pipeline(planning).run(module)
    except Error:
        if trace.is_certain:
            raise
        return {}
    return {arg.attrs["name"]: arg.type for arg in args_with(module.entry, Role.PARAMETER)}
