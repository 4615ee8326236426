"""The `forward` of a compiled model. Read from the top, it is the path of one call.

`run` looks the call up in the program cache. On a miss the frontend captures it, and `build_program` takes it through
the passes and code generation. Then the ranks agree on the call, the parameters are placed, and the runtime runs the
program as one autograd node. After a graph break, the model's own Python runs in eager fallback instead.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from apir.comm import World, world_for
from apir.containers import map_tensors
from apir.cost.cluster import Cluster
from apir.driver.auto import Auto
from apir.driver.autotune import Tuning
from apir.driver.backward_guards import GuardedCall
from apir.driver.fallback.arguments import EagerArguments
from apir.driver.fallback.planning import plan_parameters
from apir.driver.fallback.rerun import Rerun, with_copied_arguments
from apir.driver.fallback.run import SubmoduleCalls, run_fallback
from apir.driver.on_demand import build_on_demand, program_for_reads
from apir.driver.placing import Placing
from apir.driver.program import Program, build_program
from apir.driver.program_cache import GraphBreaks, ProgramCache, kind_of
from apir.driver.value_symbols import with_symbols_for_values
from apir.errors import Error
from apir.frontend.capture import capture, is_inside_a_call
from apir.frontend.graph_break import GraphBreak, RaisedAfterSideEffect
from apir.frontend.guards.invocation import Invocation
from apir.frontend.history import History
from apir.frontend.lock import LOCK, other_models_admitted, turn_at
from apir.frontend.torch_internals import one_profiler_event
from apir.frontend.tracing.dynamic_shapes import DynamicShapes
from apir.ir.interface import Options, Role
from apir.ir.mesh import Mesh
from apir.ir.sizes import Values
from apir.launchers import launched
from apir.runtime import torch_internals
from apir.runtime.accumulation import Accumulation
from apir.runtime.agreement import Agreement, advance_generator
from apir.runtime.prefetch import Prefetch
from apir.signals import signals_held
from apir.strategy import Strategy, check_names, device_for
from apir.tensor import ShardedTensor, full
from apir.tensor.aliases import has_held_gradient
from apir.tensor.sharded import check_mesh
from apir.tensor.unreduced import unreduced
from apir.tune.job.predicting import TrainingCall, optimizers_of, states_kept
from apir.tune.job.settings import Settings, SettingsOverride, adapted, batch_size_of, cut_for
from apir.tune.job.watching import current_watch
from apir.tune.online.advisers import check_needs

ADAPTED: WeakSet[nn.Module] = WeakSet()
"""The models of the adapters for other libraries."""
_SYNC_SWITCH = "require_backward_grad_sync"
"""What scripts for DistributedDataParallel set on the model, in place of `no_sync`."""
_PREPARED = "_is_accelerate_prepared"
_FIX = (
    "In place of transformers.Trainer use the adapter apir.huggingface.Trainer(model, args, ..., mesh=mesh), and in "
    "place of an Accelerator apir.huggingface.Accelerator(mesh=mesh)"
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Hook = Callable[[Args, Kwargs], Any]


class LastCall(NamedTuple):
    program: Program
    ran_backward_inside: bool
    sizes: Values


class Variant:
    """One way to call a model, with programs of its own. The Engine makes some, such as with the loss inside."""

    def __init__(self, function: Callable[..., Any] | None = None, strategy: Strategy | None = None) -> None:
        """None stands for the model's own."""
        self.function, self.strategy = function, strategy
        self.programs, self.graph_breaks = ProgramCache(), GraphBreaks()
        self.history = History()
        self.last: LastCall | None = None
        self.prefetch: Prefetch | None = None
        """For the running call, if it is one of several."""


class CompiledForward:
    """It is an instance attribute of the model, so the model's class stays as it was."""

    def __init__(self, model: nn.Module, mesh: Mesh, strategy: Strategy) -> None:
        check_needs(strategy.autotune)
        self.model, self.mesh, self.strategy = model, mesh, strategy
        self.own_forward: Callable[..., Any] | None = vars(model).get("forward")
        self.placing, self.agreement = Placing(model), Agreement(model)
        self.accumulation, self.tuning = Accumulation(), Tuning()
        self.auto: Auto | None = None
        """Set where the planner chooses the mesh."""
        self.override: SettingsOverride | None = None
        """Set where a tuner's settings have replaced it."""
        self.cluster: Cluster | None = None
        """The machines that it was planned for."""
        self.copies: WeakSet[CompiledForward] = WeakSet()
        """Deep copies, which take their layouts when this model does."""
        self.last: LastCall | None = None
        self.outcomes: dict[str, LastCall | str] = {}
        """Of the last call in eager fallback, by path: why a module's Python ran, or else how its program did."""
        self.submodules: SubmoduleCalls | None = None
        self.options: Options = {}
        """For the passes, beside those of the strategy."""
        self._own = Variant()
        self._hook: Hook | None = None

    # The path of one call.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_inside_a_call():
            return self.__wrapped__(*args, **kwargs)
        if (is_on := vars(self.model).get(_SYNC_SWITCH)) is not None and torch.is_grad_enabled():
            self.switch_sync(is_on)
        if self._hook is not None:
            return self._hook(args, kwargs)
        if self.override is not None:
            return self._run_overridden(self.override, args, kwargs)
        if self.auto is not None and self.is_undecided:
            self.decide(args, kwargs)
        return self.run(args, kwargs)

    @torch_internals.hidden_from_torch_compile
    def run(self, args: Args, kwargs: Kwargs, variant: Variant | None = None, fullgraph: bool = False) -> Any:
        """With `fullgraph`, a graph break is raised, and nothing runs in eager fallback."""
        _refuse_wrappers(self.model)
        with turn_at(self.model):
            variant = variant or self._own
            while not isinstance(found := self.find(args, kwargs, variant), str):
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
                    outcome = self._run_program(variant, invocation, program, tensors, sizes)
                if not isinstance(outcome, GraphBreak):
                    program.capture.note_run()
                    return outcome[0]
                if program.capture.note_dropped_run(outcome):
                    self.agreement.repeat_seed()
                    continue
                # The run has had no effect, so the model's own Python can raise the error, or catch it.
                found = str(outcome)
                break
            if fullgraph:
                raise GraphBreak(found)
            return self._run_fallback(variant, args, kwargs, found)

    def find(self, args: Args, kwargs: Kwargs, variant: Variant) -> tuple[Invocation, Program, Values] | str:
        """The call's program, compiled now if need be, or else the reason for its graph break."""
        breaks = variant.graph_breaks
        kind = kind_of(self.model, args, kwargs) if breaks.has_any else None
        reason = None if kind is None else breaks.reason_for(kind)
        if kind is not None and reason is not None and not breaks.has_program(kind):
            return reason
        try:
            invocation = variant.programs.invocation(self.model, variant.function or self.__wrapped__, args, kwargs)
            world, device = self.home(invocation.inputs)
            # Checking the passes needs values before there is a plan. Giving values replaces buffers, so start anew.
            if self.strategy.check and self.placing.give_values({}, world, device):
                return self.find(args, kwargs, variant)
            setting = world, device, self.accumulation.defers() and torch.is_grad_enabled()
            if (found := variant.programs.find(invocation, setting)) is None:
                if reason is not None:
                    return reason
                with LOCK, signals_held(), one_profiler_event("apir.compile"):
                    build = partial(
                        self._compile, variant.strategy or self.strategy, variant.history, invocation, *setting
                    )
                    build = partial(with_symbols_for_values, build, variant.history, world)
                    found = variant.programs.add(invocation, setting, world, build)
        except RaisedAfterSideEffect as graph_break:
            return str(graph_break)
        except GraphBreak as graph_break:
            return reason or breaks.add(kind or kind_of(self.model, args, kwargs), graph_break)
        program, sizes = found
        if not program.calls:
            breaks.note_program(kind or kind_of(self.model, args, kwargs))
        return invocation.under(program.capture.focus), program, sizes

    def _compile(
        self,
        strategy: Strategy,
        history: History,
        invocation: Invocation,
        world: World,
        device: torch.device,
        defers: bool,
        symbols: DynamicShapes | None,
    ) -> Program:
        _check_input_globs(invocation, strategy)
        check_needs(strategy.autotune)  # The strategy may have been replaced.
        captured = capture(invocation, self.mesh, strategy.rng, device, symbols, history)
        captured.module.options |= self.options
        tensors = captured.arguments(invocation)
        for index, (arg, tensor) in enumerate(zip(captured.module.entry.args, tensors)):
            if isinstance(tensor, ShardedTensor) and arg.attrs["role"] != Role.INPUT:
                check_mesh(world, tensor)  # `load_state_dict(assign=True)` may have brought it.
            if arg.attrs["name"] in self.placing.parked:
                unplaced = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                tensors[index] = full(tensor) if strategy.check else unplaced
        build = partial(build_program, self.placing.placed, strategy, world, device, defers, captured, tensors)
        if strategy.autotune:
            return build_on_demand(build, partial(self.tuning.compile, mesh=self.mesh, strategy=strategy))
        return build_on_demand(build)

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

    def _run_program(
        self, variant: Variant, invocation: Invocation, program: Program, tensors: Sequence[Tensor], sizes: Values
    ) -> tuple[Any] | GraphBreak:
        """What the model returns, or else the check that failed."""
        world, device, strategy = program.executable.world, program.executable.device, variant.strategy or self.strategy
        what, defers = f"a call of {type(self.model).__name__}", "defer" in program.module.options
        modes = self._modes() + (", no_sync" if defers else "") + (", autotune" if strategy.autotune else "")
        modes += program.capture.scalars.describe(invocation.ahead)
        note = self.tuning.propose(program, tensors, invocation.inputs) if strategy.autotune else b""
        reads = program.demand.reads.propose() if program.demand else b""
        random, note = self.agreement.begin(
            program, tensors, len(invocation.inputs), what, modes, strategy.rng == "exact", reads + note
        )
        program, note = program_for_reads(program, note[: len(reads)], sizes, self.model), note[len(reads) :]
        if self.placing.place_for(program, tensors, world, device):
            self.place_copies(world, device)
        if strategy.autotune:
            self.tuning.follow(note, program, tensors, self.model, strategy)

        rerun, kept = None, invocation
        if program.gradients:
            # A cache will hold this call's results, and through autograd it would never be freed.
            kept = with_copied_arguments(invocation) if program.capture.changes_arguments else invocation
            rerun = Rerun(program, kept, tensors, random, strategy, variant.graph_breaks).gradients

        def build(*call: Any) -> Program:
            return build_on_demand(partial(build_program, self.placing.placed, strategy, world, device, defers, *call))

        call = GuardedCall(kept, build, program, tensors, sizes, random, what, self.accumulation, rerun)
        call.changes_python = program.capture.changes_python
        if "parts" in self.options:
            # The Python around it may draw random numbers in the order of their memory, or view them.
            call.dim_orders = program.capture.dim_orders
        if variant.prefetch is not None and not program.kept:
            call.prefetch = replace(variant.prefetch, weights={index: tensors[index] for index in program.parameters})
        try:
            results = call.forward()
        except GraphBreak as failed_check:
            return failed_check.with_traceback(None)
        self.agreement.confirm()

        self.last = variant.last = LastCall(program, call.ran_backward_inside, sizes)
        for index, result in results.items():
            if index in program.updates:
                program.capture.apply_update(invocation, program.updates[index], result)
            elif random is not None and program.module.entry.result_attrs[index]["role"] == Role.RANDOM:
                advance_generator(device, random, result)
        return (program.capture.output(invocation, [results[index] for index in program.outputs], sizes),)

    def _run_fallback(self, variant: Variant, args: Args, kwargs: Kwargs, reason: str) -> Any:
        function, strategy = variant.function or self.__wrapped__, variant.strategy or self.strategy
        name, arguments = type(self.model).__name__, EagerArguments(function, args, kwargs)
        variant.graph_breaks.warn(f"{name} runs in eager fallback, which is slower, because apir {reason}")
        (world, device), what = self.home(arguments.tensors), f"a call of {name} (eager fallback)"
        if on_meta := [index for index, tensor in enumerate(arguments.tensors) if tensor.is_meta]:
            raise _without_values(arguments.names[on_meta[0]], is_input=True)
        self.agreement.begin_fallback(world, device, arguments.tensors, what, self._modes())
        call = self.model, function, args, kwargs
        plan = partial(plan_parameters, call, self.placing.placed, strategy, world, device)
        if self.placing.place_all(plan, world, device, arguments.tensors):
            self.place_copies(world, device)
        self.last, variant.last, self.outcomes = None, None, {"": reason}
        with other_models_admitted(self.model) if world.is_embedded else contextlib.nullcontext():
            return run_fallback(self.model, arguments, strategy, world, device, what, self.submodules, self.outcomes)

    def _modes(self) -> str:
        return f"training={self.model.training}, grad_enabled={torch.is_grad_enabled()}"

    def place_copies(self, world: World, device: torch.device) -> None:
        for each in self.copies:
            if compiled_forward(each.model) is each and (each.mesh, each.strategy) == (self.mesh, self.strategy):
                each.placing.place_like(self.placing, world, device)

    @property
    def graph_breaks(self) -> GraphBreaks:
        return self._own.graph_breaks

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own_forward or type(self.model).forward.__get__(self.model)

    def home(self, inputs: Sequence[Tensor] = ()) -> tuple[World, torch.device]:
        device = device_for(self.model, self.mesh, self.strategy, inputs)
        return world_for(self.mesh, self.strategy.timeout, device), device

    def may_defer(self) -> bool:
        """Not if a rank holds a `.grad` from before, which would not show the shares that wait."""
        is_held = has_held_gradient(each for each in self.model.parameters() if unreduced(each.grad) is None)
        return not (self.home()[0].handshake("apir.no_sync", fingerprint=is_held).differing or is_held)

    @torch_internals.hidden_from_torch_compile
    def switch_sync(self, is_on: bool) -> None:
        self.accumulation.switch(is_off=not is_on and self.may_defer())

    @contextlib.contextmanager
    def intercepted(self, hook: Hook) -> Iterator[None]:
        """Meanwhile the model's calls go to the hook, which may pass them on to `run`."""
        earlier, self._hook = self._hook, hook
        try:
            yield
        finally:
            self._hook = earlier

    # Taking a mesh and a strategy from the planner or a tuner.

    def retarget(self, mesh: Mesh, strategy: Strategy) -> None:
        self.mesh, self.strategy = mesh, strategy
        self.forget_programs()

    def forget_programs(self) -> None:
        self._own, self.last, self.outcomes = Variant(), None, {}

    @property
    def is_undecided(self) -> bool:
        """Whether "auto" has yet to choose the mesh."""
        return self.auto is not None and self.auto.request is not None and not self.placing.placed

    @property
    def own_mesh(self) -> Mesh:
        """The one by which the user's data is cut. Under "auto" each process loads its own samples, on any mesh."""
        if self.override is not None:
            return self.override.own_mesh
        return self.mesh if self.auto is None else Mesh(dp=-1)

    @property
    def asked_for(self) -> tuple[Mesh, Strategy]:
        """What a search's candidates change."""
        if self.override is not None and self.override.surveyed is not None:
            return self.override.own_mesh, self.override.surveyed
        if self.auto is not None and self.auto.request is not None:
            return self.mesh, self.auto.request.strategy
        return self.mesh, self.strategy

    @torch_internals.hidden_from_torch_compile
    def decide(self, args: Args, kwargs: Kwargs) -> None:
        """If the mesh is still open, have the planner choose it for this call."""
        if self.auto is None or not self.is_undecided:
            return
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        given = next((each.world.mesh for each in tensors if isinstance(each, ShardedTensor)), None)
        invocation = partial(Invocation, self.model, self.__wrapped__, args, kwargs)
        mesh, strategy, self.cluster = self.auto.choose(self.model, invocation, given, *self.home(tensors))
        for each in (self, *[each for each in self.copies if each.mesh == self.mesh and not each.placing.placed]):
            each.retarget(mesh, strategy)

    def impose(self, settings: Settings, is_trial: bool) -> None:
        """Take a search's candidate. The parameters must not be placed."""
        mesh, strategy = adapted(*self.asked_for, settings, is_trial)
        check_names(self.model, mesh, strategy)
        size = settings.micro_batch_size or (self.override.micro_batch_size if self.override else None)
        self.override, self.auto = SettingsOverride(self.own_mesh, size), None
        self.retarget(mesh, strategy)

    def cut_for(self, samples: int) -> None:
        """The largest batch so far decides the number of micro-batches, so a short one compiles nothing more."""
        if (override := self.override) is None or samples <= override.largest_batch:
            return
        override.largest_batch, earlier = samples, (self.mesh, self.strategy)
        if (strategy := cut_for(*earlier, samples, override.micro_batch_size)) != self.strategy:
            for each in (self, *[each for each in self.copies if (each.mesh, each.strategy) == earlier]):
                each.retarget(self.mesh, strategy)

    @torch_internals.hidden_from_torch_compile
    def _run_overridden(self, override: SettingsOverride, args: Args, kwargs: Kwargs) -> Any:
        watch, (args, kwargs) = current_watch(), from_other_meshes((args, kwargs), self.mesh)
        watch = None if watch is None or watch.is_busy else watch
        with contextlib.nullcontext() if watch is None else watch.guarding():
            if torch.is_grad_enabled() and (watch is not None or override.micro_batch_size is not None):
                samples, inputs = batch_size_of(self.__wrapped__, args, kwargs, self.strategy)
                self.cut_for(samples)
                if watch is not None and any(each.requires_grad for each in self.model.parameters()):
                    if override.surveyed is not None:
                        invocations = [Invocation(self.model, self.__wrapped__, args, kwargs)]
                        states = states_kept(optimizers_of([self.model]))
                        watch.survey(TrainingCall(invocations, samples, *self.asked_for, states))
                    if watch.first_trained(self.model):
                        watch.begin_batch(*self.home(inputs), samples, inputs)
            return self.run(args, kwargs)

    # Copying and pickling leave the programs behind.

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self), _own=None, last=None, outcomes=None, copies=None, _hook=None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = {"submodules": None, "options": {}, **state, "copies": WeakSet()}
        self.forget_programs()

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledForward:
        """A copy follows this model's mesh, so it has no planner or tuner of its own."""
        memo[id(self)] = copied = object.__new__(CompiledForward)
        copied.__setstate__(copy.deepcopy(self.__getstate__() | {"auto": None, "override": None}, memo))
        self.copies.add(copied)
        return copied


def compiled_forward(model: nn.Module) -> CompiledForward | None:
    return forward if isinstance(forward := vars(model).get("forward"), CompiledForward) else None


def compiled_in(model: nn.Module) -> list[CompiledForward]:
    """Of the model and its submodules, outermost first."""
    return list(filter(None, map(compiled_forward, model.modules())))


def from_other_meshes(tree: Any, mesh: Mesh) -> Any:
    """With full tensors for those that lie on another, as a batch does that is loaded for the script's own."""
    return map_tensors(lambda x: full(x) if isinstance(x, ShardedTensor) and x.world.mesh != mesh else x, tree)


def _refuse_wrappers(model: nn.Module) -> None:
    """Those that would split the batch or write the files a second time, and transforms that cannot see inside."""
    if torch_internals.is_inside_distributed_data_parallel():
        raise Error(
            "a compiled model syncs its own gradients; drop DistributedDataParallel and use apir.Mesh(dp=...). "
            f"Hugging Face's Trainer and Accelerator add it by themselves. {_FIX}"
        )
    if vars(model).get(_PREPARED) and model not in ADAPTED and (launched() or (0, 1))[1] > 1:
        raise Error(
            "Hugging Face's Trainer or Accelerator has prepared this compiled model, and takes each process for a "
            f"full replica of it. {_FIX}"
        )
    if torch_internals.is_transformed():
        raise Error(
            "torch.vmap, torch.func's transforms and forward-mode differentiation cannot pass through a compiled "
            "model; use them inside its forward, or call apir.uncompile first"
        )


def _check_input_globs(invocation: Invocation, strategy: Strategy) -> None:
    names = [*invocation.input_names(), *inspect.signature(invocation.forward).parameters]
    for glob in strategy.inputs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise Error(f"inputs={{{glob!r}: ...}} matches no input; there are {', '.join(dict.fromkeys(names))}")


def _without_values(name: str | None, is_input: bool) -> Error:
    advice = "Only parameters and buffers are initialized or loaded; make it outside the meta device"
    if is_input:
        advice = "Move inputs to mesh.device, not to the model's device, which is meta until its first call"
    return Error(f"{name} is on the meta device, and has no values. {advice}")
