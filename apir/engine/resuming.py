"""What an Engine's checkpoints hold, and taking it up again."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from apir.engine.callbacks.base import Callback
from apir.engine.callbacks.control import Checkpoint
from apir.engine.context import Job
from apir.engine.data.loader import Loader
from apir.engine.progress import Progress
from apir.engine.trial import Trial


class Resuming:
    """Callbacks and loaders may be made after a load, so their state waits for them in the progress."""

    def __init__(self, job: Job, trial: Trial, progress: Progress) -> None:
        self._job, self._trial, self._progress = job, trial, progress
        self._callbacks: dict[str, Callback] | None = {}
        """Those of the last `fit`; None from a load until the next."""
        self._folders: set[Path] = set()
        self.own_loader: Loader | None = None
        """That of a hand-written training loop."""

    def state(self) -> dict[str, Any]:
        self._update_progress()
        return self._job.stateful() | {"trial": self._trial, "engine": self._progress}

    def after_load(self) -> None:
        self._callbacks = None
        self._progress.record()
        if self.own_loader is not None:
            self.position(self.own_loader)

    def position(self, loader: Loader) -> None:
        if self._progress.data is not None:
            loader.load_state_dict(self._progress.data)

    def begin_fit(self, callbacks: dict[str, Callback]) -> None:
        """Each folder is looked at once, so that a later `fit` goes on from where this process is."""
        self._update_progress()
        for each in (each for each in callbacks.values() if isinstance(each, Checkpoint)):
            is_new = each.series.folder not in self._folders
            if each.resume and is_new and each.series.load(self.state()) is not None:
                self.after_load()
            self._folders.add(each.series.folder)
        self.take_up(callbacks)
        self.own_loader = None

    def take_up(self, callbacks: dict[str, Callback]) -> bool:
        """Returns whether there has been a load since the last time. The callbacks then get their state from it."""
        was_loaded = self._callbacks is None
        for name, callback in callbacks.items() if was_loaded else ():
            if name in self._progress.callbacks:
                callback.load_state_dict(self._progress.callbacks[name])
        self._callbacks = callbacks
        return was_loaded

    def _update_progress(self) -> None:
        progress = self._progress
        if self._callbacks is not None:
            progress.callbacks = {name: state for name, each in self._callbacks.items() if (state := each.state_dict())}
        if self.own_loader is not None:
            progress.data, progress.epoch = self.own_loader.state_dict(), self.own_loader.epoch
