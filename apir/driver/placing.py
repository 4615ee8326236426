"""Where one model's parameters rest, and moving them there."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from apir.comm import World
from apir.driver.program import Program, resting_type
from apir.errors import warn
from apir.frontend.inner_tensors import flat_buffers, flat_parameters
from apir.ir.types import TensorType
from apir.materialize.filling import awaits_values, fill_at_placement, parking_types
from apir.tensor import ShardedTensor, place_parameters, type_of
from apir.tensor.parameters import has_source, in_use, move_state_before_steps
from apir.tensor.sharded import drop_source

Planner = Callable[[dict[str, Tensor]], dict[str, TensorType]]


class Placing:
    """The methods that place return whether a parameter has got its layout just now."""

    _times_held = 0

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.placed: dict[str, TensorType] = {}
        self.parked: set[str] = set()
        """Parameters from the meta device that no call has used. The first that does may still move them."""

    def give_values(self, planned: Mapping[int, TensorType], world: World, device: torch.device) -> bool:
        """Place and fill what is on the meta device, given types by `id`. Returns whether there was anything to do."""
        if not awaits_values(self.model):
            return False
        unused = {name: p for name, p in flat_parameters(self.model).items() if p.is_meta and id(p) not in planned}
        types = dict(zip(map(id, unused.values()), parking_types(world.mesh, list(unused.values()))))
        self.parked.update(unused)
        fill_at_placement(self.model, {**planned, **types}, world, device)
        return True

    def park_on(self, world: World, device: torch.device) -> None:
        """Give provisional layouts to the parameters that the first call would move there from another device."""
        named = {name: each for name, each in flat_parameters(self.model).items() if not each.is_meta}
        elsewhere = {name: each for name, each in named.items() if each.device != device and name not in self.placed}
        moving: list[Any] = list(zip(elsewhere.values(), parking_types(world.mesh, list(elsewhere.values()))))
        if self._move(moving, [], (), world, device):
            self.parked.update(elsewhere)
            move_state_before_steps()

    def place_for(self, program: Program, tensors: Sequence[Tensor], world: World, device: torch.device) -> bool:
        """Also a parameter that has been replaced since, as `load_state_dict(assign=True)` does."""
        parameters = [tensors[index] for index in program.parameters]
        moving: list[Any] = [
            (each, held)
            for each, (name, held) in zip(parameters, program.parameter_types)
            if name in self.parked
            or (not isinstance(each, ShardedTensor) and (not held.is_replicated or each.device != device))
            # `functional_call` may pass a computed weight, which swapping would cut from its graph.
            if each.is_leaf
        ]
        has_moved = self._move(moving, parameters, tensors, world, device)
        if not self.placed:
            self._move_buffers(device)
        if self.parked:
            self.parked.difference_update(name for name, _ in program.parameter_types)
        self.placed.update(program.parameter_types)
        return has_moved

    def place_all(
        self,
        plan: Planner,
        world: World,
        device: torch.device,
        inputs: Sequence[Tensor] = (),
        within: nn.Module | None = None,
    ) -> bool:
        """Which parameters a call in eager fallback uses is known only when it is too late to move them.

        With `within`, only those of that submodule.
        """
        named = flat_parameters(self.model)
        if within is not None:
            own = set(map(id, flat_parameters(within).values()))
            named = {name: each for name, each in named.items() if id(each) in own}
        unplanned: dict[str, Tensor] = {
            name: each
            for name, each in named.items()
            if name in self.parked or (name not in self.placed and not isinstance(each, ShardedTensor))
        }
        planned = plan(unplanned) if unplanned else {}
        types = {name: planned.get(name) or resting_type(each, self.placed.get(name)) for name, each in named.items()}
        self.give_values({id(named[name]): held for name, held in types.items()}, world, device)
        # Ops need their operands on one device. As with `Module.to`, aliases stay behind on the other.
        elsewhere = [(named[name], held) for name, held in types.items() if named[name].device != device]
        place_parameters(world, self.model, elsewhere, device)
        moving = [(named[name], held) for name, held in types.items() if type_of(named[name]) != held]
        self._move(moving, list(named.values()), inputs, world, device)
        self._move_buffers(device)
        self.parked.difference_update(named if within is not None else list(self.parked))
        self.placed.update(types)
        return bool(unplanned)

    def place_like(self, original: Placing, world: World, device: torch.device) -> None:
        """For a deep copy, such as one for averaged weights, so that ops between the two never communicate."""
        moving = {
            name: (each, held)
            for name, each in flat_parameters(self.model).items()
            if name not in self.placed and not isinstance(each, ShardedTensor)
            if (held := original.placed.get(name)) is not None
            and (held.shape, held.dtype, device) == (each.shape, each.dtype, each.device)
        }
        # Parameters that are in use stay as they are, which only costs time.
        used = in_use(self.model, [each for each, _ in moving.values()], ())
        place_parameters(world, self.model, [pair for pair in moving.values() if id(pair[0]) not in used], device)
        self.placed.update((name, held) for name, (_, held) in moving.items())

    def _move_buffers(self, device: torch.device) -> None:
        """Otherwise each call would copy them there, and wait for it."""
        with torch.inference_mode(False):
            for buffer in (each for each in flat_buffers(self.model).values() if each.device != device):
                buffer.data = buffer.to(device)

    def _is_time_to_collect(self) -> bool:
        """What is left of a submodule's trace holds its input, with the graph behind it. Ever more rarely."""
        self._times_held += 1
        return self._times_held.bit_count() == 1

    def _move(
        self, moving: list[Any], parameters: list[Tensor], inputs: Sequence[Tensor], world: World, device: torch.device
    ) -> bool:
        """Give memory of their own to the `moving` parameters and to those with a source, unless they are in use."""
        with_source = list(filter(has_source, parameters))
        if not (candidates := [*(each for each, _ in moving), *with_source]):
            return False
        if (used := in_use(self.model, candidates, inputs)) and self._is_time_to_collect():
            gc.collect()
            used = in_use(self.model, candidates, inputs)
        # What one rank alone holds must stay on all, since their layouts must be equal.
        told = world.gather_objects([id(each) in used for each in candidates], f"placing {len(candidates)} parameters")
        if staying := {id(each) for each, *is_used in zip(candidates, *told) if any(is_used)}:
            name = next((name for name, each in flat_parameters(self.model).items() if id(each) in staying), "?")
            warn(
                f"parameters ({name}, {len(staying)} in all) stay replicated, which costs memory and time, "
                "while something else holds them: a state_dict(), .data or view from before the first call, an array, "
                "a tensor that .data was set to, or the graph of an earlier computation. They are placed at the "
                "first call after that is gone"
            )
        for each in with_source:
            if id(each) not in staying and has_source(each):
                drop_source(cast(ShardedTensor, each)._shards.base)
        moving = [(each, held) for each, held in moving if id(each) not in staying]
        place_parameters(world, self.model, moving, device)
        return bool(moving)
