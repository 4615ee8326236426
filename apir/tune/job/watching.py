"""A job that is a trial: timing its steps, holding it to the memory limit, reporting, and ending it.

A step lasts from one update of the first optimizer to the next. So it includes loading and accumulation, and is found
alike in a bare loop, the Engine and the Hugging Face Trainer. Without an optimizer, each training call is a step.
"""

from __future__ import annotations

import atexit
import contextlib
import statistics
import sys
import traceback
from collections.abc import Iterator, Sequence
from functools import cache
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from apir.comm import World
from apir.cost.measure import now
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.ir.pass_manager import Pipeline
from apir.tune.job.memory import STEPS_GAUGED, Gauge, excess, is_out_of_memory, state_of
from apir.tune.job.predicting import TrainingCall, optimizers_of, predict
from apir.tune.job.protocol import INVALID, SHORT, Result, write_result, write_survey
from apir.tune.job.settings import TrialOrder, current_order
from apir.tune.search.records import OK, OUT_OF_MEMORY

LONGEST_MESSAGE = 2000
_watches: dict[int, TrialWatch] = {}


def current_watch() -> TrialWatch | None:
    if (order := current_order()) is None:
        return None
    if id(order) not in _watches:
        _listen()
        _watches[id(order)] = TrialWatch(order)
    return _watches[id(order)]


class TrialWatch:
    def __init__(self, order: TrialOrder) -> None:
        self.order, self.surveys = order, bool(order.predict)
        self.models: list[nn.Module] = []
        self.optimizers: list[Optimizer] | None = None
        """Unless the Engine gives them, they are looked for at the second call."""
        self.is_busy = False
        """Whether calls of a model are part of a batch that the Engine has announced."""
        self._gauge: Gauge | None = None
        self._first: nn.Module | None = None
        self._leader: Optimizer | None = None
        self._inputs: Sequence[Tensor] = ()
        self._warmup, self._steps, self._samples = max(order.warmup, STEPS_GAUGED), 0, 0
        self._times: list[float] = []
        self._began = 0.0
        self._result = Result(SHORT)
        self._report(message=f"the job ended within its first {self._warmup} training steps, which are not timed")

    @contextlib.contextmanager
    def guarding(self, blames_settings: bool = False) -> Iterator[None]:
        """Tell the launcher why the job fails, even if the script catches the error."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            yield
        except Exception as error:
            self.note(error, blames_settings)
            raise
        finally:
            self.is_busy = was_busy

    def note(self, error: BaseException, blames_settings: bool = False) -> None:
        if is_out_of_memory(error):
            self._report(status=OUT_OF_MEMORY, message=str(error)[:LONGEST_MESSAGE])
        elif isinstance(error, Error) and (blames_settings or _comes_from_a_pass(error)):
            self._report(status=INVALID, message=str(error)[:LONGEST_MESSAGE])

    def first_trained(self, model: nn.Module) -> bool:
        """The calls of one model stand for the batches."""
        self._first = model if self._first is None else self._first
        return model is self._first

    def begin_batch(self, world: World, device: torch.device, samples: int, inputs: Sequence[Tensor]) -> None:
        if self._gauge is None:
            self._world, self._device = world, device
            self._gauge = Gauge(device, self.order.memory_limit, self._held)
            atexit.register(self._gauge.close)
        else:
            self.optimizers = optimizers_of(self.models) if self.optimizers is None else self.optimizers
            if not self.optimizers and self._leader is None:
                self._end_step(self._gauge)
        self._samples, self._inputs = self._samples + samples, inputs if self._steps < STEPS_GAUGED else ()

    def after_update(self, optimizer: Optimizer) -> None:
        if self._gauge is not None and self._samples and self._leader in (None, optimizer):
            self._leader = optimizer
            self._end_step(self._gauge)

    def survey(self, call: TrainingCall) -> NoReturn:
        write_survey(self.order.folder, predict(call, self.order.predict, self.order.memory_limit))
        raise SystemExit(0)

    def _end_step(self, gauge: Gauge) -> None:
        ended, samples = now(self._device), self._samples
        self._samples, self._steps = 0, self._steps + 1
        if len(self._times) >= self.order.steps:
            return
        gauge.end_step()
        if self._steps >= STEPS_GAUGED:
            self._check_memory(gauge.peak)
        if self._steps > self._warmup:
            self._times.append(ended - self._began)
            figures = {"step_time": statistics.median(self._times), "steps": len(self._times)}
            self._report(status=OK, rows=max(samples, self._result.rows or 0), message="", **figures)
        if self.order.stop and len(self._times) == self.order.steps:
            self._world.handshake("the end of a trial")
            raise SystemExit(0)
        self._began = now(self._device)

    def _check_memory(self, own: int | None) -> None:
        """All ranks fail together, each once all have reported: a launcher ends the rest when the first exits."""
        peak = max(each or 0 for each in self._world.gather_objects(own, "a trial's memory")) or None
        self._report(peak_memory=peak)
        if message := excess(peak, self.order.memory_limit):
            self._report(status=OUT_OF_MEMORY, message=message)
            self._world.handshake("the end of a trial")
            raise torch.OutOfMemoryError(message)

    def _held(self) -> list[Tensor]:
        return [*state_of(self.models, self.optimizers or ()), *self._inputs]

    def _report(self, **changes: Any) -> None:
        """Running out of memory is final."""
        if self._result.status != OUT_OF_MEMORY:
            self._result = self._result._replace(**changes)
            write_result(self.order.folder, Mesh().rank, self._result)


@cache
def _listen() -> None:
    def after_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (watch := current_watch()) is not None:
            watch.after_update(optimizer)

    def on_failure(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if (watch := current_watch()) is not None:
            watch.note(error)
        earlier(kind, error, trace)

    register_optimizer_step_post_hook(after_update)
    earlier, sys.excepthook = sys.excepthook, on_failure


def _comes_from_a_pass(error: BaseException) -> bool:
    return any(frame.f_code is Pipeline.run.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
