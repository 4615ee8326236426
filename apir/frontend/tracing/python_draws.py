"""`random.random()` and `random.uniform`, where the value decides nothing. A call only advances the generator."""

from __future__ import annotations

import math
from functools import partial
from types import FrameType
from typing import Any

from apir.frontend.guards.allow_list import PYTHONS, problem_with_object
from apir.frontend.guards.bytecode import CodeInfo, analyze
from apir.frontend.guards.checks import steps
from apir.frontend.torch_internals import IN_CHECKPOINT
from apir.frontend.tracing.ahead import FunctionWatcher
from apir.frontend.tracing.values import ValueRecorder
from apir.frontend.unknown_numbers import Draw
from apir.frontend.user_code import CodeOrigin, Unwatched
from apir.overrides import overridden

_METHODS = {"random": PYTHONS.random, "uniform": PYTHONS.uniform}
_BELOW_ONE = math.nextafter(1, 0)


def advance_pythons_generator(draws: int) -> None:
    for _ in range(draws):
        PYTHONS.random()


class DrawWatcher(FunctionWatcher):
    recorder: ValueRecorder

    def _learn(self, frame: FrameType, source: CodeOrigin) -> CodeInfo:
        is_candidate = source is CodeOrigin.USER and not _METHODS.keys().isdisjoint(frame.f_code.co_names)
        for chain in analyze(frame.f_code).chains if is_candidate else ():
            *_, (holder, name) = steps(frame.f_globals, chain)
            method = holder.get(name) if type(holder) is dict and name in _METHODS else None
            if type(method) is type(_METHODS.get(name)) and method is not None and method == _METHODS[name]:
                self.builtins.enter_context(overridden(holder, name, partial(self._draw, name)))
        return super()._learn(frame, source)

    def _draw(self, name: str, *args: Any, **kwargs: Any) -> Draw:
        recorder, problem = self.recorder, str(problem_with_object(PYTHONS))
        is_once = not (recorder.is_backward or recorder.scope.outer or IN_CHECKPOINT.get() or self.functions.is_running)
        is_plain = len(args) == 2 * (name == "uniform") and all(type(each) in (int, float) for each in args)
        if not is_once or not is_plain or kwargs or not all(map(math.isfinite, args)):
            raise recorder.graph_break(problem)
        with Unwatched():
            recorder.python_draws += 1
            low, high = args or (0, 1)
            return Draw((low, low + (high - low) * _BELOW_ONE), recorder.postponed(problem))
