"""The `forward` of a compiled model."""

from __future__ import annotations

import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from apir.errors import Error, warn
from apir.frontend.capture import capture, is_capturing
from apir.frontend.invocation import Invocation
from apir.ir.graph import Value
from apir.ir.mesh import Mesh
from apir.ir.module import Role
from apir.ir.types import TensorType
from apir.runtime import torch_internals
from apir.runtime.accumulation import Accumulation
from apir.runtime.agreement import advance_generator, agree
from apir.runtime.call import Call
from apir.runtime.comm import World, world_for
from apir.runtime.program import Program
from apir.runtime.strategy import Strategy
from apir.runtime.tensor import ShardedTensor, full, place_parameters, type_of
from apir.runtime.weights import awaits_values, fill_at_placement, parking_types

MAX_PROGRAMS = 64
"""The programs that one model keeps. Past that, the one unused for longest is dropped."""


class CompiledForward:
    """It is an instance attribute of the model, so the model's class stays as it was."""

    def __init__(self, model: nn.Module, mesh: Mesh, strategy: Strategy) -> None:
        self.model, self.mesh, self.strategy = model, mesh, strategy
        self.own_forward: Callable[..., Any] | None = vars(model).get("forward")
        self.placed: dict[str, TensorType] = {}
        self.parked: set[str] = set()
        """Parameters from the meta device that no call has used. The first that does may still move them."""
        self.forget_programs()
        self.accumulation = Accumulation()

    def forget_programs(self) -> None:
        self._programs: OrderedDict[Hashable, list[Program]] = OrderedDict()
        self.last: tuple[Program, bool] | None = None
        """The last call's program, and whether it ran backward inside the call."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": OrderedDict(), "last": None}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own_forward or type(self.model).forward.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs) if is_capturing() else self._run(args, kwargs)

    @torch_internals.hidden_from_torch_compile
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch_internals.is_inside_distributed_data_parallel():
            raise Error(
                "a compiled model syncs its own gradients; drop DistributedDataParallel and use apir.Mesh(dp=...)"
            )
        invocation = Invocation(self.model, self.__wrapped__, args, kwargs)
        device = device_for(self.model, self.mesh, self.strategy, invocation.inputs)
        world = world_for(self.mesh, self.strategy.timeout, device)
        # Checking the passes needs values before there is a plan. Giving values replaces buffers, hence the new start.
        if self.strategy.check and self._give_values(None, [], world, device):
            return self._run(args, kwargs)
        program = self._program_for(invocation, world, device)
        tensors = program.capture.arguments(invocation)
        on_meta = next((index for index, tensor in enumerate(tensors) if tensor.is_meta), None)
        if (on_meta is not None or not program.calls) and self._give_values(program, tensors, world, device):
            return self._run(args, kwargs)
        if on_meta is not None:
            raise _without_values(program.module.entry.args[on_meta])

        what = f"a call of {type(self.model).__name__}"
        modes = f"training={self.model.training}, grad_enabled={torch.is_grad_enabled()}"
        modes += ", no_sync" if "defer" in program.module.options else ""
        random = agree(program, invocation.inputs, what, modes, self.strategy.rng == "exact")
        self._place(program, tensors, world, device)
        call = Call(program, tensors, random, what, self.accumulation)
        results = call.forward()
        self.last = program, call.ran_backward_inside
        for index, result in results.items():
            if index in program.updates:
                program.capture.apply_update(invocation, program.updates[index], result)
            elif random is not None and program.module.entry.result_attrs[index]["role"] == Role.RANDOM:
                advance_generator(device, random, result)
        return program.capture.output(invocation, [results[index] for index in program.outputs])

    def _program_for(self, invocation: Invocation, world: World, device: torch.device) -> Program:
        layouts = tuple(type_of(each) if isinstance(each, ShardedTensor) else None for each in invocation.inputs)
        defers = self.accumulation.defers() and torch.is_grad_enabled()
        key = (invocation.key, layouts, world, device, defers)
        candidates = self._programs.get(key, [])
        program = next((each for each in candidates if each.capture.holds(invocation)), None)
        if program is None:
            self._check_input_globs(invocation)
            captured = capture(invocation, self.mesh, self.strategy.rng, device)
            tensors = captured.arguments(invocation)
            for index, (arg, tensor) in enumerate(zip(captured.module.entry.args, tensors)):
                if self._is_parked(arg):
                    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    tensors[index] = full(tensor) if self.strategy.check else plain
            program = Program(captured, tensors, self.placed, self.strategy, world, device, defers)
            self._programs[key] = [program, *candidates]
            while sum(map(len, self._programs.values())) > MAX_PROGRAMS:
                warn(
                    f"{type(self.model).__name__} has compiled more than {MAX_PROGRAMS} times, which is slow. Each new "
                    "input shape, Python argument or value of one of the model's attributes compiles again"
                )
                oldest = next(iter(self._programs))
                self._programs[oldest].pop()
                if not self._programs[oldest]:
                    del self._programs[oldest]
        self._programs.move_to_end(key)
        return program

    def _give_values(
        self, program: Program | None, tensors: Sequence[Tensor], world: World, device: torch.device
    ) -> bool:
        """Place and fill what is on the meta device. Returns whether there was anything to do."""
        if not awaits_values(self.model):
            return False
        types = {id(tensors[i]): program.module.entry.args[i].type for i in program.parameters} if program else {}
        unused = {name: each for name, each in self.model.named_parameters() if each.is_meta and id(each) not in types}
        types.update(zip(map(id, unused.values()), parking_types(self.mesh, list(unused.values()))))
        self.parked.update(unused)
        fill_at_placement(self.model, types, world, device)
        return True

    def _is_parked(self, arg: Value) -> bool:
        return arg.attrs["name"] in self.parked

    def _place(self, program: Program, tensors: Sequence[Tensor], world: World, device: torch.device) -> None:
        """Also a parameter that has been replaced since, as `load_state_dict(assign=True)` does."""
        args = program.module.entry.args
        moving: list[Any] = [
            (tensors[index], args[index].type)
            for index in program.parameters
            if (self.parked and self._is_parked(args[index]))
            or (
                not isinstance(tensors[index], ShardedTensor)
                and (not args[index].type.is_plain or tensors[index].device != device)
            )
        ]
        place_parameters(world, self.model, moving, device)
        if self.parked:
            self.parked.difference_update(args[index].attrs["name"] for index in program.parameters)
        self.placed.update((args[index].attrs["name"], args[index].type) for index in program.parameters)

    def _check_input_globs(self, invocation: Invocation) -> None:
        names = [*invocation.input_names(), *inspect.signature(self.__wrapped__).parameters]
        for glob in self.strategy.inputs:
            if not any(fnmatchcase(name, glob) for name in names):
                raise Error(f"inputs={{{glob!r}: ...}} matches no input; there are {', '.join(dict.fromkeys(names))}")


def _without_values(arg: Value) -> Error:
    advice = "Only parameters and buffers are initialized or loaded; make it outside the meta device"
    if arg.attrs["role"] == Role.INPUT:
        advice = "Move inputs to mesh.device, not to the model's device, which is meta until its first call"
    return Error(f"{arg.name} is on the meta device, and has no values. {advice}")


def device_for(model: nn.Module, mesh: Mesh, strategy: Strategy, inputs: Sequence[Tensor] = ()) -> torch.device:
    if strategy.device is not None:
        return torch.empty(0, device=strategy.device).device
    first = next(itertools.chain(model.parameters(), model.buffers(), inputs), None)
    if first is not None and first.is_meta:
        return next((each.device for each in model.parameters() if not each.is_meta), mesh.device)
    return torch.device("cpu") if first is None else first.device
