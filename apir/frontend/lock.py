"""The one lock that threads take turns by. All models share PyTorch's caches and the ranks' connections."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from apir.dialect.torch_internals import MODES

LOCK: Any = threading.Condition(MODES)
"""Held to trace, to compile and to run a program. A thread may take it again."""
_running_python: dict[int, int] = {}
"""By the `id` of a model, the thread that runs its Python."""
os.register_at_fork(after_in_child=LOCK._at_fork_reinit)
os.register_at_fork(after_in_child=_running_python.clear)


@contextlib.contextmanager
def turn_at(model: object) -> Iterator[None]:
    with LOCK:
        if id(model) in _running_python:
            LOCK.wait_for(lambda: _running_python.get(id(model)) in (None, threading.get_ident()))
        yield


@contextlib.contextmanager
def other_models_admitted(model: object) -> Iterator[None]:
    """Within `turn_at`, while the model's own Python runs: that may wait for a thread that calls another model."""
    _running_python[id(model)] = threading.get_ident()
    LOCK.release()
    try:
        yield
    finally:
        LOCK.acquire()
        _running_python.pop(id(model), None)
        LOCK.notify_all()
