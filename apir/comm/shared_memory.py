"""Memory that the processes of a group on one Linux machine all see, and the pipes on which they say it is filled.

Neither has a name in any file system, so nothing outlives the processes. A member reaches the others' through /proc.
"""

from __future__ import annotations

import math
import mmap
import os
import secrets
import select
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

BUFFER_BYTES = 2**20
"""Small enough to stay in the caches between being written and being read."""
SPIN_SECONDS = 1e-3
_SIGNAL_BYTES = 8
_LONGEST_POLL_MS = 2**30

_alive: weakref.WeakSet[SharedMemory] = weakref.WeakSet()


class PeerPipe:
    """The pipes to and from one peer. Its reads and writes also order the accesses to the memory."""

    def __init__(self, outgoing: int, incoming: int, spins: bool) -> None:
        self._outgoing, self._incoming, self._spin = outgoing, incoming, SPIN_SECONDS if spins else 0.0
        self._poll = select.poll()
        self._poll.register(incoming, select.POLLIN)
        self.heard = 0

    def signal(self, label: int) -> PeerPipe:
        os.write(self._outgoing, label.to_bytes(_SIGNAL_BYTES, signed=True))
        return self

    def wait(self, timeout: timedelta) -> None:
        """Take the peer's next signal. Fails as the wait of a backend does."""
        began = time.monotonic()
        while not self._poll.poll(0) and time.monotonic() - began < self._spin:
            os.sched_yield()
        while True:
            left = max(0.0, began + timeout.total_seconds() - time.monotonic())
            if self._poll.poll(min(math.ceil(1000 * left), _LONGEST_POLL_MS)):
                break
            if not left:
                raise RuntimeError("no signal came through the pipe in time")
        if not (signal := os.read(self._incoming, _SIGNAL_BYTES)):
            raise RuntimeError("the peer closed its pipe")
        self.heard = int.from_bytes(signal, signed=True)


class SharedMemory:
    """One member's end. Each member has two buffers, which it fills in turn.

    So one signal for each round is enough: who has heard everyone in a round knows that the one before has been read.
    Raises `OSError` where the system does not allow it.
    """

    def __init__(self, size: int, place: int) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd_create")
        self._place, self._side = place, 0
        self._descriptors: list[int] = []
        self.close = weakref.finalize(self, _close_all, self._descriptors)
        """Makes the other members' waits for this one fail at once."""
        _alive.add(self)
        self._secret = secrets.randbits(63)
        self._file = self._own(os.memfd_create(_name(self._secret)))
        os.ftruncate(self._file, 2 * BUFFER_BYTES)
        # It keeps the reading ends open too, so that writing to a dead peer raises no SIGPIPE.
        self._pipes = {peer: tuple(map(self._own, os.pipe())) for peer in range(size) if peer != place}
        self._memories: list[Tensor] = []
        self._buffers: dict[torch.dtype, list[list[Tensor]]] = {}
        self.lines: dict[int, PeerPipe] = {}
        """By the peer's place."""

    def address(self) -> list[int]:
        """What the others need to attach: `address_length` numbers."""
        pipes = [self._pipes[peer][0] if peer in self._pipes else -1 for peer in range(len(self._pipes) + 1)]
        return [os.getpid(), self._secret, self._file, *pipes]

    @staticmethod
    def address_length(size: int) -> int:
        return 3 + size

    def attach(self, addresses: Sequence[Sequence[int]], spins: bool) -> None:
        for peer, (process, secret, file, *pipes) in enumerate(addresses):
            folder = f"/proc/{process}/fd"
            # On another machine, or in another container, the same number is some other process.
            if _name(secret) not in os.readlink(f"{folder}/{file}"):
                raise OSError(f"process {process} is not the peer")
            with open(f"{folder}/{file}", "r+b", buffering=0) as opened, torch.inference_mode(False):
                self._memories.append(torch.frombuffer(mmap.mmap(opened.fileno(), 2 * BUFFER_BYTES), dtype=torch.uint8))
            if peer != self._place:
                incoming = self._own(os.open(f"{folder}/{pipes[self._place]}", os.O_RDONLY | os.O_NONBLOCK))
                self.lines[peer] = PeerPipe(self._pipes[peer][1], incoming, spins)

    def next_buffers(self, dtype: torch.dtype) -> list[Tensor]:
        """Begin a round: every member's buffer for it."""
        if dtype not in self._buffers:
            with torch.inference_mode(False):
                halves = [memory.view(dtype).chunk(2) for memory in self._memories]
            self._buffers[dtype] = [list(side) for side in zip(*halves)]
        self._side = 1 - self._side
        return self._buffers[dtype][self._side]

    def _own(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return descriptor


def bytes_in_use() -> int:
    """The pages of this process's own buffers that have been written to. PyTorch's profiler does not see them."""
    return sum(512 * os.fstat(each._file).st_blocks for each in _alive if each.close.alive)


def _name(secret: int) -> str:
    return f"apir-{secret:016x}"


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _close_in_child() -> None:
    """A forked worker that kept the pipes open would hide its rank's death."""
    for each in list(_alive):
        each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
