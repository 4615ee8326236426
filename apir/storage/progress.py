"""How far a long load or save has come, on the standard error of rank 0."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from apir.launchers import launched

QUIET_SECONDS = 5.0
"""What takes less shows nothing."""
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_REDRAWS = 10.0, 0.5


class Progress:
    def __init__(self, doing: str, total: int | None) -> None:
        self._doing, self._total, self._done = doing, total, 0
        self._began = time.monotonic()
        self._next, self._is_shown = self._began + QUIET_SECONDS, False
        self._is_silent = sys.stderr is None or bool((launched() or (0, 1))[0])
        # A background save would draw over the loop's own line.
        is_main = threading.current_thread() is threading.main_thread()
        self._redraws = not self._is_silent and is_main and sys.stderr.isatty()

    def advance(self, count: int) -> None:
        """By so many bytes."""
        self._done += count
        if not self._is_silent and (now := time.monotonic()) >= self._next:
            self._next = now + (_SECONDS_BETWEEN_REDRAWS if self._redraws else _SECONDS_BETWEEN_LINES)
            self._show("" if self._redraws else "\n")

    def close(self) -> None:
        if self._is_shown:
            self._show("\n")

    def _show(self, end: str) -> None:
        self._is_shown, amount = True, f"{self._done / 2**20:,.0f}"
        amount += f" of {self._total / 2**20:,.0f} MiB ({self._done / self._total:.0%})" if self._total else " MiB"
        line = f"apir: {self._doing}: {amount} on rank 0, {time.monotonic() - self._began:.0f} s"
        # A closed pipe must not cost the checkpoint.
        with contextlib.suppress(OSError, ValueError):
            print(f"\r{line}" if self._redraws else line, end=end, file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing_progress(doing: str, total: int | None = None) -> Iterator[Progress]:
    with contextlib.closing(Progress(doing, total)) as progress:
        yield progress
