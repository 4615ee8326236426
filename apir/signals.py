"""Keeping signal handlers out of work that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Python's handlers run when the body is over. A second Ctrl-C is let through, in case the body hangs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {int(each): handler for each in signal.valid_signals() if callable(handler := signal.getsignal(each))}
    held: dict[int, FrameType | None] = {}
    is_over = False

    def hold(number: int, frame: FrameType | None) -> None:
        if is_over or (number == signal.SIGINT and number in held):
            held.pop(number, None)
            handlers[number](number, frame)
        else:
            held[number] = frame

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)
        # Each handler runs, even if the one before it raises.
        with contextlib.ExitStack() as stack:
            for number, frame in reversed(held.items()):
                stack.callback(handlers[number], number, frame)
