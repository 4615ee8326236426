"""What `apir.load` will do to each model, optimizer and other thing, worked out and checked before anything changes."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apir.checkpoint.formats.native import Entry, NativeReader, dtype_name
from apir.checkpoint.parts import (
    MODEL,
    OPTIMIZER,
    RESERVED,
    UNNAMED,
    VALUE,
    StatePart,
    named_state,
    parameter_numbers,
    parameters_of,
)
from apir.checkpoint.ranks import Ranks
from apir.checkpoint.reader import LoadRequest, check_scales
from apir.checkpoint.serialization import Node, branches, dotted, is_dense, rebuild, tensor_keys, tensors_by_path
from apir.comm import World
from apir.driver.compiled import compiled_forward, compiled_in
from apir.errors import Error
from apir.ir.types import TensorType
from apir.materialize.deferred import FillRequest, defer, waiting_for
from apir.materialize.filling import awaits_values, fill_now, parking_types, waiting_again_on_failure
from apir.materialize.initialization import Initialization
from apir.materialize.replay import request_replay
from apir.materialize.slots import NAMES_SHOWN, Slot, listed, slots_of
from apir.storage.paths import RemotePath
from apir.tensor import ShardedTensor
from apir.tensor.parameters import is_pytorchs, move_state_before_steps
from apir.tensor.views import geometry_of

_Placement = tuple[World, TensorType, torch.device]


class StateChange(NamedTuple):
    name: str
    make: Callable[[], None]
    undo: Callable[[], None]


@dataclass
class LoadPlan:
    """Weights are overwritten in place and are slow to put back, so whatever might refuse goes before them."""

    reader: NativeReader
    ranks: Ranks
    before_weights: list[StateChange] = field(default_factory=list)
    weights: list[Callable[[], AbstractContextManager[None]]] = field(default_factory=list)
    overwritten: list[Tensor] = field(default_factory=list)
    after_weights: list[StateChange] = field(default_factory=list)
    """Optimizers whose parameters are on the meta device until then."""
    weight_keys: set[str] = field(default_factory=set)
    checked_as_read: set[str] = field(default_factory=set)
    """Weights that would otherwise be downloaded twice. If one is damaged, the load is undone."""
    missing: dict[str, str | None] = field(default_factory=dict)
    """What will keep its state. Each has the reason, unless the checkpoint simply lacks it."""
    unexpected: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def lacks(self, key: str, problem: str | None = None) -> None:
        self.missing[key] = problem

    def refuse_or_warn(self, strict: bool) -> None:
        problems = [problem for problem in self.missing.values() if problem]
        problems[NAMES_SHOWN:] = [f"{rest} more differ"] if (rest := len(problems[NAMES_SHOWN:])) else []
        if not strict:
            self.warnings += [f"not all of {self.reader.path} was loaded: {'; '.join(problems)}"] if problems else []
            return
        if absent := [key for key, problem in self.missing.items() if not problem]:
            problems.append(f"it lacks {listed(absent)}")
        if self.unexpected:
            problems.append(f"there is no place for its {listed(self.unexpected)}")
        if problems:
            raise Error(
                f"the checkpoint {self.reader.path} does not fit: {'; '.join(problems)}. "
                "With strict=False, what fits is loaded"
            )


def plan_part(part: StatePart, parts: list[StatePart], plan: LoadPlan) -> None:
    reader, class_name = plan.reader, type(part.thing).__name__
    if (entry := reader.index.entries.get(part.name)) is None:
        names = listed(name for name in reader.index.entries if not name.startswith(f"{RESERVED}."))
        has_weights_alone = all(each.kind == MODEL for each in reader.index.entries.values())
        hint = " (to load just that, pass weights_only=True)" if has_weights_alone and part.kind == OPTIMIZER else ""
        return plan.lacks(part.name, f"it lacks {part.name}, and holds {names}{hint}")
    # These take any state without complaint, and then compute with the wrong one.
    is_trusting = part.kind == OPTIMIZER or isinstance(part.thing, torch.optim.lr_scheduler.LRScheduler)
    is_other_class = is_trusting and entry.kind != VALUE and entry.class_name != class_name
    if is_other_class or (part.kind == OPTIMIZER) != (entry.kind == OPTIMIZER):
        return plan.lacks(part.name, f"{part.name} is of the class {class_name}, and was of {entry.class_name}")
    if part.kind == MODEL:
        return _plan_model(part, entry, plan)
    if part.kind == OPTIMIZER:
        return _plan_optimizer(part, entry, parts, plan)

    if part.path[0] != RESERVED and (problem := belongs_elsewhere(part.name, reader, plan.ranks)):
        return plan.lacks(part.name, problem)
    tree, current = tree_for(entry, reader, plan.ranks), part.state()
    shapes = {path: reader.tensors[key].shape for path, key in tensor_keys(tree)}
    tensors = dict(tensors_by_path(current))
    for path, tensor in tensors.items() if part.kind == VALUE else ():
        if shapes.get(path) != tensor.shape:
            was = f"had {list(shapes[path])}" if path in shapes else "was not saved"
            return plan.lacks(part.name, f"{dotted((part.name, *path))} has the shape {list(tensor.shape)}, and {was}")
    before = copy.deepcopy(current, {id(each): Tensor.clone(each.detach()) for each in tensors.values()})
    after = rebuild(tree, reader, current)
    plan.before_weights.append(StateChange(part.name, partial(part.set_state, after), partial(part.set_state, before)))


def belongs_elsewhere(name: str, reader: NativeReader, ranks: Ranks) -> str | None:
    if reader.index.entries[name].by_rank and reader.index.launch != ranks.launch:
        return f"{name} differed between the ranks of {reader.index.launch}, and loads only there"
    return None


def tree_for(entry: Entry, reader: NativeReader, ranks: Ranks) -> Node:
    return entry.by_rank.get(str(ranks.rank), entry.tree) if reader.index.launch == ranks.launch else entry.tree


def _plan_model(part: StatePart, entry: Entry, plan: LoadPlan) -> None:
    request_replay(part.thing)  # From `apir.deferred_init`, it would otherwise be loaded in full.
    model, state, stored, reader = part.thing, part.state(), branches(entry.tree), plan.reader
    slots = {id(slot.tensor): slot for slot in reversed(slots_of(model)) if is_dense(slot.tensor)}
    keys: dict[Slot, str] = {}
    others: dict[str, Node] = {}
    for name, value in state.items():
        if name not in stored:
            continue
        if problem := _misfit(value, stored[name], reader):
            plan.lacks(f"{part.name}.{name}", f"{part.name}.{name} {problem}")
        elif id(value) not in slots:
            others[name] = stored[name]
        else:
            first = keys.setdefault(slots[id(value)], key := stored[name][1])
            if first != key and not reader.are_equal(first, key):
                plan.lacks(key, f"{first} and {key} are tied in the model, and were not")
    for name, value in state.items():
        if name not in stored and slots.get(id(value)) not in keys:
            plan.lacks(f"{part.name}.{name}")
    plan.unexpected += [f"{part.name}.{name}" for name in stored if name not in state]
    dtypes = {name: reader.tensors[node[1]].dtype for name, node in stored.items() if node[0] == "tensor"}
    fitting = {name for name in state if name in stored and f"{part.name}.{name}" not in plan.missing}
    check_scales(
        {name: (dtype, state[name]) for name, dtype in dtypes.items() if name in fitting and is_dense(state[name])},
        {name: dtype for name, dtype in dtypes.items() if name not in fitting},
        [name for name in state if f"{part.name}.{name}" in plan.missing],
    )
    if state and not keys and not others:
        plan.warnings.append(f"none of the weights of {part.name} were found in {reader.path}")

    if isinstance(reader.path, RemotePath) and (compiled_forward(model) or not awaits_values(model)):
        plan.checked_as_read |= {stored[name][1] for name in fitting if slots.get(id(state[name])) in keys}
    for slot, key in keys.items():
        plan.weight_keys.add(key)
        if not slot.tensor.is_meta:
            plan.overwritten.append(slot.tensor)
            if key not in plan.checked_as_read:
                reader.check_for(key, slot.tensor)
    if others:
        plan.before_weights.append(_through_hooks(part, state, others, reader))
    saved = set(map(id, state.values()))
    unsaved = [slot for key, slot in slots.items() if key not in saved and slot.tensor.is_meta]
    plan.weights += [partial(_restore, owner, requests) for owner, requests in _requests(model, keys, unsaved, plan)]


def _misfit(value: Any, node: Node, reader: NativeReader) -> str | None:
    if not is_dense(value):
        return None
    if node[0] != "tensor":
        return "is a tensor, and was none"
    stored = reader.tensors[node[1]]
    if stored.shape != value.shape:
        return f"has the shape {list(value.shape)}, and had {list(stored.shape)}"
    if (stored.dtype.is_floating_point, stored.dtype.is_complex) != (value.is_floating_point(), value.is_complex()):
        return f"is {value.dtype}, and was {stored.dtype}"
    return None


def _through_hooks(part: StatePart, state: Any, nodes: dict[str, Node], reader: NativeReader) -> StateChange:
    """Extra state, and what a hook has made, are for the model's own `load_state_dict`."""
    before = OrderedDict((name, _copy_of(state[name])) for name in nodes)
    after = OrderedDict((name, rebuild(node, reader, state[name])) for name, node in nodes.items())
    for each in (before, after):
        vars(each).update(getattr(state, "__dict__", {}))  # The modules' versions.
    load = partial(part.thing.load_state_dict, strict=False)
    return StateChange(part.name, partial(load, after), partial(load, before))


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _requests(
    model: nn.Module, keys: dict[Slot, str], unsaved: list[Slot], plan: LoadPlan
) -> list[tuple[nn.Module, list[FillRequest]]]:
    """By the compiled module that will place the tensors."""
    found, taken = [], set[int]()
    for owner in dict.fromkeys([*(forward.model for forward in compiled_in(model)), model]):
        slots = [slot for slot in slots_of(owner) if id(slot.tensor) not in taken]
        own = {id(slot.tensor) for slot in slots}
        if not own:
            continue
        taken |= own
        asked = {id(slot.tensor) for request in waiting_for(owner) for slot in request.slots}
        own_keys = {slot: key for slot, key in keys.items() if id(slot.tensor) in own}
        requests: list[FillRequest] = [LoadRequest(plan.reader, own_keys, "apir.load")]
        if to_make := [slot for slot in unsaved if id(slot.tensor) in own - asked]:
            requests.append(Initialization(owner, 0, None, only=to_make))
        asked |= {id(slot.tensor) for request in requests for slot in request.slots}
        blank = [slot.name for slot in slots if slot.tensor.is_meta and id(slot.tensor) not in asked]
        if blank and compiled_in(owner):
            raise Error(
                f"the checkpoint {plan.reader.path} has no values that fit {listed(blank)}, on the meta device. "
                "To load a part, call apir.initialize(model) first, and pass strict=False"
            )
        found.append((owner, requests))
    return found


@contextlib.contextmanager
def _restore(owner: nn.Module, requests: list[FillRequest]) -> Iterator[None]:
    """A compiled model on the meta device gets its values now, since the files may be gone by its first call."""
    if not awaits_values(owner):
        fill_now(owner, requests, None)
        yield
        return
    forward = compiled_forward(owner)
    with waiting_again_on_failure(owner, forward.home()[0] if forward else None):
        defer(owner, requests)
        if forward is not None:
            forward.placing.give_values({}, *forward.home())
        yield


def _plan_optimizer(part: StatePart, entry: Entry, parts: Sequence[StatePart], plan: LoadPlan) -> None:
    optimizer, tree, reader = part.thing, branches(entry.tree), plan.reader
    own = parameters_of(optimizer, parts)
    if _has_no_names(own) or _has_no_names(entry.parameters):
        if len(own) != len(entry.parameters):
            return plan.lacks(part.name, f"{part.name} has {len(own)} parameters, and had {len(entry.parameters)}")
        own = dict(zip(entry.parameters, own.values()))
    fitting = _fitting(part, own, entry, plan)

    before = optimizer.state_dict()
    numbers = dict(zip(own, parameter_numbers(before)))
    placements, stored = _placements(optimizer, fitting, plan), branches(tree["state"])
    kept = (numbers[name] for name in own if name not in fitting)
    state: dict[Any, Any] = {number: before["state"][number] for number in kept if number in before["state"]}
    for name, node in stored.items():
        if name in fitting:
            saved_dtype = entry.parameters[name][0]
            state[numbers[name]] = _read_state(node, fitting[name], placements.get(name), saved_dtype, plan)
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

    change = StateChange(part.name, lambda: _load_state(optimizer, after), lambda: _load_state(optimizer, before))
    on_meta = any(parameter.is_meta for parameter in own.values())
    (plan.after_weights if on_meta else plan.before_weights).append(change)


def _fitting(part: StatePart, own: dict[str, Tensor], entry: Entry, plan: LoadPlan) -> dict[str, Tensor]:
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


def _placements(optimizer: Optimizer, parameters: dict[str, Tensor], plan: LoadPlan) -> dict[str, _Placement]:
    """Where state of each parameter's shape goes. Before the model's first call it is parked, until a step."""
    names, can_move = {id(each): name for name, each in parameters.items()}, is_pytorchs(optimizer)
    placements: dict[str, _Placement] = {
        name: (each.world, each.dist_type, each.device)
        for name, each in parameters.items()
        if isinstance(each, ShardedTensor)
    }
    for forward in plan.ranks.forwards if can_move else ():
        world, device = forward.home()
        unplaced = [
            each
            for name, each in forward.model.named_parameters()
            if id(each) in names and names[id(each)] not in placements and name not in forward.placing.placed
            if each.is_meta or each.device == device
        ]
        for each, layout in zip(unplaced, parking_types(world.mesh, unplaced)):
            if not layout.is_replicated:
                placements[names[id(each)]] = world, layout, device
                move_state_before_steps()
    return placements


def _read_state(node: Node, parameter: Tensor, placement: _Placement | None, saved_dtype: str, plan: LoadPlan) -> Any:
    reader, state = plan.reader, {}
    for name, leaf in branches(node).items():
        if placement and leaf[0] == "tensor" and parameter.dim() and reader.tensors[leaf[1]].shape == parameter.shape:
            value = reader.sharded(leaf[1], *placement)
        else:
            value = rebuild(leaf, reader)
        # State follows a parameter whose dtype has changed.
        if name != "step" and isinstance(value, Tensor) and dtype_name(value.dtype) == saved_dtype:
            value = value.to(parameter.dtype)
        # Fused kernels pair elements by their places in memory.
        if type(value) is Tensor and value.shape == parameter.shape and not parameter.is_contiguous():
            value = torch.empty_like(geometry_of(parameter), dtype=value.dtype, device=value.device).copy_(value)
        state[name] = value
    return state or rebuild(node, reader)


def _load_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # That casts all state to its parameter's dtype, which would round a float32 copy of a bfloat16 weight.
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in zip(parameter_numbers(state), parameters):
        for name, given in state["state"].get(number, {}).items():
            cast = optimizer.state.get(parameter, {}).get(name)
            if name != "step" and isinstance(given, Tensor) and isinstance(cast, Tensor) and cast.dtype != given.dtype:
                optimizer.state[parameter][name] = given.to(cast.device)


def _has_no_names(parameters: dict[str, Any]) -> bool:
    return all(name.startswith(UNNAMED) for name in parameters)
