"""One captured call, taken through the passes to code that runs."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from apir.analysis.dependence import results_with, role_of
from apir.codegen.inductor import require_compiler
from apir.comm import World
from apir.driver.autotune.rebucketing import Rebucketing, setting_of
from apir.driver.cache import run_with_cache
from apir.errors import Error
from apir.frontend.capture import Capture
from apir.ir import facts
from apir.ir.binding import bind_functions, bind_module
from apir.ir.builder import Rebuild
from apir.ir.dims import Dim
from apir.ir.graph import Function
from apir.ir.module import Module, Role
from apir.ir.pipeline import Observer, Pass
from apir.ir.sizes import Size, Values
from apir.ir.types import TensorType
from apir.passes.collectives.sync_gradients import SyncGradients
from apir.passes.default import default_passes
from apir.passes.lowering.fuse import for_backend
from apir.runtime.executable import Executable
from apir.runtime.flags import Flags
from apir.strategy import Strategy, options_for_passes
from apir.tensor import full, type_of
from apir.tune.online.rounds import FINALISTS
from apir.tune.online.settings import Advice, Gradient, Setting
from apir.verify.checker import Checker

_REDUCING_BUCKETS = ("dist.all_reduce_start", "dist.reduce_scatter_start")


class Program:
    def __init__(
        self,
        capture: Capture,
        tensors: Sequence[Tensor],
        placed: Mapping[str, TensorType],
        strategy: Strategy,
        world: World,
        device: torch.device,
        defers: bool = False,
    ) -> None:
        """`tensors` are the call's leading arguments, and `placed` the types that earlier calls gave to parameters."""
        self.capture, self.module = capture, capture.module
        module = self.module
        module.bound = {}
        self.digest = _digest(module)
        self.feeds = _outputs_fed_by_each(module.entry)
        # In float16 a unit gradient underflows, and the user's own backward code need not be linear.
        types = (result.type for op in module.walk() if op.is_backward for result in op.results)
        dtypes = {strategy.reduce_dtype, *(held.dtype for held in types)}
        self.gradients_scale = not capture.has_custom_backward and torch.float16 not in dtypes
        apply_types(module, tensors, placed)

        module.options |= options_for_passes(strategy) | ({"defer": True} if defers else {})
        if all(arg.attrs.get("placed") for arg in module.entry.args if role_of(arg) == Role.PARAMETER) and placed:
            module.options.pop("stages", None)
        if not strategy.check:
            module.options["ranks"] = world.ranks
        stages = _StageFunctions()
        pipeline = for_backend(default_passes() if strategy.passes is None else strategy.passes, strategy.backend)
        if strategy.backend == "inductor":
            require_compiler(device.type)
        is_tuned = strategy.autotune and any(isinstance(each, SyncGradients) for each in pipeline)
        rebucketing = Rebucketing(pipeline, module) if is_tuned and self.feeds else None
        observers = [stages] if rebucketing is None else [stages, rebucketing]
        if strategy.check:
            pipeline.run(module, [*observers, Checker(full(list(tensors)), is_a_call=True)])
        else:
            run_with_cache(pipeline, module, observers)
        if facts.LOWERED not in module.guarantees:
            raise Error("passes= must take the module through lower-to-ranks; start from apir.default_passes()")
        if (sizes := module.sizes) is not None:
            sizes.is_recording = False
            if not all(condition.holds(sizes.with_pieces(sizes.hints, 0)) for condition in sizes.conditions):
                raise Error("a pass asks about the length of a rank's piece")
        self.stage_functions = stages.functions
        self.executable = Executable(module, world, device)

        entry = module.entry
        self.parameters = [index for index, arg in enumerate(entry.args) if role_of(arg) == Role.PARAMETER]
        self.random = next((index for index, arg in enumerate(entry.args) if role_of(arg) == Role.RANDOM), None)
        self.tangents = {arg.attrs["of"]: index for index, arg in enumerate(entry.args) if role_of(arg) == Role.TANGENT}
        """For each output that takes a gradient, the number of that argument."""
        self.outputs = results_with(entry, Role.OUTPUT)
        self.updates, self.gradients = (
            {index: entry.result_attrs[index]["of"] for index in results_with(entry, role)}
            for role in (Role.UPDATE, Role.GRADIENT)
        )
        self.flags = Flags(entry)
        ops = (op for function in self.stage_functions for op in function.ops if op.name == "dist.all_gather_start")
        self.kept = sorted({number for op in ops for number in op.attrs.get("keep", ())})
        """The parameters whose gathered copies outlive a call."""
        self.loss: int | None = self.executable.run_attrs.get("loss")
        """The tangent that the next call assumes, to run backward at once."""
        self.assumed_gradient = 1.0
        self.calls = 0

        names = (op.name for function in self.stage_functions for op in function.ops)
        self.has_buckets = rebucketing is not None and any(name in _REDUCING_BUCKETS for name in names)
        """Whether `autotune` has something to change."""
        self.default = setting_of(module)
        self.advice: Advice | None = None
        self._rebucketing = rebucketing if self.has_buckets else None
        self._builds = {self.default: (self.executable, self.stage_functions)}

    def bucketed(self) -> tuple[Gradient, ...]:
        assert self._rebucketing is not None
        return self._rebucketing.gradients()

    def use(self, advice: Advice, to_check_on: Sequence[Tensor] | None) -> bool:
        """Switch to other buckets, with the same arguments and results. Returns whether that took a compile."""
        if advice == self.advice:
            return False
        setting, builds = advice.setting, self._builds
        is_new = setting not in builds
        builds[setting] = self._build(setting, to_check_on) if is_new else builds.pop(setting)
        self.executable, self.stage_functions = builds[setting]
        self.module, self.advice = self.executable.module, advice
        for old in [each for each in builds if each != self.default][:-FINALISTS]:
            del builds[old]
        if advice.is_final:
            self.keep_only(setting)
        return is_new

    def keep_only(self, setting: Setting) -> None:
        """Tuning is over. A program that has yet to meet the setting keeps the means to compile it."""
        self._builds = {each: build for each, build in self._builds.items() if each == setting}
        self._rebucketing = None if self._builds else self._rebucketing

    def _build(self, setting: Setting, to_check_on: Sequence[Tensor] | None) -> tuple[Executable, Sequence[Function]]:
        assert self._rebucketing is not None
        stages = _StageFunctions()
        checkers = [] if to_check_on is None else [Checker(full(list(to_check_on)), is_a_call=True)]
        module, world = self._rebucketing.lowered(setting, [stages, *checkers]), self.executable.world
        # Each rank lowers only its own code, so one alone may meet a new condition on symbolic sizes.
        is_split = self.module.sizes is not None and world.meet("switching buckets", "", int(module is None)).differing
        if module is None or is_split:
            return self._builds.get(self.default, (self.executable, self.stage_functions))
        return Executable(module, world, self.executable.device), stages.functions

    def for_reading(self, sizes: Values) -> Program:
        """A copy that keeps today's buckets, and whose IR has one call's numbers for its symbolic sizes."""
        bound = copy.copy(self)
        if (table := self.module.sizes) is not None:
            bound.module = bind_module(self.module, sizes)
            bound.stage_functions = bind_functions(self.stage_functions, table, sizes)
        return bound


class _StageFunctions(Observer):
    """Keeps the last form of the program that still speaks of every stage and of whole tensors."""

    functions: Sequence[Function] = ()

    def before(self, a_pass: Pass, module: Module) -> None:
        if facts.LOWERED not in module.guarantees:
            self.functions = module.functions[1:]


def resting_type(tensor: Tensor, earlier: TensorType | None) -> TensorType:
    """A plain parameter that has replaced a placed one takes its layout."""
    held = type_of(tensor)
    if held.is_replicated and earlier is not None and earlier.shape == held.shape:
        return TensorType(held.dtype, earlier.dims, stages=earlier.stages)
    return held


def apply_types(module: Module, tensors: Sequence[Tensor], placed: Mapping[str, TensorType]) -> None:
    types = {}
    for arg, tensor in zip(module.entry.args, tensors):
        is_parameter = role_of(arg) == Role.PARAMETER
        held = resting_type(tensor, placed.get(arg.attrs["name"]) if is_parameter else None)
        if is_parameter and (not held.is_replicated or arg.attrs["name"] in placed):
            arg.attrs["placed"] = True
        if not held.is_replicated:
            pairs = zip(arg.type.shape, held.dims)
            types[arg] = held.with_dims(
                [Dim.split(size, *dim.axes) if type(size) is Size else dim for size, dim in pairs]
            )
    if types:
        rebuild = Rebuild(module.entry, types)
        for op in module.entry.ops:
            rebuild.copy(op)
        module.entry = rebuild.finish()


def _digest(module: Module) -> bytes:
    """Equal on ranks that captured the same computation."""
    function, hints = module.entry, module.sizes and module.sizes.hints
    ops = [(op.definition.full_name, dict(op.attrs), op.result_types) for op in function.ops]
    return hashlib.blake2b(repr((ops, [arg.type for arg in function.args], hints)).encode(), digest_size=8).digest()


def _outputs_fed_by_each(function: Function) -> dict[int, set[int]]:
    """For each output that takes a gradient, the other outputs that are computed from it."""
    outputs = [arg.attrs["of"] for arg in function.args if role_of(arg) == Role.TANGENT]
    numbers = {function.results[index]: index for index in outputs}
    behind = {value: frozenset([index]) for value, index in numbers.items()}
    for op in function.ops:
        if not op.is_backward and (found := frozenset[int]().union(*(behind.get(each, ()) for each in op.operands))):
            behind.update((result, found.union(behind.get(result, ()))) for result in op.results)
    return {
        index: {other for value, other in numbers.items() if other != index and index in behind[value]}
        for index in outputs
    }
