"""The overlay of `redirect`, for a trial in the user's own process.

Only the trial's thread is redirected, and the threads that it starts or gives work.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import io
import logging
import os
import queue
import stat
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NoReturn

import torch

from apir.errors import Error
from apir.tune.sandbox.redirect import HANDLERS, Handler, Overlay, rebind, redirected, redirections, replacing

SECONDS_TO_FINISH, SECONDS_FOR_DAEMONS, SECONDS_TO_BE_TAKEN = 60.0, 5.0, 1.0
_OWN_FILES = (
    "torch._inductor.", "torch.utils.cpp_extension.", "triton.", "apir.formats.cache_folder.", "platform.", "ctypes.",
    "multiprocessing.util.",
)  # fmt: skip
"""Compilers and the like. They keep caches, and start programs that must find those."""
_thread, _lock, _undo = threading.local(), threading.Lock(), contextlib.ExitStack()
_running: list[_TrialOverlay] = []


class _TrialOverlay(Overlay):
    def __init__(self, folder: str) -> None:
        upper, self.temporary = os.path.join(folder, "upper"), os.path.join(folder, "tmp")
        for each in (upper, self.temporary):
            os.makedirs(each, exist_ok=True)
        super().__init__(upper, ["/dev", "/proc", "/sys", self.temporary])
        self.threads: list[threading.Thread] = []
        self.futures: list[Future[Any]] = []
        self.queued: list[Any] = []
        self.consumers: set[int] = set()
        """Threads from before that have taken one of the `queued` items, and work for the trial until their next."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        earlier, _thread.trial = getattr(_thread, "trial", None), self
        try:
            return function(*args, **kwargs)
        finally:
            _thread.trial = earlier

    def finish(self) -> None:
        """A save in the background would otherwise end up in the user's files."""
        start = time.monotonic()
        wait(self.futures, SECONDS_TO_FINISH)
        for thread in self.threads:
            thread.join(start + (SECONDS_FOR_DAEMONS if thread.daemon else SECONDS_TO_FINISH) - time.monotonic())
        while time.monotonic() < start + (SECONDS_TO_FINISH if self.consumers else SECONDS_TO_BE_TAKEN):
            if not self.queued and not any(map(_is_busy, list(self.consumers))):
                break
            time.sleep(0.01)


@contextlib.contextmanager
def writes_set_aside(folder: str) -> Iterator[None]:
    """Inside, files can be written and read back, but only `folder` changes. Processes may share it."""
    if sys.platform == "win32":
        raise Error("a search needs Linux or macOS, to keep its trials from changing your files")
    trial = _TrialOverlay(os.path.realpath(folder))
    try:
        with _lock:
            _running.append(trial)
            if len(_running) == 1:
                _patch()
        _thread.trial = trial
        yield
    finally:
        _thread.trial = None
        try:
            trial.finish()
        finally:
            with _lock:
                _running.remove(trial)
                if not _running:
                    _undo.close()


def _current_trial() -> _TrialOverlay | None:
    if (trial := getattr(_thread, "trial", None)) not in _running:
        return None
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_stack(sys._getframe()))
    return None if any(each.startswith(_OWN_FILES) for each in modules) else trial


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), os.path.dirname(__file__), "<frozen")
    stack = traceback.extract_stack()
    line = next((each for each in reversed(stack) if not each.filename.startswith(libraries)), stack[-1])
    raise Error(
        f"{line.filename}:{line.lineno} starts a program, which could change your files in a trial of engine.tune; "
        "move that to a callback, or use apir-tune search"
    )


def _start(trial: _TrialOverlay, real: Any, thread: threading.Thread) -> None:
    thread.run = functools.partial(trial.call, thread.run)  # type: ignore[method-assign]
    real(thread)
    trial.threads.append(thread)


def _submit(trial: _TrialOverlay, real: Any, pool: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Future[Any]:
    trial.futures.append(future := real(pool, trial.call, *args, **kwargs))
    return future


def _put(trial: _TrialOverlay, real: Any, into: queue.Queue[Any], item: Any) -> None:
    trial.queued.append(item)
    real(into, item)


def _taking(real: Any) -> Any:
    def get(source: queue.Queue[Any]) -> Any:
        item, thread = real(source), threading.get_ident()
        for trial in list(_running):
            if thread in trial.consumers:
                trial.consumers.remove(thread)
                _thread.trial = None
            if indices := [index for index, each in enumerate(trial.queued) if each is item]:
                if getattr(_thread, "trial", None) not in _running:
                    trial.consumers.add(thread)
                    _thread.trial = trial
                del trial.queued[indices[0]]
        return item

    return get


def _is_busy(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    codes = [each.f_code for each, _ in traceback.walk_stack(frame)] if frame else []
    return bool(codes) and codes[1:2] != [queue.Queue.get.__code__]


def _handle(trial: _TrialOverlay, real: Any, handler: logging.Handler, record: logging.LogRecord) -> Any:
    """A file's handler may open or rotate it, and would go on writing to the trial's copy."""
    return False if isinstance(handler, logging.FileHandler) else real(handler, record)


def _seek(file: Any, positions: dict[Any, int], trial: _TrialOverlay, real: Any, *args: Any) -> Any:
    positions.setdefault(file, file.tell())
    return real(*args)


def _seek_back(positions: dict[Any, int]) -> None:
    for file, position in positions.items():
        if not file.closed:
            file.seek(position)


def _open_for_writing() -> list[Any]:
    """The user's files, such as logs. Not the buffers under them, which hold what other threads have written."""
    kinds = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO}
    found = {}
    for each in (each for each in gc.get_objects() if type(each) in kinds):
        with contextlib.suppress(OSError, ValueError):
            status, is_output = os.fstat(each.fileno()), each.fileno() <= 2 or each in (sys.stdout, sys.stderr)
            if each.writable() and stat.S_ISREG(status.st_mode) and status.st_nlink and not is_output:
                found[id(each)] = each
    inner = {id(getattr(each, name, None)) for each in found.values() for name in ("buffer", "raw")}
    return [each for key, each in found.items() if key not in inner and "write" not in vars(each)]


def _patch() -> None:
    more: dict[str, dict[str, Handler]] = {
        "tempfile": {"gettempdir": lambda trial, real: trial.temporary},
        "os": dict.fromkeys(("system", "posix_spawn", "posix_spawnp"), _refuse),
        # Code that took `torch.save` earlier still goes through this.
        "torch.serialization": {"_open_zipfile_writer": replacing(0, "name_or_buffer")},
        "multiprocessing.spawn": {"get_preparation_data": _refuse},
    }
    pairs = []
    for name, handlers in (*HANDLERS.items(), *more.items()):
        # A library may first be imported in the middle of the trial.
        with contextlib.suppress(ImportError):
            pairs += redirections(importlib.import_module(name), handlers, _current_trial)
    _undo.callback(rebind, {id(new): real for real, new in pairs})
    rebind({id(real): new for real, new in pairs})
    methods = (
        (subprocess.Popen, "__init__", _refuse),
        (threading.Thread, "start", _start),
        (ThreadPoolExecutor, "submit", _submit),
        (torch.jit.RecursiveScriptModule, "save", HANDLERS["torch.jit"]["save"]),
        (torch.jit.ScriptModule, "save", HANDLERS["torch.jit"]["save"]),
        (logging.Handler, "handle", _handle),
        (queue.Queue, "_put", _put),
    )
    for owner, name, handler in methods:
        _undo.callback(setattr, owner, name, real := getattr(owner, name))
        setattr(owner, name, redirected(real, handler, _current_trial))
    _undo.callback(setattr, queue.Queue, "_get", real := queue.Queue._get)
    queue.Queue._get = _taking(real)  # type: ignore[method-assign]
    positions: dict[Any, int] = {}
    _undo.callback(_seek_back, positions)
    for file in _open_for_writing():
        of_file: dict[str, Handler] = {
            "write": lambda trial, real, data: len(data),
            "truncate": lambda trial, real, size=None: size or 0,
            "seek": functools.partial(_seek, file, positions),
        }
        for name, each in of_file.items():
            _undo.callback(vars(file).pop, name, None)
            setattr(file, name, redirected(getattr(file, name), each, _current_trial))
