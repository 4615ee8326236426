"""How far training has come: what an Engine's checkpoints hold, and state from it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from apir.engine.callbacks import Callback, Checkpoint
from apir.engine.context import Job
from apir.engine.data.loader import Loader
from apir.engine.readings import Reading, read
from apir.engine.trial import Trial
from apir.formats.values import check_version
from apir.storage.paths import AnyPath

VERSION = 1


@dataclass
class Progress:
    seed: int
    epoch: int = 0
    step: int = 0
    """Both count what is complete."""
    history: dict[str, list[float | Reading]] = field(default_factory=dict)
    this_epoch: list[tuple[dict[str, float | Reading], int]] = field(default_factory=list)
    """The numbers and the samples of each of its steps."""
    data: dict[str, Any] | None = None
    """The state of the loader."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    unrecorded: dict[str, float | Reading] | None = None
    """The last numbers, while callbacks may still add to them. One of those may save."""

    def record(self) -> None:
        for name, value in (self.unrecorded or {}).items():
            self.history.setdefault(name, []).append(value)
        self.unrecorded = None

    def state_dict(self) -> dict[str, Any]:
        self.history = {name: list(map(read, values)) for name, values in self.history.items()}
        for numbers in (self.unrecorded or {}, *(numbers for numbers, _ in self.this_epoch)):
            numbers.update({name: read(value) for name, value in numbers.items()})
        return {"version": VERSION, **vars(self)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state.get("version"), VERSION, "the Engine's state")
        state = {"unrecorded": None} | state
        vars(self).update({each.name: state[each.name] for each in fields(self)})


class EngineState:
    """Callbacks and loaders may be made after a load, so their state waits for them in the progress."""

    def __init__(self, job: Job, trial: Trial, progress: Progress) -> None:
        self._job, self._trial, self._progress = job, trial, progress
        self._callbacks: dict[str, Callback] | None = {}
        """Those of the last `fit`; None from a load until the next."""
        self._folders: set[AnyPath] = set()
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
        self.restore_callbacks(callbacks)
        self.own_loader = None

    def restore_callbacks(self, callbacks: dict[str, Callback]) -> bool:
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
