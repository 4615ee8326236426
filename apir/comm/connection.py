"""Connections of apir's own between processes, apart from the user's process groups."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from apir.comm.torch_internals import with_timeout
from apir.comm.transport import FIRST_FREE_CHANNEL, Group

# Each wait brings its world's timeout, so a backend's own must not strike first.
NO_TIMEOUT = timedelta(days=365)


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
