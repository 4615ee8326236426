"""The loop of `Engine.fit`."""

from __future__ import annotations

import contextlib
import signal
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from apir.checkpoint import Termination
from apir.engine import steps
from apir.engine.arguments import takes
from apir.engine.callbacks.base import Callback
from apir.engine.callbacks.control import Checkpoint
from apir.engine.callbacks.reporting import History, Profiler, TensorBoard
from apir.engine.context import Job
from apir.engine.data.loader import Loader
from apir.engine.data.seeding import get_states, set_states
from apir.engine.logs import Logs, Summary, is_stateful, numbers_in
from apir.engine.progress import Progress
from apir.errors import Error
from apir.runtime.settings import current_order

if TYPE_CHECKING:
    from apir.engine.engine import Engine


def named_callbacks(callbacks: Any) -> dict[str, Callback]:
    """By their names in a checkpoint. A plain function is called after each step."""
    listed = callbacks if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    named, seen = {}, Counter[str]()
    for each in listed:
        if isinstance(each, type) or not (isinstance(each, Callback) or callable(each)):
            raise Error(f"a callback is an instance of apir.Callback, or a function of (engine, logs), not {each!r}")
        if isinstance(each, Checkpoint | Profiler | TensorBoard) and current_order() is not None:
            # A search's trial neither resumes, nor touches the files of real training.
            continue
        name = type(each).__name__
        named[f"{name}-{seen[name]}"] = each if isinstance(each, Callback) else _AfterStep(each)
        seen[name] += 1
    return named


class _AfterStep(Callback):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._takes_engine = function, takes(function, 2)

    def on_step_end(self, engine: Engine, logs: Logs) -> None:
        self._function(*(engine, logs) if self._takes_engine else (logs,))


class Fitting:
    def __init__(
        self,
        engine: Engine,
        job: Job,
        progress: Progress,
        callbacks: Iterable[Callback],
        validation: Callable[[], Loader] | None,
    ) -> None:
        self._engine, self._job, self._progress, self._validation = engine, job, progress, validation
        self._history = History(progress.history)
        self._callbacks = sorted([*callbacks, self._history], key=lambda each: each.order)
        self._checkpoints = [each for each in self._callbacks if isinstance(each, Checkpoint)]
        self._termination: Termination | None = None

    def run(self, loader: Loader, epochs: int | None, max_steps: int | None) -> None:
        engine, progress, world = self._engine, self._progress, self._job.world
        if not world.is_embedded:
            # What a trial draws outside its models is a plain tensor, and must be the same on every rank.
            set_states(world.gather_objects(None if world.mesh.rank else get_states(), "Engine.fit")[0])

        def is_over() -> bool:
            return engine.should_stop or (max_steps is not None and progress.step >= max_steps)

        with contextlib.ExitStack() as stack:
            if self._checkpoints:
                self._termination = stack.enter_context(Termination(world))
            for callback in self._callbacks:
                stack.callback(callback.close)
            self._tell("on_fit_begin")
            while (epochs is None or progress.epoch < epochs) and (not is_over() or loader.is_at_the_end()):
                self._tell("on_epoch_begin")
                if not self._train(loader, is_over):
                    break
                self._end_epoch(loader)
            self._tell("on_fit_end")

    def _train(self, loader: Loader, is_over: Callable[[], bool]) -> bool:
        """Returns whether the epoch is complete."""
        progress = self._progress
        for whole in loader.wholes():
            if is_over():
                return False
            self._tell("on_step_begin")
            trial, is_last = self._engine.trial, loader.is_at_the_end()
            logs = steps.train_step(trial, self._job, whole, loader.joined, progress.epoch, progress.step, is_last)
            progress.step, progress.data = progress.step + 1, loader.state_dict()
            progress.this_epoch.append((numbers_in(logs), sum(whole.rows)))
            self._tell("on_step_end", logs)
            self._leave_if_asked()
            if is_over() and not is_last:
                return False
        if not progress.this_epoch and not loader.has_resumed:
            raise Error(f"epoch {progress.epoch} has no rows; if the data is an iterator, it may have been used up")
        return True

    def _end_epoch(self, loader: Loader) -> None:
        """Until the counters move, all of this can be done again after a restart."""
        trial, progress = self._engine.trial, self._progress
        self._job.flush()
        summary = Summary({name: each for name, each in trial.reducers.items() if not is_stateful(each)})
        for numbers, rows in progress.this_epoch:
            summary.add(numbers, rows)
        logs = {f"epoch_{name}": value for name, value in summary.result().items()}
        if self._validation is not None:
            found = steps.evaluate(trial, self._job, self._validation().wholes(), self._leave_if_asked)
            logs |= {f"val_{name}": value for name, value in found.items()}
        self._job.end_epoch(logs.get("val_loss", logs.get("epoch_loss")))
        progress.epoch, progress.this_epoch, progress.data = progress.epoch + 1, [], loader.state_dict()
        self._tell("on_epoch_end", logs)
        self._leave_if_asked()

    def _leave_if_asked(self) -> None:
        if self._termination is not None and self._termination.requested():
            for checkpoint in self._checkpoints:
                checkpoint.save(self._engine, wait=True)
            raise SystemExit(128 + signal.SIGTERM)

    def _tell(self, event: str, *arguments: Any) -> None:
        remaining = iter(self._callbacks)
        try:
            for callback in remaining:
                getattr(callback, event)(self._engine, *arguments)
        finally:
            # The step is done even if a callback raises, and the ranks on which none did have recorded it.
            if self._history in remaining:
                getattr(self._history, event)(self._engine, *arguments)
