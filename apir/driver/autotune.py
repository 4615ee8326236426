"""The option `autotune`: timing a job's steps, and switching its programs to other gradient buckets.

Rank 0 measures and decides. The exchange that starts each call tells every rank the setting.
"""

from __future__ import annotations

import hashlib
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from apir.analysis.dependence import args_with
from apir.driver.program import Observe, Program
from apir.driver.rebucketing import Builds, Rebucketing, has_buckets
from apir.errors import warn
from apir.ir.interface import Role
from apir.ir.mesh import Mesh
from apir.ir.module import Module
from apir.ir.pass_manager import Pipeline, flatten
from apir.passes.collectives.reduce_gradients import ReduceGradients
from apir.strategy import Strategy, options_for_passes
from apir.tensor import version_of
from apir.tune.online.advisers import Adviser, adviser_for
from apir.tune.online.settings import Advice, Model, Setting

MAX_SETTINGS = 64
"""Each costs a compile, so a service that keeps giving new ones is not followed for ever."""
CALLS_TO_SEE_AN_UPDATE = 32
MIN_STEPS, MAX_STEPS, ENOUGH_SECONDS = 3, 8, 0.5


class Tuning:
    """All programs of a model share it."""

    def __init__(self) -> None:
        self._key: Any = None
        self._builds: WeakKeyDictionary[Program, Builds] = WeakKeyDictionary()
        """For the programs that have buckets."""
        self._advice: Advice | None = None
        self._leader: _Leader | None = None

    def __reduce__(self) -> tuple[type[Tuning], tuple[()]]:
        return Tuning, ()

    def compile(self, build: Callable[[Observe], Program], mesh: Mesh, strategy: Strategy) -> Program:
        """A new program. One with other options starts the tuning anew; the Engine varies the micro-batches itself."""
        rebucketing = None

        def observe(pipeline: Pipeline, module: Module) -> Rebucketing | None:
            nonlocal rebucketing
            passes = flatten(pipeline)
            if args_with(module.entry, Role.TANGENT) and any(isinstance(each, ReduceGradients) for each in passes):
                rebucketing = Rebucketing(Pipeline(passes), module)
            return rebucketing

        program = build(observe)
        if rebucketing is not None and has_buckets(program):
            self._builds[program] = Builds(program, rebucketing)
        elif any(program.module.entry.results[index].type.partials for index in program.gradients):
            warn(
                "autotune has nothing to tune under apir.no_sync, where gradients travel after backward and in no "
                "buckets; to tune them, accumulate without it, or use microbatches="
            )
        key = mesh, strategy.autotune, options_for_passes(strategy) | {"microbatches": None}
        if key != self._key:
            self._key, self._advice, self._leader = key, None, None
        self._spoil_step()
        return program

    def propose(self, program: Program, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> bytes:
        """This rank's note for the exchange."""
        if self._leader is None:
            return _packed(self._advice)
        if program.gradients:
            self._leader.see_call(program, tensors, inputs)
        return _packed(self._leader.advice)

    def follow(
        self, note: bytes, program: Program, tensors: Sequence[Tensor], model: nn.Module, strategy: Strategy
    ) -> None:
        """Given rank 0's note. Calls that have begun finish with the code that they began with."""
        builds = self._builds.get(program)
        if note:
            advice = _unpacked(note)
        elif builds is not None:
            advice = self._start(program, builds, tensors, model, strategy)
        else:
            return
        if advice.is_final and advice != self._advice:
            self._leader = None
            for each in self._builds.values():
                each.keep_only(advice.setting)
        self._advice = advice
        if builds is not None and builds.switch(program, advice, tensors if strategy.check else None):
            self._spoil_step()

    def _start(
        self, program: Program, builds: Builds, tensors: Sequence[Tensor], model: nn.Module, strategy: Strategy
    ) -> Advice:
        world, device = program.executable.world, program.executable.device
        nodes = sorted(Counter(world.nodes()).values())
        if world.ranks[0] == 0:
            declared = Model(builds.gradients(), builds.default, tunes_hierarchy=len(nodes) > 1 and nodes[-1] > 1)
            options = sorted(options_for_passes(strategy).items())
            facts = type(model).__qualname__, declared, str(world.mesh), options, device.type, nodes, world.is_embedded
            # The service stores its state under this digest, so renaming a class or an option in it loses that.
            digest = hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()
            self._leader = _Leader(adviser_for(strategy.autotune, type(model).__name__, digest, declared), declared)
            self._leader.see_call(program, tensors, ())
        return Advice(builds.default)

    def _spoil_step(self) -> None:
        if self._leader is not None:
            self._leader.stopwatch.spoil()


class _Leader:
    def __init__(self, adviser: Adviser, model: Model) -> None:
        self.advice, self.stopwatch, self._steps = Advice(model.default), Stopwatch(), StepCounter()
        self._adviser, self._default, self._tried = adviser, model.default, {model.default}
        self._is_measuring = False

    def see_call(self, program: Program, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        learning = set(program.gradients.values())
        weights = [tensors[index] for index in program.parameters if index in learning]
        if self._steps.begins_one(weights, "defer" in program.module.options):
            self._begin_step(program)
        self.stopwatch.add(inputs)

    def _begin_step(self, program: Program) -> None:
        """The stopwatch starts a step after the advice is taken, so the step that switches is never timed."""
        if self._is_measuring:
            if (speed := self.stopwatch.lap(program.executable.device)) is None:
                return
            self._adviser.report(self._steps.count, self.advice.setting, speed)
        advice = self._adviser.poll(self._steps.count)
        self._is_measuring = advice is not None
        if advice is not None:
            self._tried.add(advice.setting)
            self.advice = advice if len(self._tried) <= MAX_SETTINGS else Advice(self._default, is_final=True)


def _packed(advice: Advice | None) -> bytes:
    if advice is None:
        return b""
    (size, way), is_final = advice
    return size.to_bytes(7) + bytes([way + 2 * is_final])


def _unpacked(note: bytes) -> Advice:
    return Advice(Setting(int.from_bytes(note[:7]), bool(note[7] & 1)), bool(note[7] & 2))


class StepCounter:
    """A step begins with the first training call after the weights have changed, so it holds a whole accumulation."""

    def __init__(self) -> None:
        self.count = 0
        self._versions: dict[int, int] = {}
        self._calls, self._sees_updates = 0, False

    def begins_one(self, weights: Sequence[Tensor], defers: bool) -> bool:
        """In a loop that is never seen to change them, each call that syncs its own gradients is a step."""
        versions = {id(each): version_of(each) for each in weights}
        begins = any(self._versions.get(key, version) != version for key, version in versions.items())
        self._versions = versions if begins else self._versions | versions
        self._calls, self._sees_updates = self._calls + 1, self._sees_updates or begins
        begins |= not self._sees_updates and not defers and self._calls > CALLS_TO_SEE_AN_UPDATE
        self.count += begins
        return begins


class Stopwatch:
    """A speed is input elements per second, so that batches may differ in size. It covers all that a step does."""

    def __init__(self) -> None:
        self._laps: list[tuple[int, float]] = []
        self._began: float | None = None
        self._work = 0

    def add(self, inputs: Sequence[Tensor]) -> None:
        self._work += sum(each.numel() for each in inputs) or 1

    def spoil(self) -> None:
        """The running step does not count."""
        self._began = None

    def lap(self, device: torch.device) -> float | None:
        """End a step and begin the next. After enough of them it returns their median speed, and stops."""
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        now = perf_counter()
        if self._began is not None and now > self._began:
            self._laps.append((self._work, now - self._began))
        self._began, self._work, laps = now, 0, self._laps
        if len(laps) < (MIN_STEPS if sum(seconds for _, seconds in laps) >= ENOUGH_SECONDS else MAX_STEPS):
            return None
        self._laps, self._began = [], None
        return statistics.median(work / seconds for work, seconds in laps)
