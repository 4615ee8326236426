"""Connections of apir's own between processes, apart from the user's process groups."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from apir.runtime.comm.transport import FIRST_FREE_CHANNEL, Group

# Each wait brings its world's timeout. This keeps NCCL's watchdog from ending the process first.
_WATCHDOG_TIMEOUT = timedelta(days=365)


class Connection:
    """A gloo or NCCL backend among `members`, who all create it together. No other rank takes part."""

    def __init__(self, store: dist.Store, members: Group, rank: int, device_type: str, timeout: timedelta) -> None:
        self.members, self._place, self._is_gloo = members, members.index(rank), device_type == "cpu"
        self.backend: Any
        if self._is_gloo:
            self.backend = dist.ProcessGroupGloo(store, self._place, len(members), timeout)
        else:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _WATCHDOG_TIMEOUT
            self.backend = dist.ProcessGroupNCCL(store, self._place, len(members), options)

    def close(self) -> None:
        """Make the other members' waits for this rank fail at once."""
        if not self._is_gloo:
            self.backend.abort()
            return
        # Gloo has no call for this, but closes all its sockets when a wait times out. Any peer that is still there
        # will do; after that the other tries fail at once.
        for place in range(len(self.members)):
            if place != self._place:
                with contextlib.suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    self.backend.recv([nothing], place, FIRST_FREE_CHANNEL).wait(timedelta(milliseconds=1))
