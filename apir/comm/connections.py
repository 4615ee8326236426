"""apir's own connections between processes, apart from the user's process groups, and recovery from failures."""

from __future__ import annotations

import contextlib
import os
import reprlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from apir.comm.handshake import user_line
from apir.comm.late_checks import LateChecks
from apir.comm.nccl_groups import NcclGroups
from apir.comm.shared_memory import SharedMemory
from apir.comm.store import FailureNote, attempt_of, follow_notes, leave_note
from apir.comm.torch_internals import lazy_gloo_options
from apir.comm.transport import FIRST_FREE_CHANNEL, Group, Work
from apir.errors import Error

# Each wait brings its world's timeout, so gloo's own must not strike first.
NO_TIMEOUT = timedelta(days=365)
HANDSHAKES = "handshakes"
_LONGEST_NOTE = 500
_ranks = reprlib.Repr()
_ranks.maxtuple = 16
# A pool ends with its process group: it holds the store, whose old keys would mislead the next group.
_pools: weakref.WeakKeyDictionary[dist.ProcessGroup, ConnectionPool] = weakref.WeakKeyDictionary()


class Connection:
    """A gloo backend among `members`, who all create it together. No other rank takes part."""

    def __init__(self, store: dist.Store, members: Group, rank: int, timeout: timedelta, is_lazy: bool) -> None:
        place = members.index(rank)
        self.connected = set() if is_lazy else set(range(len(members))) - {place}
        """The places of the members to which it has a socket."""
        with _new_threads_do_not_preempt():
            options = lazy_gloo_options(timeout) if is_lazy else timeout
            self.backend: Any = dist.ProcessGroupGloo(store, place, len(members), options)

    def close(self) -> None:
        """Make the other members' waits for this rank fail at once."""
        # Gloo has no call for this, but closes all its sockets when a wait times out. Any peer that is still there
        # will do; after that the other tries fail at once.
        for place in self.connected:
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
        self.late_checks = LateChecks()
        self._breakdown: str | None = None
        self._connections: dict[tuple[str, Group | None], Connection] = {}
        self._nccl: NcclGroups | None = None
        # Gloo loses a message whose handle is dropped, so handles are kept here until they are waited for.
        self._open: dict[Work, Any] = {}
        # Under torchrun, the store and its keys outlive both process groups and restarts.
        attempt = f"apir/{attempt_of(store)}"
        self._root = dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/sessions/{rank}', 1)}", store)
        self.roll_calls = dist.PrefixStore("roll calls", self._root)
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

    def connection(self, purpose: str, members: Group, what: str, timeout: float) -> Connection:
        """Of `everyone`, a pair connects at its first message. Other members all connect now, and wait for that."""
        self._refuse_if_failed(purpose, what)
        # Hashing the members of a large job takes longer than sending a message.
        key = purpose, None if members is self.everyone else members
        if key not in self._connections:
            store, began = dist.PrefixStore(f"{purpose}/{key[1] or 'all'}", self._store), time.monotonic()
            try:
                self._connections[key] = Connection(store, members, self.rank, timedelta(seconds=timeout), not key[1])
            except RuntimeError as error:
                self._fail(Work(what, members), began, timeout, error)
        return self._connections[key]

    def open_device(self, device: torch.device, what: str) -> None:
        """All ranks do this together."""
        self._refuse_if_failed("nccl", what)
        if self._nccl is None:
            self._nccl = NcclGroups(dist.PrefixStore("nccl", self._store), len(self.everyone), device)

    def nccl_groups(self, what: str) -> NcclGroups:
        self._refuse_if_failed("nccl", what)
        assert self._nccl is not None
        if self._nccl.is_aborted:
            raise Error(f"{what} cannot run: {self._nccl.cause}")
        return self._nccl

    def _refuse_if_failed(self, purpose: str, what: str) -> None:
        if failure := self._breakdown or (purpose != HANDSHAKES and self.interruption):
            raise Error(f"{what} cannot run, because communication failed earlier: {failure}")

    def post(self, purpose: str, verb: str, x: Tensor, peer: int, channel: int, what: str, timeout: float) -> Work:
        """Start to "send" or "recv" on a connection of all ranks."""
        connection = self.connection(purpose, self.everyone, what, timeout)
        request = (HandshakeRequest if purpose == HANDSHAKES else Work)(what, (peer,))
        self.start(request, timeout, getattr(connection.backend, verb), [x], peer, channel)
        connection.connected.add(peer)
        return request

    def start(self, request: Work, timeout: float, operation: Callable[..., Any], *arguments: object) -> Work:
        began = time.monotonic()
        try:
            self._open[request] = operation(*arguments)
        except RuntimeError as error:
            self._fail(request, began, timeout, error)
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

    def interrupt(self, error: BaseException) -> str | None:
        """This rank's program raised: release the ranks that wait for it.

        If another rank had stopped the device by then, the error may come from garbage, and this returns the cause.
        """
        if len(self.everyone) == 1 or self._breakdown or self.interruption:
            return None
        earlier = self._nccl.cause if self._nccl and self._nccl.is_aborted else None
        self.interruption = earlier or f"rank {self.rank} raised {type(error).__name__}: {error}"[:_LONGEST_NOTE]
        leave_note(self._store, self.rank, FailureNote(self.interruption, ()))
        if self._nccl:
            self._nccl.sound_alarm(self.interruption)
        self._close(keep=HANDSHAKES)
        return earlier

    def restart(self) -> None:
        """All ranks do this together, once they know that one of them was interrupted."""
        self._close(keep=HANDSHAKES)
        self.interruption = None
        self._restarts += 1

    def abandon(self, reason: str) -> None:
        self._breakdown = self._breakdown or reason
        self._close()

    def leave(self, has_failed: bool = False) -> None:
        """The process group is ending. Unless the process has failed already, this raises if an open check has."""
        try:
            if not has_failed:
                self.late_checks.finish()
        finally:
            for held in (self._open, self._connections, self.shared, self.late_checks.open):
                held.clear()
            # The device may have work left that the peers need.
            if self._nccl:
                self._nccl.shut_down(has_failed)

    def _fail(self, request: Work, began: float, timeout: float, error: RuntimeError) -> NoReturn:
        others = tuple(peer for peer in request.peers if peer != self.rank)
        peers = f"rank {others[0]}" if len(others) == 1 else f"one of the ranks {_ranks.repr(others)}"
        if time.monotonic() - began >= 0.99 * timeout:
            text = f"rank {self.rank} timed out after {timeout:g} s waiting for {peers} in {request.what}"
        else:
            text = f"rank {self.rank} lost its connection to {peers} in {request.what} (timeout {timeout:g} s)"
        is_stopped = self._nccl is not None and self._nccl.is_aborted
        if _is_local(request, error) and not is_stopped:
            raise error
        leave_note(self._store, self.rank, FailureNote(text, others))
        if self._nccl and (self._nccl.cause or self._nccl.hear_alarm() is not None):
            notes = [FailureNote(str(self._nccl.cause), ())]
        else:
            notes = follow_notes(self._store, self.rank, others)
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
        nccl, self._nccl = self._nccl, None
        if nccl and not nccl.stop():
            self.abandon(f"{self.interruption or nccl.cause}; the devices could not finish the work before that")
        self.late_checks.open.clear()
        self.shared.clear()
        self._open.clear()
        self.prepared.clear()


def _is_local(request: Work, error: RuntimeError) -> bool:
    """Whether no peer is to blame. NCCL waits for none, so what it raises is this rank's own unless it says so."""
    if isinstance(request, DeviceWork):
        is_remote = any(word in str(error) for word in ("ncclRemoteError", "remote process", "timeout"))
        return not is_remote and not isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


class DeviceWork(Work):
    """An operation of NCCL."""


class HandshakeRequest(Work):
    """A message on the connection for handshakes, without which there is no way back from a failure."""


def current_pool() -> ConnectionPool:
    group = dist.group.WORLD
    if group is None:
        raise Error("the process group was destroyed; call torch.distributed.init_process_group again")
    if (pool := _pools.get(group)) is None:
        pool = _pools[group] = ConnectionPool(group.get_group_store(), group.rank(), group.size())
        weakref.finalize(group, pool.leave).atexit = False
    return pool


def close_pools(has_failed: bool = False) -> None:
    while _pools:
        _pools.popitem()[1].leave(has_failed)
