"""Calls that reach outside Python's own objects, so that a trace cannot undo them."""

from __future__ import annotations

import bdb
import io
import multiprocessing.queues
import queue
import socket
from types import CodeType, FrameType
from typing import Any

import torch

_SENDS = ("write", "writelines", "writerow", "writerows", "send", "sendall", "sendto", "put", "put_nowait")
_CHANNELS = (io.IOBase, socket.socket, queue.SimpleQueue)
_SENDING_CODE = [
    each.__code__ for each in (queue.Queue.put, multiprocessing.queues.Queue.put, torch.save, bdb.Bdb.set_trace)
]
_SYSTEM = ("posix", "nt", "io", "_io", "_socket", "_posixsubprocess", "_signal", "_sqlite3")
_ONLY_ASK = ("fspath", "stat", "lstat", "getcwd", "getpid", "urandom")


def code_sends(code: CodeType) -> bool:
    return code.co_name in ("put", "save", "set_trace") and code in _SENDING_CODE


def builtin_sends(function: Any, frame: FrameType | None) -> bool:
    """Whether it prints, or writes to a file, socket or queue. Logging and warnings do not count."""
    name = function.__name__
    if name != "print" and not (name in _SENDS and (isinstance(function.__self__, _CHANNELS) or "row" in name)):
        return False
    while frame is not None and frame.f_globals.get("__name__") not in ("logging", "warnings", "_py_warnings"):
        frame = frame.f_back
    return frame is None


def builtin_may_act(function: Any) -> bool:
    """Whether it is unsafe to call with made-up values, or on a path that the real call may not take."""
    module = function.__module__ or type(function.__self__).__module__
    return function.__name__ in ("input", "breakpoint") or (module in _SYSTEM and function.__name__ not in _ONLY_ASK)
