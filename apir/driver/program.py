"""One captured call, taken through the passes to code that runs."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from apir.analysis.dependence import args_read_by_backward, role_of
from apir.codegen.inductor import require_compiler
from apir.comm import World
from apir.dialect.collectives import AllGatherStart
from apir.driver.disk_cache import run_with_cache
from apir.driver.memory_limit import MemoryLimit
from apir.errors import Error
from apir.frontend.capture import CapturedCall
from apir.ir import facts
from apir.ir.binding import bind_functions, bind_module
from apir.ir.builder import Rebuild
from apir.ir.dims import Dim
from apir.ir.graph import Function
from apir.ir.interface import Options, Role
from apir.ir.module import Module
from apir.ir.pass_manager import Observer, Pass, Pipeline, gc_paused
from apir.ir.sizes import Size, Values
from apir.ir.types import TensorType
from apir.passes.lowering.late import with_functions
from apir.passes.memory.gather_parameters import DEFAULT_ZERO_STAGE
from apir.passes.registry import complete, default_passes, split_late
from apir.runtime.entry import EntryPoint
from apir.runtime.executable import Executable
from apir.strategy import Strategy, options_for_passes
from apir.tensor import full, type_of
from apir.tune.online.settings import Advice
from apir.verify.checker import Checker

Observe = Callable[[Pipeline, Module], Observer | None]
"""It is shown the pipeline and the module before the first pass, and may give an observer of the passes."""


class Program(EntryPoint):
    """An entry point, with what the driver knows of where it came from."""

    def __init__(
        self,
        source: Source,
        executable: Executable,
        stage_functions: Sequence[Function],
        limit: MemoryLimit | None,
        savings: Mapping[str, Any],
        **known: Any,
    ) -> None:
        ops = (op for each in stage_functions for op in each.ops if isinstance(op.definition, AllGatherStart))
        kept = sorted({number for op in ops for number in op.attrs.get("keep", ())})
        # At stage 3, `keep` only marks what another program may have gathered ahead.
        is_stage_3 = executable.module.options.get("zero_stage", DEFAULT_ZERO_STAGE) == 3
        super().__init__(executable, kept=[] if is_stage_3 and "parts" in executable.module.options else kept, **known)
        self.capture, self.stage_functions, self.limit = source.capture, stage_functions, limit
        self.source = source if self.deferred else None
        """To compile it again, for a caller that reads its deferred outputs."""
        self.savings = savings
        """The options that `memory` has chosen."""
        self.advice: Advice | None = None
        """What `autotune` has last switched it to."""

    def fits(self, sizes: Values, model: nn.Module) -> bool:
        """Whether a call with these dynamic sizes stays within the limit on memory."""
        return self.limit is None or self.limit.serves(sizes, model)

    def for_reading(self, sizes: Values) -> Program:
        """A copy that keeps today's buckets, and whose IR has one call's numbers for its dynamic sizes."""
        bound = copy.copy(self)
        if (table := self.module.sizes) is not None:
            bound.module = bind_module(self.module, sizes)
            bound.stage_functions = bind_functions(self.stage_functions, table, sizes)
        return bound


def build_program(
    placed: Mapping[str, TensorType],
    strategy: Strategy,
    world: World,
    device: torch.device,
    defers: bool,
    capture: CapturedCall,
    tensors: Sequence[Tensor],
    observe: Observe | None = None,
) -> Program:
    """`tensors` are the call's leading arguments, and `placed` the types that earlier calls gave to parameters."""
    module = capture.module
    module.bound = {}
    # In float16 a unit gradient underflows, and the user's own backward code need not be linear.
    dtypes = {result.type.dtype for op in module.walk() if op.is_backward for result in op.results}
    is_linear = not capture.has_custom_backward and torch.float16 not in {strategy.reduce_dtype, *dtypes}
    digest, feeds = _digest(module), _outputs_fed_by_each(module.entry)
    saved = args_read_by_backward(module.entry)
    apply_types(module, tensors, placed)

    module.options |= options_for_passes(strategy) | ({"defer": True} if defers else {})
    if all(arg.attrs.get("placed") for arg in module.entry.args if role_of(arg) == Role.PARAMETER) and placed:
        module.options.pop("stages", None)
    if not strategy.check:
        module.options["ranks"] = world.ranks
    passes = default_passes() if strategy.passes is None else strategy.passes
    pipeline, late = split_late(complete(passes, strategy.backend))
    if strategy.backend == "inductor":
        require_compiler(device.type)

    limit = MemoryLimit.of(strategy, world, device, module.entry, tensors)
    known = {"digest": digest, "feeds": feeds, "is_linear": is_linear, "saved": saved}
    checked = tensors if strategy.check else None
    program = Source(capture, module, pipeline, late, world, device, limit, checked, known).compile(observe)
    capture.module = program.module  # Only a program that may be compiled again keeps the captured IR.
    return program


class Source(NamedTuple):
    """A captured call with its types and options. Compiling leaves it as it is."""

    capture: CapturedCall
    module: Module
    pipeline: Pipeline
    late: Pipeline
    world: World
    device: torch.device
    limit: MemoryLimit | None
    to_check_on: Sequence[Tensor] | None
    known: Mapping[str, Any]

    def with_options(self, options: Mapping[str, Any]) -> Source:
        module = copy.copy(self.module)
        module.options = cast(Options, {**module.options, **options})
        return self._replace(module=module)

    def compile(self, observe: Observe | None) -> Program:
        limit, known = copy.copy(self.limit), dict(self.known)
        module, functions, checker = _lower(self.module, self.pipeline, self.to_check_on, observe)
        savings = {} if limit is None else limit.savings(self.module, self.pipeline, module, functions)
        if limit is not None and savings:
            start = self.with_options(savings).module
            module, functions, checker = _lower(start, self.pipeline, self.to_check_on, observe)
            limit.watch(module, functions)
            known["digest"] = hashlib.blake2b(known["digest"] + repr(savings).encode(), digest_size=8).digest()

        if (sizes := module.sizes) is not None:
            sizes.is_recording = False
            if not all(condition.holds(sizes.with_shard_lengths(sizes.hints, 0)) for condition in sizes.conditions):
                raise Error("a pass asks about the length of a rank's shard")
        if checker is not None:
            checker.check_late(module, self.late, is_linear=not self.capture.has_custom_backward)
        executable = Executable(module, self.world, self.device, self.late)
        return Program(self, executable, functions, limit, savings, **known)


def _lower(
    start: Module, pipeline: Pipeline, to_check_on: Sequence[Tensor] | None, observe: Observe | None
) -> tuple[Module, Sequence[Function], Checker | None]:
    """Run the passes on a copy. Returns it, with the stages' functions."""
    with gc_paused():
        module = with_functions(start, ())
    stages = StageFunctions()
    observers: list[Observer] = [stages]
    if observe is not None and (observer := observe(pipeline, module)) is not None:
        observers.append(observer)
    checker = None if to_check_on is None else Checker(full(list(to_check_on)), is_a_call=True)
    if checker is not None:
        pipeline.run(module, [*observers, checker])
    else:
        run_with_cache(pipeline, module, observers)
    if facts.LOWERED not in module.guarantees:
        raise Error("passes= must take the module through lower-to-ranks; start from apir.default_passes()")
    return module, stages.functions, checker


class StageFunctions(Observer):
    """Keeps the last form of the program that still speaks of every stage and of global tensors."""

    functions: Sequence[Function] = ()

    def before(self, a_pass: Pass, module: Module) -> None:
        if facts.LOWERED not in module.guarantees:
            self.functions = module.functions[1:]


def resting_type(tensor: Tensor, earlier: TensorType | None) -> TensorType:
    """A replicated parameter that has replaced a placed one takes its layout, also if it has been resized."""
    held = type_of(tensor)
    if held.is_replicated and earlier is not None:
        return TensorType(held.dtype, earlier.resized(held.shape).dims, stages=earlier.stages)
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
            dims = [Dim.split(size, *dim.axes) if type(size) is Size else dim for size, dim in pairs]
            types[arg] = held.with_dims(dims)
    if types:
        rebuild = Rebuild(module.entry, types)
        for op in module.entry.ops:
            rebuild.copy(op)
        module.entry = rebuild.finish()


def _digest(module: Module) -> bytes:
    function, hints = module.entry, module.sizes and module.sizes.hints
    ops = [(op.definition.full_name, dict(op.attrs), op.result_types) for op in function.ops]
    return hashlib.blake2b(repr((ops, [arg.type for arg in function.args], hints)).encode(), digest_size=8).digest()


def _outputs_fed_by_each(function: Function) -> dict[int, set[int]]:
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
