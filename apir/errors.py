"""The errors that apir raises on purpose, and its warnings."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_RECORDED: ContextVar[list[str | Warning] | None] = ContextVar("recorded_warnings", default=None)
_IS_SILENCED = ContextVar("silenced_warnings", default=False)


class Error(Exception):
    """Base of every error that apir raises on purpose."""


class RuleMistake(Error):
    """A sharding rule does not fit a call. Running in eager fallback would not get round it."""


class LimitError(Error):
    """The input is right, but asks for more than apir will do."""


class CheckError(Error):
    """A pass changed a result, or a sharding rule disagrees with its op."""


def warn(message: str | Warning) -> None:
    """Warn at the user's own line, so that Python's filters show it once for that line."""
    if (recorded := _RECORDED.get()) is not None:
        recorded.append(message)
    if _IS_SILENCED.get():
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("apir", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def recorded_warnings() -> Iterator[list[str | Warning]]:
    """The warnings given inside, whether or not Python's filters show them."""
    recorded: list[str | Warning] = []
    token = _RECORDED.set(recorded)
    try:
        yield recorded
    finally:
        _RECORDED.reset(token)


@contextmanager
def silenced_warnings() -> Iterator[None]:
    """apir gives no warning on this thread. `warnings.catch_warnings` would silence the other threads too."""
    token = _IS_SILENCED.set(True)
    try:
        yield
    finally:
        _IS_SILENCED.reset(token)
