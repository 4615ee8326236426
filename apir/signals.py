"""Keeping signal handlers out of work that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_holding: list[tuple[dict[int, Any], dict[int, FrameType | None]]] = []
"""While signals are held: their own handlers, and those that have come."""


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Python's handlers run when the body is over. A second Ctrl-C is let through, in case the body hangs."""
    if threading.current_thread() is not threading.main_thread() or _holding:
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
        _holding.append((handlers, held))
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        is_over = True
        _holding.clear()
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)
        # Each handler runs, even if the one before it raises.
        with contextlib.ExitStack() as stack:
            for number, frame in reversed(held.items()):
                stack.callback(handlers[number], number, frame)


def raise_if_interrupted() -> None:
    """Long work calls this wherever it can unwind, so that Ctrl-C need not wait for its end."""
    for handlers, held in _holding:
        is_waiting = signal.SIGINT in held and handlers[signal.SIGINT] is signal.default_int_handler
        if is_waiting and threading.current_thread() is threading.main_thread():
            del held[signal.SIGINT]
            raise KeyboardInterrupt
