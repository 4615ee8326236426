"""The callbacks that only watch: history, a progress bar, the profiler and TensorBoard."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import torch

from apir.engine.arguments import check_count
from apir.engine.callbacks.base import Callback
from apir.engine.logs import Logs, numbers_in
from apir.errors import Error

if TYPE_CHECKING:
    from apir.engine.engine import Engine

_BAR_WIDTH = 20
_QUOTES = "'\""
_SECONDS_BETWEEN_LINES = {True: 0.1, False: 10.0}


class History(Callback):
    """Collects each number of the logs in a list."""

    order = 20

    def __init__(self, history: dict[str, list[float]] | None = None) -> None:
        self.history = {} if history is None else history

    def on_step_end(self, engine: Engine, logs: Logs) -> None:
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

    def on_fit_begin(self, engine: Engine) -> None:
        self._began, self._first = time.monotonic(), engine.step

    def on_step_end(self, engine: Engine, logs: Logs) -> None:
        if time.monotonic() - self._last >= _SECONDS_BETWEEN_LINES[self._stream.isatty()]:
            self._draw(engine, engine.epoch + 1, logs, stays=False)

    def on_epoch_end(self, engine: Engine, logs: Logs) -> None:
        self._draw(engine, engine.epoch, logs, stays=True)

    def close(self) -> None:
        if self._is_open:
            print(file=self._stream, flush=True)
            self._is_open = False

    @property
    def _stream(self) -> TextIO:
        return self._file or sys.stderr

    def _draw(self, engine: Engine, epoch: int, logs: Logs, stays: bool) -> None:
        self._last, total = time.monotonic(), engine.total_steps
        if engine.mesh.rank:
            return
        bar = f"/{total} [{'#' * min(_BAR_WIDTH * engine.step // total, _BAR_WIDTH):{_BAR_WIDTH}}]" if total else ""
        seconds = (self._last - self._began) / max(engine.step - self._first, 1)
        numbers = "".join(f"  {repr(name).strip(_QUOTES)} {value:.4g}" for name, value in numbers_in(logs).items())
        line, is_terminal = (
            f"epoch {epoch}  step {engine.step}{bar}  {seconds:.3g} s/step{numbers}",
            self._stream.isatty(),
        )
        self._is_open = is_terminal and not stays
        print(
            f"\r{line}\x1b[K" if is_terminal else line, end="" if self._is_open else "\n", file=self._stream, flush=True
        )


class Profiler(Callback):
    """After `skip` steps, which compile, it profiles `steps` of them. Each process writes `folder/rank-N.json`."""

    order = -20

    def __init__(self, folder: str | os.PathLike[str], skip: int = 2, steps: int = 3, **options: Any) -> None:
        """The options are those of `torch.profiler.profile`."""
        check_count("skip", skip, least=0)
        check_count("steps", steps)
        self._folder, self._skip, self._steps, self._options = Path(folder).expanduser(), skip, steps, options
        self._profile: torch.profiler.profile | None = None

    def on_fit_begin(self, engine: Engine) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._first, self._path = engine.step + self._skip, self._folder / f"rank-{engine.mesh.rank}.json"

    def on_step_begin(self, engine: Engine) -> None:
        if engine.step == self._first:
            self._profile = torch.profiler.profile(**self._options)
            self._profile.start()

    def on_step_end(self, engine: Engine, logs: Logs) -> None:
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

    def on_fit_begin(self, engine: Engine) -> None:
        if engine.mesh.rank == 0:
            # A run that was killed may have logged steps beyond its last checkpoint.
            self._writer = self._open(str(self._folder), purge_step=engine.step + 1 if engine.step else None)

    def on_step_end(self, engine: Engine, logs: Logs) -> None:
        if engine.step % self._every == 0:
            self.on_epoch_end(engine, logs)

    def on_epoch_end(self, engine: Engine, logs: Logs) -> None:
        for name, value in logs.items() if self._writer is not None else ():
            if isinstance(value, float):
                self._writer.add_scalar(name, value, engine.step)
            elif isinstance(value, torch.Tensor) and (finite := value[value.isfinite()]).numel():
                self._writer.add_histogram(name, finite.float(), engine.step)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
