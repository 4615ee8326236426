"""A world: the ranks of a mesh, and the way they talk."""

from __future__ import annotations

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from apir.comm.collectives import Communicator
from apir.comm.handshake import Handshake
from apir.comm.transport import Steps
from apir.ir.mesh import Mesh


class World(ABC):
    mesh: Mesh
    ranks: tuple[int, ...]
    """The ranks that this process runs."""
    is_embedded: bool

    _nodes: list[Hashable] | None = None

    def nodes(self) -> list[Hashable]:
        """A name for each rank's node. The first call communicates, so all ranks make it outside their programs."""
        if self._nodes is None and self.is_embedded:
            self._nodes = [rank // int(os.environ.get("LOCAL_WORLD_SIZE", self.mesh.size)) for rank in self.ranks]
        elif self._nodes is None:
            self._nodes = self.gather_objects((socket.gethostname(), os.environ.get("GROUP_RANK")), "finding nodes")
        return self._nodes

    @abstractmethod
    def communicator(self, rank: int) -> Communicator: ...

    @abstractmethod
    def run(self, programs: Mapping[int, Steps[Any]]) -> dict[int, Any]:
        """Drive each rank's program, and whatever it started, to the end. Returns what the programs return.

        All processes call it together. On an accelerator, the end is that every host has queued its work.
        """

    @abstractmethod
    def handshake(
        self,
        what: str,
        identity: str = "",
        fingerprint: int | None = None,
        payload: bytes = b"",
        by_line: bool = False,
        balance: int = 0,
    ) -> Handshake:
        """Check that all processes are about to do the same thing.

        If they differ in mesh, `what` or `identity` (or, with `by_line`, in the user's line), all of them raise, and
        the world stays usable. `payload` has at most 24 bytes. The result says whether the ranks' `balance` adds to 0.
        """

    @abstractmethod
    def roll_call(self) -> str | None:
        """Wait briefly for all processes to call this. If they do not, it says so, and the world stays usable.

        It goes before the handshake of what is often done on one rank alone, with the others in a barrier.
        """

    @abstractmethod
    def check_later(
        self, terms: Tensor, passes: Callable[[list[Any]], bool], on_failure: Callable[[], None], what: str
    ) -> None:
        """Have the accelerators add up the ranks' terms. All ranks call this between a handshake and a run.

        Unless the totals pass, all ranks call `on_failure` in the first handshake by which one of them has the totals,
        in `finish_checks`, or when the process ends.
        """

    @abstractmethod
    def finish_checks(self) -> None:
        """Wait for the totals of `check_later`."""

    @abstractmethod
    def broadcast(self, tensors: Sequence[Tensor], what: str) -> None:
        """Overwrite the tensors with those of rank 0. It starts with a handshake of its own."""

    @abstractmethod
    def gather_objects(self, obj: Any, what: str) -> list[Any]:
        """A small picklable value from each process, in order. It starts with a handshake of its own."""
