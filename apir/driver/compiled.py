"""The `forward` of a compiled model."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from apir.comm import World, world_for
from apir.driver.autotune.tuning import Tuning
from apir.driver.fallback import Arguments, Refusals, Rerun, kind_of, plan_parameters, run_fallback
from apir.driver.late_state import GuardedCall
from apir.driver.placing import Placing
from apir.driver.program import Program
from apir.driver.programs import Programs
from apir.driver.wrappers import refuse_wrappers
from apir.errors import Error
from apir.frontend.capture import Capture, capture, is_inside_a_call
from apir.frontend.invocation import Invocation
from apir.frontend.lock import LOCK, other_models_admitted, turn_at
from apir.frontend.refusal import Raised, Refusal
from apir.frontend.symbols import Symbols
from apir.frontend.torch_internals import one_profiler_event
from apir.ir.mesh import Mesh
from apir.ir.module import Role
from apir.ir.sizes import Values
from apir.runtime import torch_internals
from apir.runtime.accumulation import Accumulation
from apir.runtime.agreement import Agreement, advance_generator
from apir.signals import signals_held
from apir.strategy import Strategy
from apir.tensor import full
from apir.tune.online.advisers import check_needs


class LastCall(NamedTuple):
    program: Program
    ran_backward_inside: bool
    sizes: Values


class CompiledForward:
    """It is an instance attribute of the model, so the model's class stays as it was."""

    def __init__(self, model: nn.Module, mesh: Mesh, strategy: Strategy) -> None:
        check_needs(strategy.autotune)
        self.model, self.mesh, self.strategy = model, mesh, strategy
        self.own_forward: Callable[..., Any] | None = vars(model).get("forward")
        self.placing, self.agreement = Placing(model), Agreement(model)
        self.forget_programs()
        self.accumulation, self.tuning = Accumulation(), Tuning()
        self._copies: WeakSet[CompiledForward] = WeakSet()
        """Deep copies, which take their layouts when this model does."""

    def forget_programs(self) -> None:
        self._programs = Programs()
        self.last: LastCall | None = None
        self.refusals = Refusals()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self), _programs=Programs(), last=None, refusals=Refusals(), _copies=None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _copies=WeakSet(), tuning=Tuning())

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledForward:
        memo[id(self)] = copied = object.__new__(CompiledForward)
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        self._copies.add(copied)
        return copied

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own_forward or type(self.model).forward.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs) if is_inside_a_call() else self._run(args, kwargs)

    @torch_internals.hidden_from_torch_compile
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_wrappers(self.model)
        if torch_internals.is_transformed():
            raise Error(
                "torch.vmap, torch.func's transforms and forward-mode differentiation cannot pass through a compiled "
                "model; use them inside its forward, or call apir.uncompile first"
            )
        with turn_at(self.model):
            while not isinstance(found := self._find(args, kwargs), str):
                invocation, program, sizes = found
                if flagged := program.capture.made_to_need_gradients:
                    for number in flagged:
                        invocation.inputs[number].requires_grad_()
                    continue
                # The first call also generates code, and moves the parameters.
                with contextlib.nullcontext() if program.calls else signals_held():
                    tensors = program.capture.arguments(invocation)
                    if self._give_values(program, tensors):
                        continue
                    outcome = self._run_captured(invocation, program, tensors, sizes)
                if not isinstance(outcome, Refusal):
                    return outcome[0]
                # The run has had no effect, so the model's own Python can raise the error, or catch it.
                found = str(outcome)
                break
            return self._run_fallback(args, kwargs, found)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Invocation, Program, Values] | str:
        """The call's program, or else why it has none."""
        kind = kind_of(self.model, args, kwargs) if self.refusals.has_any else None
        reason = None if kind is None else self.refusals.reason_for(kind)
        if kind is not None and reason is not None and not self.refusals.has_program(kind):
            return reason
        try:
            invocation = Invocation(self.model, self.__wrapped__, args, kwargs)
            device = device_for(self.model, self.mesh, self.strategy, invocation.inputs)
            world = world_for(self.mesh, self.strategy.timeout, device)
            # Checking the passes needs values before there is a plan. Giving values replaces buffers, so start anew.
            if self.strategy.check and self.placing.give_values({}, world, device):
                return self._find(args, kwargs)
            program, sizes = self._program_for(invocation, world, device, reason)
        except Raised as refusal:
            return str(refusal)
        except Refusal as refusal:
            return reason or self.refusals.add(kind or kind_of(self.model, args, kwargs), refusal)
        if not program.calls:
            self.refusals.note_program(kind or kind_of(self.model, args, kwargs))
        return invocation, program, sizes

    def _give_values(self, program: Program, tensors: Sequence[Tensor]) -> bool:
        """To what is on the meta device. Returns whether it did, after which the call must be looked up anew."""
        on_meta = next((index for index, tensor in enumerate(tensors) if tensor.is_meta), None)
        if on_meta is not None or not program.calls:
            types = {id(tensors[index]): program.module.entry.args[index].type for index in program.parameters}
            if self.placing.give_values(types, program.executable.world, program.executable.device):
                return True
        if on_meta is not None:
            arg = program.module.entry.args[on_meta]
            raise _without_values(arg.name, arg.attrs["role"] == Role.INPUT)
        return False

    def _run_captured(
        self, invocation: Invocation, program: Program, tensors: Sequence[Tensor], sizes: Values
    ) -> tuple[Any] | Refusal:
        """What the model returns, or else the check that failed."""
        world, device = program.executable.world, program.executable.device
        what = f"a call of {type(self.model).__name__}"
        modes = f"training={self.model.training}, grad_enabled={torch.is_grad_enabled()}"
        modes += ", no_sync" if "defer" in program.module.options else ""
        modes += ", autotune" if self.strategy.autotune else ""
        note = self.tuning.propose(program, tensors, invocation.inputs) if self.strategy.autotune else b""
        random, note = self.agreement.begin(
            program, tensors, len(invocation.inputs), what, modes, self.strategy.rng == "exact", note
        )
        if self.placing.place_for(program, tensors, world, device):
            self._place_copies(world, device)
        if self.strategy.autotune:
            self.tuning.follow(note, program, tensors, self.model, self.strategy)
        rerun = Rerun(program, invocation, tensors, random, self.strategy, self.refusals) if program.gradients else None
        build = partial(self._build, world, device, "defer" in program.module.options)
        call = GuardedCall(invocation, build, program, tensors, sizes, random, what, self.accumulation, rerun)
        try:
            results = call.forward()
        except Refusal as failed_check:
            return Refusal(str(failed_check))
        self.agreement.confirm()
        self.last = LastCall(program, call.ran_backward_inside, sizes)
        for index, result in results.items():
            if index in program.updates:
                program.capture.apply_update(invocation, program.updates[index], result)
            elif random is not None and program.module.entry.result_attrs[index]["role"] == Role.RANDOM:
                advance_generator(device, random, result)
        return (program.capture.output(invocation, [results[index] for index in program.outputs], sizes),)

    def _run_fallback(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
        name, arguments = type(self.model).__name__, Arguments(self.__wrapped__, args, kwargs)
        self.refusals.warn(f"{name} runs in eager fallback, which is slower, because apir {reason}")
        device = device_for(self.model, self.mesh, self.strategy, arguments.tensors)
        world, what = world_for(self.mesh, self.strategy.timeout, device), f"a call of {name} (eager fallback)"
        if on_meta := [index for index, tensor in enumerate(arguments.tensors) if tensor.is_meta]:
            raise _without_values(arguments.names[on_meta[0]], is_input=True)
        modes = f"training={self.model.training}, grad_enabled={torch.is_grad_enabled()}"
        self.agreement.begin_fallback(world, device, arguments.tensors, what, modes)
        call = self.model, self.__wrapped__, args, kwargs
        plan = partial(plan_parameters, call, self.placing.placed, self.strategy, world, device)
        if self.placing.place_all(plan, world, device, arguments.tensors):
            self._place_copies(world, device)
        self.last, self.refusals.last = None, reason
        with other_models_admitted(self.model) if world.is_embedded else contextlib.nullcontext():
            return run_fallback(self.model, arguments, self.strategy, world, device, what)

    def _place_copies(self, world: World, device: torch.device) -> None:
        for each in self._copies:
            if vars(each.model).get("forward") is each and (each.mesh, each.strategy) == (self.mesh, self.strategy):
                each.placing.place_like(self.placing, world, device)

    def _program_for(
        self, invocation: Invocation, world: World, device: torch.device, reason: str | None
    ) -> tuple[Program, Values]:
        defers = self.accumulation.defers() and torch.is_grad_enabled()
        if found := self._programs.find(invocation, (world, device, defers)):
            return found
        if reason is not None:
            raise Refusal(reason)
        with LOCK, signals_held(), one_profiler_event("apir.compile"):
            build = partial(self._compile, invocation, world, device, defers)
            return self._programs.add(invocation, (world, device, defers), world, build)

    def _compile(
        self, invocation: Invocation, world: World, device: torch.device, defers: bool, symbols: Symbols | None
    ) -> Program:
        self._check_input_globs(invocation)
        check_needs(self.strategy.autotune)  # The strategy may have been replaced.
        captured = capture(invocation, self.mesh, self.strategy.rng, device, symbols)
        tensors = captured.arguments(invocation)
        for index, (arg, tensor) in enumerate(zip(captured.module.entry.args, tensors)):
            if arg.attrs["name"] in self.placing.parked:
                plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                tensors[index] = full(tensor) if self.strategy.check else plain
        program = self._build(world, device, defers, captured, tensors)
        if self.strategy.autotune:
            self.tuning.enter(program, self.mesh, self.strategy)
        return program

    def _build(
        self, world: World, device: torch.device, defers: bool, captured: Capture, tensors: Sequence[Tensor]
    ) -> Program:
        return Program(captured, tensors, self.placing.placed, self.strategy, world, device, defers)

    def _check_input_globs(self, invocation: Invocation) -> None:
        names = [*invocation.input_names(), *inspect.signature(self.__wrapped__).parameters]
        for glob in self.strategy.inputs:
            if not any(fnmatchcase(name, glob) for name in names):
                raise Error(f"inputs={{{glob!r}: ...}} matches no input; there are {', '.join(dict.fromkeys(names))}")


def _without_values(name: str | None, is_input: bool) -> Error:
    advice = "Only parameters and buffers are initialized or loaded; make it outside the meta device"
    if is_input:
        advice = "Move inputs to mesh.device, not to the model's device, which is meta until its first call"
    return Error(f"{name} is on the meta device, and has no values. {advice}")


def device_for(model: nn.Module, mesh: Mesh, strategy: Strategy, inputs: Sequence[Tensor] = ()) -> torch.device:
    if strategy.device is not None:
        return torch.empty(0, device=strategy.device).device
    first = next(itertools.chain(model.parameters(), model.buffers(), inputs), None)
    if first is not None and first.is_meta:
        return next((each.device for each in model.parameters() if not each.is_meta), mesh.device)
    return torch.device("cpu") if first is None else first.device
