"""Ending the process with a status that says it has failed, which an `atexit` function cannot do by raising."""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from functools import cache

_LAST = -1000


@cache
def check_at_exit(has_failed: Callable[[], bool], process: int) -> None:
    """The status is 1 if `has_failed()`. Other exit handlers still run, and open files are flushed."""

    def check(is_last: bool) -> None:
        if os.getpid() != process or not has_failed():
            return
        if is_last or sys.platform == "win32":
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
        # The C library calls `_exit(1)` once the interpreter has shut down.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    if multiprocessing.parent_process() is not None and multiprocessing.get_start_method(True) != "spawn":
        # A forked worker leaves by `os._exit`, past `atexit`.
        multiprocessing.util.Finalize(None, check, (True,), exitpriority=_LAST)
    else:
        atexit.register(check, False)
