"""Optimizer state by parameter name, as `torch.distributed.checkpoint.state_dict` has it, and the way back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apir.checkpoint.index import Entry, dtype_name
from apir.checkpoint.parts import MODEL, Part
from apir.checkpoint.plan import Change, Plan
from apir.checkpoint.ranks import home_of
from apir.checkpoint.trees import Node, branches, rebuild
from apir.comm import World
from apir.errors import Error
from apir.ir.types import TensorType
from apir.tensor import ShardedTensor
from apir.tensor.optimizer_state import is_pytorchs, move_state_before_steps
from apir.weights import parking_types
from apir.weights.slots import listed

_UNNAMED = "#"
Home = tuple[World, TensorType, torch.device]


def parameters_of(optimizer: Optimizer, parts: Sequence[Part]) -> dict[str, Tensor]:
    """In the optimizer's order. A name starts with its model's only if no one model has them all."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    models = {p.name: {id(each): name for name, each in p.thing.named_parameters()} for p in parts if p.kind == MODEL}
    found = set().union(*models.values()) & set(map(id, parameters))
    names = next((own for own in models.values() if found <= own.keys()), None)
    if names is None:
        names = {key: f"{model}.{name}" for model, own in reversed(models.items()) for key, name in own.items()}
    # A parameter that is listed twice has its name once.
    return {names.pop(id(each), f"{_UNNAMED}{place}"): each for place, each in enumerate(parameters)}


def named_state(state: dict[str, Any], names: list[str]) -> dict[str, Any]:
    by_number = dict(reversed(list(zip(_numbers(state), names))))
    rest = iter(names)
    return state | {
        "state": {by_number.get(key, key): own for key, own in state["state"].items()},
        "param_groups": [group | {"params": [next(rest) for _ in group["params"]]} for group in state["param_groups"]],
    }


def plan_optimizer(part: Part, entry: Entry, parts: Sequence[Part], plan: Plan) -> None:
    optimizer, tree, reader = part.thing, branches(entry.tree), plan.reader
    own = parameters_of(optimizer, parts)
    if _has_no_names(own) or _has_no_names(entry.parameters):
        if len(own) != len(entry.parameters):
            return plan.lacks(part.name, f"{part.name} has {len(own)} parameters, and had {len(entry.parameters)}")
        own = dict(zip(entry.parameters, own.values()))
    fitting = _fitting(part, own, entry, plan)

    before = optimizer.state_dict()
    numbers = dict(zip(own, _numbers(before)))
    homes, stored = _homes(optimizer, fitting, plan), branches(tree["state"])
    kept = (numbers[name] for name in own if name not in fitting)
    state: dict[Any, Any] = {number: before["state"][number] for number in kept if number in before["state"]}
    for name, node in stored.items():
        if name in fitting:
            state[numbers[name]] = _read(node, fitting[name], homes.get(name), entry.parameters[name][0], plan)
        elif name not in entry.parameters:
            state[name] = rebuild(node, reader)
    after = {key: rebuild(node, reader, before.get(key)) for key, node in tree.items() if key != "state"}
    groups, current = after["param_groups"], named_state(before, list(own))["param_groups"]
    if [set(group["params"]) for group in groups] == [set(group["params"]) for group in current]:
        # What follows the order of the parameters stays as it is now.
        orders = [
            {key: group[key] for key in ("params", "param_names") if key in group} for group in before["param_groups"]
        ]
        groups = [{k: v for k, v in old.items() if k != "param_names"} | order for old, order in zip(groups, orders)]
    else:
        if own.keys() == entry.parameters.keys():
            plan.lacks(f"{part.name}.param_groups", f"{part.name} has other parameter groups than it had")
        groups = before["param_groups"]
    after |= {"state": state, "param_groups": groups}

    change = Change(part.name, lambda: _load(optimizer, after), lambda: _load(optimizer, before))
    on_meta = any(parameter.is_meta for parameter in own.values())
    (plan.after_weights if on_meta else plan.before_weights).append(change)


def _fitting(part: Part, own: dict[str, Tensor], entry: Entry, plan: Plan) -> dict[str, Tensor]:
    fitting = {}
    compiled = {id(each) for forward in plan.ranks.forwards for each in forward.model.parameters()}
    if on_meta := [name for name, each in own.items() if each.is_meta and id(each) not in compiled]:
        raise Error(f"{part.name}'s {listed(on_meta)} are on the meta device; compile their model, and load it too")
    for name, parameter in own.items():
        if name not in entry.parameters:
            plan.lacks(f"{part.name}.state.{name}")
        elif (shape := entry.parameters[name][1]) != list(parameter.shape):
            problem = f"{part.name}'s parameter {name} has the shape {list(parameter.shape)}, and had {shape}"
            plan.lacks(f"{part.name}.state.{name}", problem)
        else:
            fitting[name] = parameter
    plan.unexpected += [f"{part.name}.state.{name}" for name in entry.parameters if name not in own]
    return fitting


def _homes(optimizer: Optimizer, parameters: dict[str, Tensor], plan: Plan) -> dict[str, Home]:
    """Where state of each parameter's shape goes. Before the model's first call it rests in pieces, until a step."""
    names, can_move = {id(each): name for name, each in parameters.items()}, is_pytorchs(optimizer)
    homes: dict[str, Home] = {
        name: (each.world, each.dist_type, each.device)
        for name, each in parameters.items()
        if isinstance(each, ShardedTensor)
    }
    for forward in plan.ranks.forwards if can_move else ():
        world, device = home_of(forward)
        unplaced = [
            each
            for name, each in forward.model.named_parameters()
            if id(each) in names and names[id(each)] not in homes and name not in forward.placing.placed
            if each.is_meta or each.device == device
        ]
        for each, layout in zip(unplaced, parking_types(world.mesh, unplaced)):
            if not layout.is_replicated:
                homes[names[id(each)]] = world, layout, device
                move_state_before_steps()
    return homes


def _read(node: Node, parameter: Tensor, home: Home | None, saved_dtype: str, plan: Plan) -> Any:
    reader, state = plan.reader, {}
    for name, leaf in branches(node).items():
        if home and leaf[0] == "tensor" and parameter.dim() and reader.index.tensors[leaf[1]].shape == parameter.shape:
            value = reader.sharded(leaf[1], *home)
        else:
            value = rebuild(leaf, reader)
        # State follows a parameter whose dtype has changed.
        if name != "step" and isinstance(value, Tensor) and dtype_name(value.dtype) == saved_dtype:
            value = value.to(parameter.dtype)
        state[name] = value
    return state or rebuild(node, reader)


def _load(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # That casts all state to its parameter's dtype, which would round a float32 copy of a bfloat16 weight.
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in zip(_numbers(state), parameters):
        for name, given in state["state"].get(number, {}).items():
            cast = optimizer.state.get(parameter, {}).get(name)
            if name != "step" and isinstance(given, Tensor) and isinstance(cast, Tensor) and cast.dtype != given.dtype:
                optimizer.state[parameter][name] = given.to(cast.device)


def _numbers(state: dict[str, Any]) -> list[int]:
    return [number for group in state["param_groups"] for number in group["params"]]


def _has_no_names(parameters: dict[str, Any]) -> bool:
    return all(name.startswith(_UNNAMED) for name in parameters)
