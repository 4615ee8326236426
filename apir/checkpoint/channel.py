"""One save's own connection between the ranks, which a background thread can use while training goes on."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from apir.checkpoint.ranks import Ranks
from apir.comm.session import Session
from apir.comm.transport import COLLECTIVES, Request

T = TypeVar("T")
_WHAT = "apir.save"


class Channel:
    """All ranks make it together. It serves for one decision."""

    def __init__(self, ranks: Ranks) -> None:
        self._rank, self._size, self._timeout = ranks.rank, ranks.size, ranks.timeout
        self._session: Session | None = None
        if ranks.size > 1 and (group := dist.group.WORLD) is not None:
            self._session = Session(group.get_group_store(), ranks.rank, ranks.size)
            self._backend(self._session)

    def decide(self, report: Callable[[], T], judge: Callable[[list[T]], str | None]) -> str | None:
        """Rank 0 judges every rank's report, and all learn its verdict."""
        session, self._session = self._session, None
        if session is None:
            return judge([report()])
        try:
            own = report()
            if self._rank:
                self._send(session, own, 0)
                return self._receive(session, 0)
            verdict = judge([own, *(self._receive(session, peer) for peer in range(1, self._size))])
            for peer in range(1, self._size):
                self._send(session, verdict, peer)
            return verdict
        except BaseException as error:
            session.abandon(f"rank {self._rank} left {_WHAT} half-way, by {type(error).__name__}")
            raise

    def _send(self, session: Session, message: object, peer: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        self._move(session, "send", torch.tensor([len(data)], device="cpu"), peer)
        self._move(session, "send", data, peer)

    def _receive(self, session: Session, peer: int) -> Any:
        self._move(session, "recv", length := torch.zeros(1, dtype=torch.int64, device="cpu"), peer)
        data = bytearray(int(length))
        self._move(session, "recv", torch.frombuffer(data, dtype=torch.uint8), peer)
        return pickle.loads(data)

    def _move(self, session: Session, verb: str, x: Tensor, peer: int) -> None:
        operation = getattr(self._backend(session), verb)
        request = session.start(Request(_WHAT, (peer,)), self._timeout, operation, [x], peer, COLLECTIVES)
        session.wait(request, self._timeout)

    def _backend(self, session: Session) -> Any:
        return session.connection("checkpoint", session.everyone, "cpu", _WHAT, self._timeout).backend
