"""Turning SIGTERM into a request to stop, on which all ranks act at the same step."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from typing import Any

from apir.comm import World


class Termination:
    """A context. Only the main thread can catch signals; in another, this rank just follows the others."""

    def __init__(self, world: World) -> None:
        self._world, self._is_signalled, self._is_answered = world, False, False
        self._previous: Any = None

    def __enter__(self) -> Termination:
        # A handler that was not set from Python could not be put back.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is not None:
            self._previous = signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
            # With an exception on its way, the signal would only keep its traceback from being printed.
            if self._is_signalled and not self._is_answered and kind is None:
                signal.raise_signal(signal.SIGTERM)

    def requested(self) -> bool:
        """Whether any rank has been signalled. Every rank asks at the same points, and gets the same answer."""
        own = int(self._is_signalled)
        meeting = self._world.meet("looking for SIGTERM", fingerprint=own, payload=bytes([own]))
        self._is_answered = self._is_answered or bool(meeting.payload[0] or meeting.differing)
        return self._is_answered

    def _note(self, *details: object) -> None:
        self._is_signalled = True


def outlast_termination() -> None:
    """For a data worker. Launchers signal a rank's whole process group, and a dead worker would fail the last step.

    The worker still ends on a SIGTERM from its own rank.
    """
    if sys.platform != "linux" or (parent := multiprocessing.parent_process()) is None:
        return

    def end_when_the_rank_says() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=end_when_the_rank_says, daemon=True).start()
