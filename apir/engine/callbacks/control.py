"""The callbacks that act on training: checkpoints, the learning rate and early stopping."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from apir.checkpoint import Series, wait_for_saves
from apir.engine.arguments import check_count
from apir.engine.callbacks.base import Callback
from apir.engine.logs import Logs
from apir.errors import Error

if TYPE_CHECKING:
    from apir.engine.engine import Engine


class Checkpoint(Callback):
    """Saves every so many steps or else after each epoch, when `fit` ends, and on SIGTERM. `fit` resumes from it."""

    order = 30

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: int | None = None,
        keep: int | None = 2,
        background: bool = True,
        resume: bool = True,
    ) -> None:
        check_count("every", every, optional=True)
        self.series, self.every, self.background, self.resume = Series(folder, keep), every, background, resume
        self._saved: tuple[int, int] | None = None

    def on_fit_begin(self, engine: Engine) -> None:
        self._saved = engine.step, engine.epoch

    def on_step_end(self, engine: Engine, logs: Logs) -> None:
        if self.every is not None and engine.step % self.every == 0:
            self.save(engine)

    def on_epoch_end(self, engine: Engine, logs: Logs) -> None:
        if self.every is None:
            self.save(engine)

    def on_fit_end(self, engine: Engine) -> None:
        self.save(engine, wait=True)

    def save(self, engine: Engine, wait: bool = False) -> None:
        if self._saved != (engine.step, engine.epoch):
            self.series.save(engine.step, engine.state(), background=self.background and not wait)
            self._saved = engine.step, engine.epoch
        if wait:
            wait_for_saves()


class LearningRate(Callback):
    """Logs each step's rate as `lr`, `lr.1` and so on, one for each group. With `schedule(step)`, it also sets them."""

    order = -10

    def __init__(self, schedule: Callable[[int], float] | None = None) -> None:
        if schedule is not None and not callable(schedule):
            raise Error(f"schedule must be a function from the step to the rate, not a {type(schedule).__name__}")
        self._schedule = schedule
        self._rates: list[float] = []

    def on_step_begin(self, engine: Engine) -> None:
        groups = [group for optimizer in engine.optimizers for group in optimizer.param_groups]
        if self._schedule is not None:
            rate = self._schedule(engine.step)
            for group in groups:
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        self._rates = [float(group["lr"]) for group in groups]

    def on_step_end(self, engine: Engine, logs: Logs) -> None:
        logs.update((f"lr.{index}" if index else "lr", rate) for index, rate in enumerate(self._rates))


class EarlyStopping(Callback):
    """Stops once `patience` epochs in a row have not improved `monitor` by more than `min_delta`."""

    def __init__(self, monitor: str = "val_loss", patience: int = 3, min_delta: float = 0.0, mode: str = "min") -> None:
        check_count("patience", patience, least=0)
        if mode not in ("min", "max"):
            raise Error(f'mode={mode!r}: give "min" or "max"')
        self.monitor, self.patience, self.min_delta, self._sign = (
            monitor,
            patience,
            min_delta,
            -1 if mode == "max" else 1,
        )
        self.best, self._waited = self._sign * math.inf, 0

    def on_fit_begin(self, engine: Engine) -> None:
        engine.should_stop |= self._waited >= max(self.patience, 1)

    def on_epoch_end(self, engine: Engine, logs: Logs) -> None:
        if not isinstance(value := logs.get(self.monitor), float):
            raise Error(
                f"EarlyStopping watches {self.monitor!r}, but an epoch's numbers are {', '.join(logs) or 'none'}; "
                "those with val_ need valid_data="
            )
        if self._sign * (self.best - value) > self.min_delta:
            self.best, self._waited = value, 0
        else:
            self._waited += 1
            engine.should_stop |= self._waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._waited = state["best"], state["waited"]
