"""`apir.Callback`, and the built-in callbacks."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from apir.checkpoint import Series, wait_for_saves
from apir.engine.arguments import check_count
from apir.engine.logs import Logs, numbers_in
from apir.errors import Error

_BAR_WIDTH = 20
_QUOTES = "'\""
_SECONDS_BETWEEN_LINES = {True: 0.1, False: 10.0}


class Callback:
    """Every rank runs every callback, with the same logs. What one adds to the logs, later ones see.

    `engine` is the `apir.Engine` that is fitting.
    """

    order = 0
    """Lower ones run first."""

    def on_fit_begin(self, engine: Any) -> None:
        pass

    def on_epoch_begin(self, engine: Any) -> None:
        pass

    def on_step_begin(self, engine: Any) -> None:
        pass

    def on_step_end(self, engine: Any, logs: Logs) -> None:
        pass

    def on_epoch_end(self, engine: Any, logs: Logs) -> None:
        pass

    def on_fit_end(self, engine: Any) -> None:
        pass

    def close(self) -> None:
        """When `fit` ends, by an exception too. Other ranks may be gone by then."""

    def state_dict(self) -> dict[str, Any]:
        """For checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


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

    def on_fit_begin(self, engine: Any) -> None:
        self._saved = engine.step, engine.epoch

    def on_step_end(self, engine: Any, logs: Logs) -> None:
        if self.every is not None and engine.step % self.every == 0:
            self.save(engine)

    def on_epoch_end(self, engine: Any, logs: Logs) -> None:
        if self.every is None:
            self.save(engine)

    def on_fit_end(self, engine: Any) -> None:
        self.save(engine, wait=True)

    def save(self, engine: Any, wait: bool = False) -> None:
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

    def on_step_begin(self, engine: Any) -> None:
        groups = [group for optimizer in engine.optimizers for group in optimizer.param_groups]
        if self._schedule is not None:
            rate = self._schedule(engine.step)
            for group in groups:
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        self._rates = [float(group["lr"]) for group in groups]

    def on_step_end(self, engine: Any, logs: Logs) -> None:
        logs.update((f"lr.{index}" if index else "lr", rate) for index, rate in enumerate(self._rates))


class EarlyStopping(Callback):
    """Stops once `patience` epochs in a row have not improved `monitor` by more than `min_delta`."""

    def __init__(self, monitor: str = "val_loss", patience: int = 3, min_delta: float = 0.0, mode: str = "min") -> None:
        check_count("patience", patience, least=0)
        if mode not in ("min", "max"):
            raise Error(f'mode={mode!r}: give "min" or "max"')
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self._sign = -1 if mode == "max" else 1
        self.best, self._waited = self._sign * math.inf, 0

    def on_fit_begin(self, engine: Any) -> None:
        engine.should_stop |= self._waited >= max(self.patience, 1)

    def on_epoch_end(self, engine: Any, logs: Logs) -> None:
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


class History(Callback):
    """Collects each number of the logs in a list."""

    order = 20

    def __init__(self, history: dict[str, list[float]] | None = None) -> None:
        self.history = {} if history is None else history

    def on_step_end(self, engine: Any, logs: Logs) -> None:
        for name, value in numbers_in(logs).items():
            self.history.setdefault(name, []).append(value)

    on_epoch_end = on_step_end

    def state_dict(self) -> dict[str, Any]:
        return self.history

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = {name: list(values) for name, values in state.items()}


class ProgressBar(Callback):
    """On rank 0. On a terminal it redraws one line; elsewhere it writes one every ten seconds and after each epoch."""

    order = 10

    def __init__(self, file: TextIO | None = None) -> None:
        self._file, self._last, self._is_open = file, -float("inf"), False

    def on_fit_begin(self, engine: Any) -> None:
        self._began, self._first = time.monotonic(), engine.step

    def on_step_end(self, engine: Any, logs: Logs) -> None:
        if time.monotonic() - self._last >= _SECONDS_BETWEEN_LINES[self._stream.isatty()]:
            self._draw(engine, engine.epoch + 1, logs, stays=False)

    def on_epoch_end(self, engine: Any, logs: Logs) -> None:
        self._draw(engine, engine.epoch, logs, stays=True)

    def close(self) -> None:
        if self._is_open:
            print(file=self._stream, flush=True)
            self._is_open = False

    @property
    def _stream(self) -> TextIO:
        return self._file or sys.stderr

    def _draw(self, engine: Any, epoch: int, logs: Logs, stays: bool) -> None:
        self._last, total = time.monotonic(), engine.total_steps
        if engine.mesh.rank:
            return
        bar = f"/{total} [{'#' * min(_BAR_WIDTH * engine.step // total, _BAR_WIDTH):{_BAR_WIDTH}}]" if total else ""
        seconds = (self._last - self._began) / max(engine.step - self._first, 1)
        numbers = "".join(f"  {repr(name).strip(_QUOTES)} {value:.4g}" for name, value in numbers_in(logs).items())
        line = f"epoch {epoch}  step {engine.step}{bar}  {seconds:.3g} s/step{numbers}"
        is_terminal = self._stream.isatty()
        self._is_open = is_terminal and not stays
        text = f"\r{line}\x1b[K" if is_terminal else line
        print(text, end="" if self._is_open else "\n", file=self._stream, flush=True)


class Profiler(Callback):
    """After `skip` steps, which compile, it profiles `steps` of them. Each process writes `folder/rank-N.json`."""

    order = -20

    def __init__(self, folder: str | os.PathLike[str], skip: int = 2, steps: int = 3, **options: Any) -> None:
        """The options are those of `torch.profiler.profile`."""
        check_count("skip", skip, least=0)
        check_count("steps", steps)
        self._folder, self._skip, self._steps, self._options = Path(folder).expanduser(), skip, steps, options
        self._profile: torch.profiler.profile | None = None

    def on_fit_begin(self, engine: Any) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._first, self._path = engine.step + self._skip, self._folder / f"rank-{engine.mesh.rank}.json"

    def on_step_begin(self, engine: Any) -> None:
        if engine.step == self._first:
            self._profile = torch.profiler.profile(**self._options)
            self._profile.start()

    def on_step_end(self, engine: Any, logs: Logs) -> None:
        if engine.step == self._first + self._steps:
            self.close()

    def close(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            profile.export_chrome_trace(str(self._path))


class TensorBoard(Callback):
    """Rank 0 writes numbers as curves, and other fetched tensors as histograms, every so many steps."""

    order = 10

    def __init__(self, folder: str | os.PathLike[str], every: int = 1) -> None:
        check_count("every", every)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise Error("the TensorBoard callback needs the package tensorboard: pip install tensorboard") from error
        self._open, self._folder, self._every = SummaryWriter, Path(folder).expanduser(), every
        self._writer: Any = None

    def on_fit_begin(self, engine: Any) -> None:
        if engine.mesh.rank == 0:
            # A run that was killed may have logged steps beyond its last checkpoint.
            self._writer = self._open(str(self._folder), purge_step=engine.step + 1 if engine.step else None)

    def on_step_end(self, engine: Any, logs: Logs) -> None:
        if engine.step % self._every == 0:
            self.on_epoch_end(engine, logs)

    def on_epoch_end(self, engine: Any, logs: Logs) -> None:
        for name, value in logs.items() if self._writer is not None else ():
            if isinstance(value, float):
                self._writer.add_scalar(name, value, engine.step)
            elif isinstance(value, torch.Tensor) and (finite := value[value.isfinite()]).numel():
                self._writer.add_histogram(name, finite.float(), engine.step)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
