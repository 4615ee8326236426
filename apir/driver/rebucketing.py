"""Compiling a captured call again with other buckets, from the first pass that they matter to."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Hashable, Sequence

from torch import Tensor

from apir.dialect.collectives import AllReduceStart, ReduceScatterStart
from apir.driver.program import Program, StageFunctions
from apir.errors import silenced_warnings
from apir.ir.graph import Function
from apir.ir.module import Module
from apir.ir.pass_manager import Observer, Pass, Pipeline
from apir.ir.sizes import NeedsValue
from apir.passes.buckets import bucket_bytes
from apir.passes.collectives.reduce_gradients import ReduceGradients
from apir.passes.lowering.late import with_functions
from apir.passes.memory.gather_parameters import GatherParameters
from apir.runtime.executable import Executable
from apir.tensor import full
from apir.tune.online.settings import DTYPES, MAX_BUCKET_SIZE, Advice, Gradient, Setting
from apir.tune.online.tuner import FINALISTS
from apir.verify.checker import Checker

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Builds:
    """One program's executables for the settings that have been tried. All have the same arguments and results."""

    def __init__(self, program: Program, rebucketing: Rebucketing) -> None:
        module = program.module
        self.default = Setting(_whole_bytes(bucket_bytes(module)), bool(module.options.get("hierarchical")))
        self._rebucketing: Rebucketing | None = rebucketing
        self._built = {self.default: (program.executable, program.stage_functions)}

    def gradients(self) -> tuple[Gradient, ...]:
        assert self._rebucketing is not None
        return self._rebucketing.gradients()

    def switch(self, program: Program, advice: Advice, to_check_on: Sequence[Tensor] | None) -> bool:
        """Give the program the advised buckets. Returns whether that took a compile."""
        if advice == program.advice:
            return False
        setting, built = advice.setting, self._built
        is_new = setting not in built
        built[setting] = self._build(program, setting, to_check_on) if is_new else built.pop(setting)
        program.executable, program.stage_functions = built[setting]
        program.module, program.advice = program.executable.module, advice
        for old in [each for each in built if each != self.default][:-FINALISTS]:
            del built[old]
        if advice.is_final:
            self.keep_only(setting)
        return is_new

    def keep_only(self, setting: Setting) -> None:
        """Tuning is over. A program that has yet to meet the setting keeps the means to compile it."""
        self._built = {each: build for each, build in self._built.items() if each == setting}
        self._rebucketing = None if self._built else self._rebucketing

    def _build(
        self, program: Program, setting: Setting, to_check_on: Sequence[Tensor] | None
    ) -> tuple[Executable, Sequence[Function]]:
        assert self._rebucketing is not None
        stages, world = StageFunctions(), program.executable.world
        checkers = [] if to_check_on is None else [Checker(full(list(to_check_on)), is_a_call=True)]
        module = self._rebucketing.lowered(setting, [stages, *checkers])
        # Each rank lowers only its own code, so one alone may meet a new guard on dynamic sizes.
        is_dynamic = program.module.sizes is not None
        if (is_dynamic and world.handshake("switching buckets", "", int(module is None)).differing) or module is None:
            return self._built.get(self.default, (program.executable, program.stage_functions))
        late = program.executable.late
        for checker in checkers:
            checker.check_late(module, late, is_linear=not program.capture.has_custom_backward)
        return Executable(module, world, program.executable.device, late), stages.functions


class Rebucketing(Observer):
    """It watches the first compile, and keeps a copy of the module. The pipeline must have a `ReduceGradients`."""

    def __init__(self, pipeline: Pipeline, module: Module) -> None:
        # A hit in the disk cache skips the early passes. They then run when they are first needed.
        self._module, self._passes, self._has_forked = _copy(module), list(pipeline), False

    def before(self, a_pass: Pass, module: Module) -> None:
        if not self._has_forked and _reads_buckets(a_pass, module):
            index = next(index for index, each in enumerate(self._passes) if each is a_pass)
            options, self._module = self._module.options, _copy(module)
            if "ranks" in options:
                self._module.options["ranks"] = options["ranks"]
            self._passes, self._has_forked = self._passes[index:], True

    def lowered(self, setting: Setting, observers: Sequence[Observer]) -> Module | None:
        """None if it would not hold for all the sizes that the first program does."""
        module, passes = self._fork()
        module.options["bucket_mb"] = setting.bucket_size / 2**20
        module.options.pop("hierarchical", None)
        module.options |= {"hierarchical": True} if setting.is_hierarchical_reduce else {}
        if (table := module.sizes) is None:
            return _run_again(passes, module, observers)
        conditions, table.needed, table.is_recording = dict(table.conditions), set(), True
        try:
            with contextlib.suppress(NeedsValue):
                _run_again(passes, module, observers)
            return module if table.conditions.keys() == conditions.keys() and not table.needed else None
        finally:
            table.conditions, table.needed, table.is_recording = conditions, set(), False

    def gradients(self) -> tuple[Gradient, ...]:
        """What travels in buckets, in order. A gradient that is reduced twice is there twice."""
        module, passes = self._fork()
        index, sync = next((index, each) for index, each in enumerate(passes) if isinstance(each, ReduceGradients))
        found, groups, counts = [], dict[Hashable, int](), Counter[str]()
        for each in sync.sync(_run_again(passes[:index], module)):
            name = each.argument.attrs.get("name") or "input"
            counts[name] += 1
            name += f"#{counts[name]}" if counts[name] > 1 else ""
            elements, group = each.size // each.dtype.itemsize, groups.setdefault(each.kind, len(groups))
            found.append(Gradient(name, elements, _DTYPE_NAMES[each.dtype], group, _whole_bytes(each.largest_bucket)))
        return tuple(found)

    def _fork(self) -> tuple[Module, list[Pass]]:
        while not _reads_buckets(self._passes[0], self._module):
            _run_again([self._passes.pop(0)], self._module)
        return _copy(self._module), [_without_own_setting(each) for each in self._passes]


def has_buckets(program: Program) -> bool:
    ops = (op for function in program.stage_functions for op in function.ops)
    return any(isinstance(op.definition, AllReduceStart | ReduceScatterStart) for op in ops)


def _whole_bytes(size: float) -> int:
    return max(1, math.ceil(min(size, MAX_BUCKET_SIZE)))


def _reads_buckets(a_pass: Pass, module: Module) -> bool:
    if isinstance(a_pass, GatherParameters):
        return any("rests_over" in arg.attrs for arg in module.entry.args)
    return isinstance(a_pass, ReduceGradients)


def _without_own_setting(a_pass: Pass) -> Pass:
    if isinstance(a_pass, ReduceGradients):
        return dataclasses.replace(a_pass, bucket_mb=None, hierarchical=None)
    return a_pass


def _run_again(passes: Sequence[Pass], module: Module, observers: Sequence[Observer] = ()) -> Module:
    """The passes have given their warnings before."""
    with silenced_warnings():
        return Pipeline(passes).run(module, observers)


def _copy(module: Module) -> Module:
    return with_functions(module, module.functions[1:])
