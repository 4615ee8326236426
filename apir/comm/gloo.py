"""Messages between processes on gloo, whose sends and receives are faster than its collectives."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from apir.comm.backend import Backend, can_reduce
from apir.comm.link import Link, finish_bucket
from apir.comm.session import MEETINGS, MeetingRequest, current_session
from apir.comm.tensors import Bucket, copy_of
from apir.comm.transport import Group, Request, Steps, Transport
from apir.errors import Error
from apir.ir.mesh import Mesh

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
    """Buckets among more than two ranks take several rounds, so gloo's own threads run them."""

    def __init__(self, mesh: Mesh, rank: int, timeout: float) -> None:
        super().__init__(GlooTransport(rank, timeout))
        self._timeout = timeout
        self._axis_groups = [mesh.group(rank, axis) for axis, size in mesh.items() if size > 1]
        self._wide_groups = [group for group in self._axis_groups if len(group) > 2]

    def connect(self, what: str) -> None:
        """Open every connection that must not be waited for later. All ranks call this together."""
        session = current_session()
        session.connection(_MESSAGES, session.everyone, "cpu", what, self._timeout)
        for group in self._wide_groups:
            Backend(group, "cpu", self._timeout, what)

    def _start_bucket(
        self, tensors: Sequence[Tensor], group: Group, reduction: str, what: str, spare: Sequence[int]
    ) -> Steps[list[Tensor]]:
        if group not in self._wide_groups or not can_reduce(tensors[0], reduction):
            return super()._start_bucket(tensors, group, reduction, what, spare)
        bucket, backend = Bucket(tensors, what), Backend(group, "cpu", self._timeout, what)
        return start_sums(backend, bucket, tensors, spare)


def start_sums(
    backend: Backend, bucket: Bucket, tensors: Sequence[Tensor], spare: Sequence[int]
) -> Steps[list[Tensor]]:
    """A backend sums in place."""
    messages = zip(bucket.pack(tensors), bucket.spare_messages(spare))
    return finish_bucket(bucket, [backend.start_sum(x if is_spare else copy_of(x)) for x, is_spare in messages])
