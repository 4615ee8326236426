"""apir's own connections between processes, apart from the user's process groups, and recovery from failures."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from apir.comm.handshake import user_line
from apir.comm.shared_memory import SharedMemory
from apir.comm.store import FailureNote, attempt_of, follow_notes, leave_note
from apir.comm.torch_internals import with_timeout
from apir.comm.transport import FIRST_FREE_CHANNEL, Group, Work
from apir.errors import Error

# Each wait brings its world's timeout, so a backend's own must not strike first.
NO_TIMEOUT = timedelta(days=365)
HANDSHAKES = "handshakes"
_LONGEST_NOTE = 500
# A pool ends with its process group: it holds the store, whose old keys would mislead the next group.
_pools: weakref.WeakKeyDictionary[dist.ProcessGroup, ConnectionPool] = weakref.WeakKeyDictionary()


class Connection:
    """A gloo or NCCL backend among `members`, who all create it together. No other rank takes part."""

    def __init__(self, store: dist.Store, members: Group, rank: int, device_type: str, timeout: timedelta) -> None:
        self._members, self._place, self._is_gloo = members, members.index(rank), device_type == "cpu"
        self.backend: Any
        if self._is_gloo:
            with _new_threads_do_not_preempt():
                self.backend = dist.ProcessGroupGloo(store, self._place, len(members), timeout)
        else:
            options = with_timeout(dist.ProcessGroupNCCL.Options(), NO_TIMEOUT)
            self.backend = dist.ProcessGroupNCCL(store, self._place, len(members), options)

    def close(self) -> None:
        """Make the other members' waits for this rank fail at once."""
        if not self._is_gloo:
            self.backend.abort()
            return
        # Gloo has no call for this, but closes all its sockets when a wait times out. Any peer that is still there
        # will do; after that the other tries fail at once.
        for place in range(len(self._members)):
            if place != self._place:
                with contextlib.suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    self.backend.recv([nothing], place, FIRST_FREE_CHANNEL).wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Threads started in here inherit Linux's batch policy: they get their fair share, but wait their turn for it.

    Gloo's socket thread spins while a sender holds its lock. If it wakes on the sender's core and preempts it, it
    spins for a whole time slice, and an exchange takes 3 ms in place of 0.2 ms.
    """
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class ConnectionPool:
    """What all worlds of a process share while one process group lasts: connections, open work and failures.

    If a program raised, messages may be left half-way. The pool is *interrupted*: it closes all connections but
    the one for handshakes, and the next handshake opens new ones. If a rank died or stalled, it is *broken* for good.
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
        self._open: dict[Work, Any] = {}
        # Under torchrun, the store and its keys outlive both process groups and restarts.
        attempt = f"apir/{attempt_of(store)}"
        self._root = dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/sessions/{rank}', 1)}", store)
        self._restarts = 0
        self._lock, self._last_to_shake_hands = threading.RLock(), threading.get_ident()

    @contextlib.contextmanager
    def turn(self, is_handshake: bool) -> Iterator[None]:
        """One thread communicates at a time, and only about what the ranks have last agreed on."""
        with self._lock:
            if is_handshake:
                self._last_to_shake_hands = threading.get_ident()
            elif self._last_to_shake_hands != threading.get_ident():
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
        if failure := self._breakdown or (purpose != HANDSHAKES and self.interruption):
            raise Error(f"{what} cannot run, because communication failed earlier: {failure}")
        key = purpose, members, device_type
        if key not in self._connections:
            name = f"{purpose}/{device_type}/{'all' if members == self.everyone else members}"
            store, began = dist.PrefixStore(name, self._store), time.monotonic()
            try:
                self._connections[key] = Connection(store, members, self.rank, device_type, timedelta(seconds=timeout))
            except RuntimeError as error:
                self._fail(Work(what, tuple(peer for peer in members if peer != self.rank)), began, timeout, error)
        return self._connections[key]

    def start(self, request: Work, timeout: float, operation: Callable[..., Any], *arguments: object) -> Work:
        try:
            self._open[request] = operation(*arguments)
        except RuntimeError as error:
            self._fail(request, time.monotonic(), timeout, error)
        return request

    def wait(self, request: Work, timeout: float) -> None:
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
            leave_note(self._store, self.rank, FailureNote(self.interruption, ()))
            self._close(keep=HANDSHAKES)

    def restart(self) -> None:
        """All ranks do this together, once they know that one of them was interrupted."""
        self._close(keep=HANDSHAKES)
        self.interruption = None
        self._restarts += 1

    def abandon(self, reason: str) -> None:
        self._breakdown = self._breakdown or reason
        self._close()

    def _fail(self, request: Work, began: float, timeout: float, error: RuntimeError) -> NoReturn:
        peers = f"rank {request.peers[0]}" if len(request.peers) == 1 else f"one of the ranks {request.peers}"
        if time.monotonic() - began >= 0.99 * timeout:
            text = f"rank {self.rank} timed out after {timeout:g} s waiting for {peers} in {request.what}"
        else:
            text = f"rank {self.rank} lost its connection to {peers} in {request.what} (timeout {timeout:g} s)"
        leave_note(self._store, self.rank, FailureNote(text, request.peers))
        notes = follow_notes(self._store, self.rank, request.peers)
        text = "; before that, ".join([text, *(note.text for note in notes)])
        if notes and not notes[-1].peers and not isinstance(request, HandshakeRequest):
            self.interruption = text
            self._close(keep=HANDSHAKES)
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


class HandshakeRequest(Work):
    """A message on the connection for handshakes, without which there is no way back from a failure."""


def current_pool() -> ConnectionPool:
    group = dist.group.WORLD
    if group is None:
        raise Error("the process group was destroyed; call torch.distributed.init_process_group again")
    if (pool := _pools.get(group)) is None:
        pool = _pools[group] = ConnectionPool(group.get_group_store(), group.rank(), group.size())
    return pool


def close_pools() -> None:
    _pools.clear()
