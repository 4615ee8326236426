"""Ending a run on all ranks together: on an exception in one, or on SIGTERM.

The runtime spreads what is raised inside a compiled call. This does it for the rest of a job, such as the dataset or a
callback, and gives the other ranks the traceback.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import secrets
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from apir import comm
from apir.comm.connections import current_pool
from apir.comm.store import FailureNote, follow_notes, leave_note
from apir.errors import Error

PATIENCE_SECONDS = 15.0
"""How long a rank that has raised waits for the others. After that it goes alone, and they lose their connections."""
_LONGEST_TRACEBACK = 20_000

_is_inside = ContextVar("apir.failing_together", default=False)


@contextlib.contextmanager
def failing_together(world: comm.World) -> Iterator[None]:
    """If the body raises on one rank, the others raise `apir.Error` with its traceback. Later calls still work."""
    if world.is_embedded or world.mesh.size == 1 or _is_inside.get():
        yield
        return
    token = world.handshake("the start of a run", payload=secrets.token_bytes(8)).payload
    assert dist.group.WORLD is not None
    session, notes = current_pool(), dist.PrefixStore(f"apir/{token.hex()}", dist.group.WORLD.get_group_store())
    outside = _is_inside.set(True)
    try:
        yield
        world.handshake("the end of a run")
    except Exception as error:
        is_cause = not _comes_from_communication(error)
        if is_cause:
            text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
            leave_note(notes, session.rank, FailureNote(f"rank {session.rank} failed:\n{text.rstrip()}", ()))
        # This releases the ranks that wait for a message, and the handshake those that wait in another one.
        session.interrupt(error)
        with contextlib.suppress(Error):
            comm.world_for(world.mesh, PATIENCE_SECONDS, torch.device("cpu")).handshake("giving up a run")
        if is_cause or not (found := follow_notes(notes, session.rank, session.everyone)):
            raise
        raise Error(found[0].text) from None
    finally:
        _is_inside.reset(outside)


def _comes_from_communication(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, Error) and str(frame.f_globals.get("__name__")).startswith(f"{comm.__name__}.")


class Termination:
    """A context that turns SIGTERM into a request to stop, on which all ranks act at the same step.

    Only the main thread can catch signals; in another, this rank just follows the others.
    """

    def __init__(self, world: comm.World) -> None:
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
        answer = self._world.handshake("looking for SIGTERM", fingerprint=own, payload=bytes([own]))
        self._is_answered = self._is_answered or bool(answer.payload[0] or answer.differing)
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
