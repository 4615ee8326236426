"""Messages between processes on gloo, whose sends and receives are faster than its collectives."""

from __future__ import annotations

from torch import Tensor

from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.runtime.comm.link import Link
from apir.runtime.comm.session import MEETINGS, MeetingRequest, current_session
from apir.runtime.comm.transport import Request, Transport

_MESSAGES = "messages"


class GlooTransport(Transport):
    def __init__(self, rank: int, timeout: float, purpose: str = _MESSAGES) -> None:
        self.rank, self._timeout, self._purpose = rank, timeout, purpose

    def send(self, x: Tensor, peer: int, channel: int, what: str) -> Request:
        return self._post("send", x, peer, channel, what)

    def recv(self, out: Tensor, peer: int, channel: int, what: str) -> Request:
        return self._post("recv", out, peer, channel, what)

    def _post(self, verb: str, x: Tensor, peer: int, channel: int, what: str) -> Request:
        session = current_session()
        # Gloo checks neither, and would crash the process.
        if not x.is_cpu:
            raise Error(
                f"{what}: a tensor on {x.device} cannot travel between ranks that were set up for another device"
            )
        if peer == self.rank or not 0 <= peer < len(session.everyone):
            raise Error(f"{what}: rank {self.rank} has no peer {peer}")
        backend = session.connection(self._purpose, session.everyone, "cpu", what, self._timeout).backend
        request = (MeetingRequest if self._purpose == MEETINGS else Request)(what, (peer,))
        return session.start(request, self._timeout, getattr(backend, verb), [x], peer, channel)


class GlooLink(Link):
    def __init__(self, mesh: Mesh, rank: int, timeout: float) -> None:
        super().__init__(GlooTransport(rank, timeout))
        self._mesh, self._timeout = mesh, timeout

    def connect(self, what: str) -> None:
        session = current_session()
        session.connection(_MESSAGES, session.everyone, "cpu", what, self._timeout)
