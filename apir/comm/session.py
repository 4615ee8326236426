"""What all worlds of a process share while one process group lasts: connections, open requests and failures."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from apir.comm.attempt import attempt_of
from apir.comm.blame import Note, follow_notes, leave_note
from apir.comm.connection import Connection
from apir.comm.meeting import user_line
from apir.comm.shared_memory import SharedMemory
from apir.comm.transport import Group, Request
from apir.errors import Error

MEETINGS = "meetings"
_LONGEST_NOTE = 500


class Session:
    """A failure has one of two outcomes.

    If a program raised, messages may be left half-way. The session is *interrupted*: it closes all connections but
    the one for meetings, and the next meeting opens new ones. If a rank died or stalled, it is *broken* for good.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.everyone = rank, tuple(range(size))
        self.interruption: str | None = None
        self.prepared: set[object] = set()
        """The worlds whose connections are open."""
        self.shared: dict[Group, SharedMemory | None] = {}
        """None for a group that cannot share memory."""
        self._breakdown: str | None = None
        self._connections: dict[tuple[str, Group, str], Connection] = {}
        # Gloo loses a message whose handle is dropped, so handles are kept here until they are waited for.
        self._open: dict[Request, Any] = {}
        # Under torchrun, the store and its keys outlive both process groups and restarts.
        attempt = f"apir/{attempt_of(store)}"
        self._root = dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/sessions/{rank}', 1)}", store)
        self._restarts = 0
        self._lock, self._last_to_meet = threading.RLock(), threading.get_ident()

    @contextmanager
    def turn(self, is_meeting: bool) -> Iterator[None]:
        """One thread communicates at a time, and only about what the ranks have last agreed on."""
        with self._lock:
            if is_meeting:
                self._last_to_meet = threading.get_ident()
            elif self._last_to_meet != threading.get_ident():
                error = Error(
                    f"at {user_line()}, two threads of rank {self.rank} communicate at once, so the ranks cannot tell "
                    "which belong together. Let the threads take turns, in the same order on every rank"
                )
                self.interrupt(error)
                raise error
            yield

    @property
    def _store(self) -> dist.Store:
        return dist.PrefixStore(str(self._restarts), self._root)

    def connection(self, purpose: str, members: Group, device_type: str, what: str, timeout: float) -> Connection:
        """The first use waits for the other members."""
        if failure := self._breakdown or (purpose != MEETINGS and self.interruption):
            raise Error(f"{what} cannot run, because communication failed earlier: {failure}")
        key = purpose, members, device_type
        if key not in self._connections:
            name = f"{purpose}/{device_type}/{'all' if members == self.everyone else members}"
            store, began = dist.PrefixStore(name, self._store), time.monotonic()
            try:
                self._connections[key] = Connection(store, members, self.rank, device_type, timedelta(seconds=timeout))
            except RuntimeError as error:
                self._fail(Request(what, tuple(peer for peer in members if peer != self.rank)), began, timeout, error)
        return self._connections[key]

    def start(self, request: Request, timeout: float, operation: Callable[..., Any], *arguments: object) -> Request:
        try:
            self._open[request] = operation(*arguments)
        except RuntimeError as error:
            self._fail(request, time.monotonic(), timeout, error)
        return request

    def wait(self, request: Request, timeout: float) -> None:
        if request not in self._open:
            raise Error(f"{request.what} was abandoned when communication failed")
        began = time.monotonic()
        try:
            self._open[request].wait(timedelta(seconds=timeout))
        except RuntimeError as error:
            self._fail(request, began, timeout, error)
        request.done = True
        del self._open[request]

    def wait_for_all(self, timeout: float) -> None:
        for request in list(self._open):
            self.wait(request, timeout)

    def interrupt(self, error: BaseException) -> None:
        """This rank's program raised: release the ranks that wait for it."""
        if len(self.everyone) > 1 and not (self._breakdown or self.interruption):
            self.interruption = f"rank {self.rank} raised {type(error).__name__}: {error}"[:_LONGEST_NOTE]
            leave_note(self._store, self.rank, Note(self.interruption, ()))
            self._close(keep=MEETINGS)

    def restart(self) -> None:
        """All ranks do this together, once they know that one of them was interrupted."""
        self._close(keep=MEETINGS)
        self.interruption = None
        self._restarts += 1

    def abandon(self, reason: str) -> None:
        self._breakdown = self._breakdown or reason
        self._close()

    def _fail(self, request: Request, began: float, timeout: float, error: RuntimeError) -> NoReturn:
        peers = f"rank {request.peers[0]}" if len(request.peers) == 1 else f"one of the ranks {request.peers}"
        if time.monotonic() - began >= 0.99 * timeout:
            text = f"rank {self.rank} timed out after {timeout:g} s waiting for {peers} in {request.what}"
        else:
            text = f"rank {self.rank} lost its connection to {peers} in {request.what} (timeout {timeout:g} s)"
        leave_note(self._store, self.rank, Note(text, request.peers))
        notes = follow_notes(self._store, self.rank, request.peers)
        text = "; before that, ".join([text, *(note.text for note in notes)])
        if notes and not notes[-1].peers and not isinstance(request, MeetingRequest):
            self.interruption = text
            self._close(keep=MEETINGS)
            raise Error(text) from error
        self.abandon(text)
        raise Error(
            f"{text}. The rank that was waited for has died, has stalled, or waits for yet another: see its output. "
            "If it is only slow, raise the option timeout="
        ) from error

    def _close(self, keep: str | None = None) -> None:
        for key in [key for key in self._connections if key[0] != keep]:
            self._connections[key].close()
            del self._connections[key]
        for memory in filter(None, self.shared.values()):
            memory.close()
        self.shared.clear()
        self._open.clear()
        self.prepared.clear()


class MeetingRequest(Request):
    """A message on the connection for meetings, without which there is no way back from a failure."""


# A session ends with its process group: it holds the store, whose old keys would mislead the next group.
_sessions: weakref.WeakKeyDictionary[dist.ProcessGroup, Session] = weakref.WeakKeyDictionary()


def current_session() -> Session:
    group = dist.group.WORLD
    if group is None:
        raise Error("the process group was destroyed; call torch.distributed.init_process_group again")
    if (session := _sessions.get(group)) is None:
        session = _sessions[group] = Session(group.get_group_store(), group.rank(), group.size())
    return session


def end_sessions() -> None:
    _sessions.clear()
