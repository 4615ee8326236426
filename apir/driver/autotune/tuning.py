"""One model's tuning. Rank 0 measures and decides; the exchange that starts each call tells every rank its setting."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from apir.driver.autotune.stopwatch import Steps, Stopwatch
from apir.driver.program import Program
from apir.errors import warn
from apir.ir.mesh import Mesh
from apir.strategy import Strategy, options_for_passes
from apir.tune.online.advisers import Adviser, adviser_for
from apir.tune.online.settings import Advice, Model, Setting

MAX_SETTINGS = 64
"""Each costs a compile, so a service that keeps giving new ones is not followed for ever."""


class Tuning:
    """All programs of a model share it."""

    def __init__(self) -> None:
        self._key: Any = None
        self._programs: WeakSet[Program] = WeakSet()
        self._advice: Advice | None = None
        self._leader: _Leader | None = None

    def __reduce__(self) -> tuple[type[Tuning], tuple[()]]:
        return Tuning, ()

    def enter(self, program: Program, mesh: Mesh, strategy: Strategy) -> None:
        """A new program. One with other options starts the tuning anew; the Engine varies the micro-batches itself."""
        results = program.module.entry.results
        if not program.has_buckets and any(results[index].type.partials for index in program.gradients):
            warn(
                "autotune has nothing to tune under apir.no_sync, where gradients travel after backward and in no "
                "buckets; to tune them, accumulate without it, or use microbatches="
            )
        key = mesh, strategy.autotune, options_for_passes(strategy) | {"microbatches": None}
        if key != self._key:
            self._key, self._programs, self._advice, self._leader = key, WeakSet(), None, None
        self._programs.add(program)
        self._spoil_step()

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
        if note:
            advice = _unpacked(note)
        elif program.has_buckets:
            advice = self._start(program, tensors, model, strategy)
        else:
            return
        if advice.is_final and advice != self._advice:
            self._leader = None
            for each in self._programs:
                each.keep_only(advice.setting)
        self._advice = advice
        if program.has_buckets and program.use(advice, tensors if strategy.check else None):
            self._spoil_step()

    def _start(self, program: Program, tensors: Sequence[Tensor], model: nn.Module, strategy: Strategy) -> Advice:
        world, device = program.executable.world, program.executable.device
        nodes = sorted(Counter(world.nodes()).values())
        if world.ranks[0] == 0:
            declared = Model(program.bucketed(), program.default, tunes_hierarchy=len(nodes) > 1 and nodes[-1] > 1)
            options = sorted(options_for_passes(strategy).items())
            facts = type(model).__qualname__, declared, str(world.mesh), options, device.type, nodes, world.is_embedded
            digest = hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()
            self._leader = _Leader(adviser_for(strategy.autotune, type(model).__name__, digest, declared), declared)
            self._leader.see_call(program, tensors, ())
        return Advice(program.default)

    def _spoil_step(self) -> None:
        if self._leader is not None:
            self._leader.stopwatch.spoil()


class _Leader:
    def __init__(self, adviser: Adviser, model: Model) -> None:
        self.advice, self.stopwatch, self._steps = Advice(model.default), Stopwatch(), Steps()
        self._adviser, self._tried = adviser, {model.default}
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
            self.advice = advice if len(self._tried) <= MAX_SETTINGS else Advice(program.default, is_final=True)


def _packed(advice: Advice | None) -> bytes:
    if advice is None:
        return b""
    (size, way), is_final = advice
    return size.to_bytes(7) + bytes([way + 2 * is_final])


def _unpacked(note: bytes) -> Advice:
    return Advice(Setting(int.from_bytes(note[:7]), bool(note[7] & 1)), bool(note[7] & 2))
