"""Running an op on sharded tensors by its sharding rule, as the passes would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from apir.comm import World
from apir.comm.resharding import LocalShards, reshard
from apir.dialect.aten import AtenOp, aten_op
from apir.dialect.decompose import DECOMPOSITIONS, canonical_form
from apir.dialect.local import run_on_shards
from apir.dialect.placement import Placement
from apir.dialect.schema import OWN_NAMESPACES
from apir.dialect.torch_internals import OpOverload, library_decomposition
from apir.errors import Error
from apir.frontend.guards.fingerprint import Identity
from apir.frontend.torch_internals import running_autograd_node
from apir.ir.definition import Attrs, Site, Types, attrs_key
from apir.ir.dims import Dim
from apir.ir.types import Stages, common_stages
from apir.tensor.gathered import run_gathered, warn_of_gathering
from apir.tensor.history import running_history
from apir.tensor.sharded import ShardedTensor, first_sharded, shards_in, type_of, wrap
from apir.tensor.shards import layout_of
from apir.tensor.torch_internals import shares_memory

is_expanding = ContextVar("is_expanding", default=False)
"""Whether the ops that arrive stand for another op."""


@dataclass(frozen=True)
class OpPlan:
    """How one call runs: the types that its operands must have, and those of its results."""

    definition: AtenOp
    placement: Placement
    attrs: Attrs
    operands: Types
    results: Types

    def run(self, world: World, operands: Sequence[LocalShards], device: torch.device) -> list[list[Tensor]]:
        """Each result's distinct shards. Ranks that would compute the same share one call of the kernel."""
        axes = [axis.name for dim in self.placement.splits.values() for axis in dim.axes]
        computed: dict[tuple[int, ...], list[Tensor]] = {}

        def results_at(rank: int) -> list[Tensor]:
            coordinates = world.mesh.coordinates(rank)
            if (key := tuple(coordinates[axis] for axis in axes)) not in computed:
                shards = [operand[rank] for operand in operands]
                computed[key] = run_on_shards(self.definition, self.placement, self.attrs, shards, coordinates, device)
            return computed[key]

        return [
            [results_at(group[0])[index] for group in layout_of(world, result).groups]
            for index, result in enumerate(self.results)
        ]


def plan_for(definition: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> OpPlan | None:
    """None if no rule covers the call."""
    if definition.rule is None:
        return None
    try:
        tensors, attrs = definition.bind(args, kwargs)
        types = tuple(map(type_of, tensors))
    except Error:
        return None
    are_weights = tuple(isinstance(each, ShardedTensor) and each._shards.base.is_weight for each in tensors)
    device, is_forward = first_sharded(args, kwargs).device.type, running_autograd_node() is None
    settings = Identity(definition.rule), torch.get_default_dtype()
    return _plan(definition, types, attrs_key(attrs), are_weights, device, is_forward, settings)


@lru_cache(maxsize=2**12)
def _plan(
    definition: AtenOp,
    types: Types,
    key: tuple[Any, ...],
    are_weights: tuple[bool, ...],
    device: str,
    is_forward: bool,
    _settings: object,
) -> OpPlan | None:
    attrs = {name: value for name, _, value in key}
    if not _gives_tensors(definition, types, attrs, device) or not definition.has_rule(types, attrs, device):
        return None
    placement = definition.place(types, attrs, Site(device=device), may_expand=True)
    if (gathered := _with_weights_gathered(types, are_weights, placement.operands)) is not None:
        placement = definition.place(gathered, attrs, Site(device=device), may_expand=True)
    stages = _stages_for(types, are_weights, is_forward)
    operands, results = (tuple(type.on(stages) for type in side) for side in (placement.operands, placement.results))
    return OpPlan(definition, placement, attrs, operands, results)


def compute(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], keep_small: bool = False) -> Any:
    """Any op that writes nothing and returns new tensors. One-element results are replicated, unless `keep_small`."""
    definition = aten_op(op)
    result = NotImplemented
    if (decomposition := DECOMPOSITIONS.get(op)) is not None:
        result = _through(decomposition, definition, args, kwargs)
    if result is NotImplemented and (plan := plan_for(definition, args, kwargs)) is not None:
        label = plan.placement.expanded_label
        expansion = definition.rule.expansion(label) if definition.rule and label else None
        result = _through(expansion, definition, args, kwargs) if expansion else _by_plan(plan, args, kwargs)
    if result is NotImplemented and (library := library_decomposition(op)) is not None:
        call = _bind(definition, args, kwargs)
        if call is not None and canonical_form(definition, *call) is not None:
            result = _through(library, definition, args, kwargs)
    if result is NotImplemented:
        if _bind(definition, args, kwargs) is not None:
            warn_of_gathering(op, args, kwargs)
        return run_gathered(op, args, kwargs)
    return result if keep_small else _map_results(_gathered_if_small, result)


def _bind(definition: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Types, Attrs, str] | None:
    """None if the IR could not hold the call: its results' shapes depend on data, say, or it is simply wrong."""
    device = first_sharded(args, kwargs).device.type
    try:
        operands, attrs = definition.bind(args, kwargs)
        types = tuple(map(type_of, operands))
    except Error:
        return None
    return (types, attrs, device) if _gives_tensors(definition, types, attrs, device) else None


def _gives_tensors(definition: AtenOp, types: Types, attrs: Attrs, device: str) -> bool:
    try:
        return any(definition.returned(types, attrs, device).items)
    except Error:
        return False


def _by_plan(plan: OpPlan, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    leader, what = first_sharded(args, kwargs), plan.definition.full_name
    world, device = leader.world, leader.device
    tensors, _ = plan.definition.bind(args, kwargs)
    operands = [shards_in(world, tensor, type, what) for tensor, type in zip(tensors, plan.operands)]
    if (computed := _run_on_all(plan, world, operands, device)) is None:
        return run_gathered(plan.definition.op, args, kwargs)
    results = []
    for type, distinct in zip(plan.results, computed):
        shards, reduced = layout_of(world, type).spread(distinct), type.with_partials(())
        if type.partials:
            reduced = type.replicated if type.numel == 1 else reduced
            shards = reshard(world, shards, type, reduced, device, what, running_history.get())
        results.append(wrap(world, reduced, shards, device))
    returned = plan.definition.returned(plan.operands, plan.attrs, device.type)
    items = [item and results.pop(0) for item in returned.items]
    return tuple(items) if returned.is_sequence else items[0]


def _run_on_all(
    plan: OpPlan, world: World, operands: list[LocalShards], device: torch.device
) -> list[list[Tensor]] | None:
    """None if a custom op raises for any rank's shard. Only the unsharded op raises on all, as on one device."""
    if plan.definition.op.namespace in OWN_NAMESPACES or running_autograd_node() is not None:
        return plan.run(world, operands, device)
    try:
        computed = plan.run(world, operands, device)
    except Exception:
        computed = None
    differs = world.handshake(f"the end of {plan.definition.full_name}", fingerprint=int(computed is None)).differing
    return None if differs else computed


def _through(function: Callable[..., Any], definition: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The op in other ops. Such functions are written for values that share no memory, so they may return a view."""
    token = is_expanding.set(True)
    try:
        result = function(*args, **kwargs)
    finally:
        is_expanding.reset(token)
    if result is NotImplemented:
        return result
    taken = [item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, list) else [arg])]
    bases = [item._shards.base for item in taken if isinstance(item, ShardedTensor)]
    replicated = [item for item in taken if isinstance(item, Tensor) and not isinstance(item, ShardedTensor)]

    def own(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            tensor = tensor.contiguous()
            if any(shares_memory(tensor, other) for other in replicated):
                tensor = tensor.clone()
            replicated.append(tensor)
            return tensor
        held = tensor._shards
        distinct = held.read(definition.full_name)
        if held.base in bases:
            distinct = [shard.clone(memory_format=torch.contiguous_format) for shard in distinct]
        bases.append(held.base)
        if held.type.is_replicated:
            return distinct[0].contiguous()
        return wrap(tensor.world, held.type, held.layout.spread(distinct), held.device)

    return _map_results(own, result)


def _gathered_if_small(tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor) and tensor.numel() == 1:
        return tensor._shards.gather("a one-element result")
    return tensor


def _map_results(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    if isinstance(result, list | tuple):
        return tuple(function(item) if isinstance(item, Tensor) else item for item in result)
    return function(result)


def _with_weights_gathered(types: Types, are_weights: Sequence[bool], needed: Types) -> Types | None:
    """The types with the weights gathered over `fsdp`, if by sizes alone the batch would move to their shards."""
    axis = next((a for held, w in zip(types, are_weights) if w for a in held.split_axes if a.name == "fsdp"), None)
    if axis is None or all(
        is_weight or held.dim_of(axis) in (None, new.dim_of(axis))
        for held, is_weight, new in zip(types, are_weights, needed)
    ):
        return None
    others = {each for held in types for each in held.split_axes} - {axis}
    return tuple(
        held.with_dims([dim.only(others) or Dim.unsharded(dim.size) for dim in held.dims]) if is_weight else held
        for held, is_weight in zip(types, are_weights)
    )


def _stages_for(types: Types, are_weights: Sequence[bool], is_forward: bool) -> Stages:
    """Weights stay on their stages. Of two other operands of one size, the one that is behind catches up."""
    staged = [held for held in types if held.stages is not None]
    if len(staged) < 2 or set.intersection(*(set(held.stages or ()) for held in staged)):
        return common_stages(staged)
    weights = [held for held, is_weight in zip(types, are_weights) if is_weight and held.stages is not None]
    return common_stages(weights or sorted(staged, key=lambda held: held.stages or (), reverse=is_forward))
