"""A snapshot of all that training changes, so that `Engine.tune` can run trials on copies, each on another mesh.

Parameters cannot move between meshes, so they come back full and unplaced. What was sharded, and on an accelerator
the weights and the optimizers' state, wait in the host's memory.
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apir.driver.compiled import CompiledForward
from apir.engine.context import Job
from apir.engine.trial import Trial
from apir.errors import Error
from apir.frontend.inner_tensors import flat_parameters, flattened
from apir.runtime.accumulation import Accumulation
from apir.tensor import ShardedTensor, full, place_parameters, type_of
from apir.tensor.shards import Shards

LONGEST_SEARCHED = 10_000
"""A longer list or dict is taken to be data, and its items are not copied."""
_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque)
_HOST = torch.device("cpu")


class _Weight(NamedTuple):
    parameter: Tensor
    value: Tensor
    gradient: Tensor | None
    device: torch.device
    learns: bool


class _Kept(NamedTuple):
    """It stands for a tensor in the copy of a container."""

    value: Tensor


class _Moved(Shards):
    """What the aliases of a weight follow once it has left their mesh."""

    def read(self, what: str) -> NoReturn:
        raise Error(f"{what}: this tensor is a view of a weight that engine.tune has moved; take it again after tune")

    def check_writable(self) -> NoReturn:
        self.read("a write")


class TrainingSnapshot:
    def __init__(self, trial: Trial, job: Job) -> None:
        """Every rank makes it. Nothing else here communicates."""
        self._wrapped = list(map(job.wrapped, job.models))
        own_forwards = [each.forward for each in self._wrapped]
        # Deep copies, such as averaged weights, must stay on the mesh of their originals.
        copies = [
            each for forward in own_forwards for each in forward.copies if vars(each.model).get("forward") is each
        ]
        self.forwards = list(dict.fromkeys([*own_forwards, *copies]))
        self._weights: dict[int, _Weight] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[Tensor | None, _Kept]] = {}
        self._generators: dict[torch.Generator, Tensor] = {}
        self._optimizers, self._device = job.optimizers, job.device
        for forward in own_forwards:
            forward.accumulation.sync()
            forward.placing.give_values({}, *forward.home())
        weights = (each for forward in self.forwards for each in flat_parameters(forward.model).values())
        self._sharded = {id(each._shards.base) for each in weights if isinstance(each, ShardedTensor)}
        for forward in self.forwards:
            if self._device != _HOST:
                forward.strategy = dataclasses.replace(forward.strategy, device=self._device)
        self._states = [(each, copy.deepcopy(full(each.state_dict()))) for each in (trial, *job.schedulers)]
        for optimizer in self._optimizers:
            for state in optimizer.state.values():
                self._note_container(state, sends_away=True)
        for each in (*job.models, trial, *job.training_state()):
            self._note_container(vars(each))
        others = [each.model for each in self.forwards if id(vars(each.model)) not in self._containers]
        # Gathering needs an order that all ranks share, and these have none.
        if (
            sum(any(isinstance(each, ShardedTensor) for each in flat_parameters(model).values()) for model in others)
            > 1
        ):
            raise Error("tune cannot move several placed copies of the model; tune before the first step")
        for model in others:
            self._note_container(vars(model))
        self._plans = [(each.mesh, each.strategy, each.auto, each.override) for each in self.forwards]
        self._tensors.clear()

    def reset(self) -> None:
        """Reset everything to copies of the snapshot, for one trial."""
        self._put_back(is_final=False)

    def restore(self) -> None:
        """The very tensors that were unsharded on the host, so that whatever shares their memory still does."""
        self._put_back(is_final=True)
        self._weights, self._containers = {}, {}

    def _put_back(self, is_final: bool) -> None:
        made: dict[int, Tensor] = {}

        def taken(item: Any) -> Any:
            if not isinstance(item, _Kept):
                return item
            if id(item) not in made:
                made[id(item)] = item.value if is_final else item.value.detach().clone()
            return made[id(item)]

        for container, saved in self._containers.values():
            if isinstance(container, dict):
                left = {key: value for key, value in container.items() if _has_weak_references(value)}
                container.clear()
                container.update({key: taken(item) for key, item in saved.items()} | left)
            else:
                container.clear()
                container.extend(map(taken, saved))
        for wrapped in self._wrapped:
            wrapped.forget()
        for forward, plan in zip(self.forwards, self._plans):
            _unplace(forward)
            forward.mesh, forward.strategy, forward.auto, forward.override = plan
            for each in flat_parameters(forward.model).values():
                self._refill(self._weights[id(each)], is_final)
        inside = {id(each) for forward in self.forwards for each in flat_parameters(forward.model).values()}
        for weight in (each for key, each in self._weights.items() if key not in inside):
            self._refill(weight, is_final)
        for generator, state in self._generators.items():
            generator.set_state(state)
        for thing, state in self._states:
            thing.load_state_dict(copy.deepcopy(state))
        for optimizer in self._optimizers if self._device != _HOST else ():
            _bring_state_at_next_step(optimizer)

    def _refill(self, weight: _Weight, is_final: bool) -> None:
        parameter, value, gradient, device, learns = weight
        parameter.grad = None
        parameter.data = value.to(device, copy=not is_final)
        parameter.requires_grad_(learns).grad = None if gradient is None else gradient.to(device, copy=not is_final)

    def _note_container(self, container: Any, sends_away: bool = False) -> None:
        if id(container) in self._containers or type(container) not in _CONTAINERS:
            return
        saved = dict(container) if isinstance(container, dict) else list(container)
        self._containers[id(container)] = container, saved
        keys: Iterable[Any] = list(saved) if isinstance(saved, dict) else range(len(saved))
        for key in keys if len(saved) <= LONGEST_SEARCHED else ():
            saved[key] = None if _has_weak_references(saved[key]) else self._noted(saved[key], sends_away)

    def _noted(self, item: Any, sends_away: bool) -> Any:
        if isinstance(item, nn.Parameter) or (isinstance(item, Tensor) and item.requires_grad and item.is_leaf):
            for _, each in flattened([("", item)]):
                if id(each) not in self._weights:
                    device = _HOST if isinstance(each, ShardedTensor) else each.device
                    value, gradient = full((each.detach(), each.grad), device=_HOST)
                    self._weights[id(each)] = _Weight(each, value, gradient, device, each.requires_grad)
        elif isinstance(item, Tensor):
            if isinstance(item, ShardedTensor) and id(item._shards.base) in self._sharded:
                raise Error(
                    "the trial or a model keeps a view of a weight, such as a state_dict(), which could not follow it "
                    "to another mesh; keep a clone, or take the view after tune"
                )
            if id(item) not in self._tensors:
                self._tensors[id(item)] = item, _Kept(full(item, device=_HOST if sends_away and item.dim() else None))
            return self._tensors[id(item)][1]
        elif isinstance(item, torch.Generator):
            self._generators[item] = item.get_state()
        else:
            self._note_container(vars(item) if isinstance(item, nn.Module | Optimizer) else item)
        return item


def _unplace(forward: CompiledForward) -> None:
    """By way of the meta device, which drops the shards without gathering them."""
    sharded = [each for each in flat_parameters(forward.model).values() if isinstance(each, ShardedTensor)]
    bases = [each._shards.base for each in sharded]
    for device in ("meta", _HOST) if sharded else ():
        world = forward.home()[0]
        place_parameters(world, forward.model, [(each, type_of(each).replicated) for each in sharded], device)
    for base in bases:
        base.source = _Moved(base.layout, base.type, [], base.device)
    forward.placing.placed.clear()
    forward.placing.parked.clear()
    forward.accumulation = Accumulation()
    forward.forget_programs()


def _has_weak_references(item: Any) -> bool:
    """A recurrent layer has such a list, which placing its parameters must be able to drop."""
    return type(item) is list and len(item) < LONGEST_SEARCHED and any(isinstance(x, weakref.ref) for x in item)


def _bring_state_at_next_step(optimizer: Optimizer) -> None:
    """By then it is sharded, which the device has room for."""
    waiting = list(optimizer.state.items())

    def bring(*_: Any) -> None:
        while waiting:
            parameter, state = waiting.pop()
            state.update({k: v.to(parameter.device) for k, v in state.items() if isinstance(v, Tensor) and v.dim()})

    optimizer.register_step_pre_hook(bring)
