"""The processes that save or load together, and how they agree on the outcome."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from apir.checkpoint.formats.native import Damaged
from apir.checkpoint.parts import MODEL, StatePart
from apir.comm import DEFAULT_TIMEOUT, world_for
from apir.comm.connections import ConnectionPool
from apir.comm.transport import COLLECTIVES
from apir.driver.compiled import compiled_in
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.launchers import launched

T = TypeVar("T")
_WHAT = "apir.save"


class Ranks:
    """They talk as the first compiled model does. Embedded, there is one."""

    def __init__(self, parts: Sequence[StatePart], what: str) -> None:
        self.what, (self.rank, self.size) = what, launched() or (0, 1)
        self.forwards = [each for part in parts if part.kind == MODEL for each in compiled_in(part.thing)]
        if self.forwards:
            self.world, self.device = self.forwards[0].home()
            self.timeout = self.forwards[0].strategy.timeout or DEFAULT_TIMEOUT
        else:
            mesh = Mesh(dp=self.size)
            self.world, self.device, self.timeout = world_for(mesh), mesh.device, DEFAULT_TIMEOUT

    @property
    def launch(self) -> str:
        return f"{self.world.mesh} in {self.size} {'process' if self.size == 1 else 'processes'}"

    def agree(self, step: Callable[[], T], doing: str) -> list[T]:
        """Take a step on every rank and return what each gave. If it raises on any, all raise the same error."""
        result, failure, cause = None, None, None
        try:
            result = step()
        except Exception as error:
            failure, cause = (isinstance(error, Damaged), describe(error, doing)), error
        reports = self.world.gather_objects((result, failure), self.what)
        if failures := [(rank, failure) for rank, (_, failure) in enumerate(reports) if failure]:
            rank, (is_damaged, message) = max(failures, key=lambda each: each[1][0])  # Damage is the cause.
            where = "" if len(failures) == len(reports) else f" (on rank {rank})"
            raise (Damaged if is_damaged else Error)(message + where) from cause
        return [result for result, _ in reports]


def describe(error: BaseException, doing: str) -> str:
    if isinstance(error, Error):
        return str(error) if "the checkpoint " in str(error) else f"cannot {doing}: {error}"
    cause = error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
    return f"cannot {doing}: {cause}"


class Channel:
    """One save's own connections, which a background thread can use while training goes on. All ranks make it.

    They form a binomial tree, so a rank has at most log2(size) peers.
    """

    def __init__(self, ranks: Ranks) -> None:
        rank, self._timeout = ranks.rank, ranks.timeout
        self._rank, self._parent = rank, rank & (rank - 1)
        steps = (2**level for level in range(ranks.size.bit_length()))
        self._children = [rank + step for step in steps if rank % (2 * step) == 0 and rank + step < ranks.size]
        self._pool: ConnectionPool | None = None
        if ranks.size > 1 and (group := dist.group.WORLD) is not None:
            self._pool = ConnectionPool(group.get_group_store(), rank, ranks.size)
            # A pair connects at its first message, and only then would either notice the other's death.
            self._exchange(self._pool, lambda: 0, max, lambda _: None)

    def decide(
        self, report: Callable[[], T], join: Callable[[T, T], T], judge: Callable[[T], str | None]
    ) -> str | None:
        """Rank 0 judges all reports, joined in the order of their ranks, and all learn its verdict."""
        pool, self._pool = self._pool, None
        return judge(report()) if pool is None else self._exchange(pool, report, join, judge)

    def _exchange(
        self, pool: ConnectionPool, report: Callable[[], T], join: Callable[[T, T], T], judge: Callable[[T], str | None]
    ) -> str | None:
        try:
            joined = report()
            for child in self._children:
                joined = join(joined, self._receive(pool, child))
            if self._rank:
                self._send(pool, joined, self._parent)
            verdict = self._receive(pool, self._parent) if self._rank else judge(joined)
            for child in self._children:
                self._send(pool, verdict, child)
            return verdict
        except BaseException as error:
            pool.abandon(f"rank {self._rank} left {_WHAT} half-way, by {type(error).__name__}")
            raise

    def _send(self, pool: ConnectionPool, message: object, peer: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        self._move(pool, "send", torch.tensor([len(data)], device="cpu"), peer)
        self._move(pool, "send", data, peer)

    def _receive(self, pool: ConnectionPool, peer: int) -> Any:
        self._move(pool, "recv", length := torch.zeros(1, dtype=torch.int64, device="cpu"), peer)
        data = bytearray(int(length))
        self._move(pool, "recv", torch.frombuffer(data, dtype=torch.uint8), peer)
        return pickle.loads(data)

    def _move(self, pool: ConnectionPool, verb: str, x: Tensor, peer: int) -> None:
        pool.wait(pool.post("checkpoint", verb, x, peer, COLLECTIVES, _WHAT, self._timeout), self._timeout)
