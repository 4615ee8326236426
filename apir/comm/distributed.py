"""One process per rank, on torch.distributed."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.comm import meeting
from apir.comm.broadcast import broadcast_all
from apir.comm.gloo import GlooLink, GlooTransport
from apir.comm.link import Link
from apir.comm.meeting import Meeting, Record, Whereabouts
from apir.comm.native import NativeLink
from apir.comm.process_group import join_process_group
from apir.comm.session import MEETINGS, Session, current_session
from apir.comm.shared_link import SharedLink
from apir.comm.transport import Steps, T
from apir.comm.world import World
from apir.errors import Error
from apir.ir.mesh import Mesh


class DistributedWorld(World):
    """It holds no connection itself, so it outlives the process group."""

    is_embedded = False

    def __init__(self, mesh: Mesh, timeout: float, device: torch.device, native: bool = False) -> None:
        """`native` asks for the backend's own collectives on the CPU too, as on CUDA."""
        self.mesh, self._timeout, self._device = mesh, timeout, device
        self.ranks = (join_process_group(mesh, timeout, device),)
        self._link: GlooLink = SharedLink(mesh, self.ranks[0], timeout)
        if native or device.type == "cuda":
            self._link = NativeLink(mesh, self.ranks[0], timeout, device)
        self._meetings = GlooTransport(self.ranks[0], timeout, MEETINGS)

    def link(self, rank: int) -> Link:
        if rank not in self.ranks:
            raise Error(f"this process runs rank {self.ranks[0]}, not rank {rank}")
        return self._link

    def run(self, programs: Mapping[int, Steps[Any]]) -> dict[int, Any]:
        for rank in programs:
            self.link(rank)
        session = self._session()
        with session.turn(is_meeting=False):
            try:
                self._connect(session, "connecting the ranks")
                results = {rank: self._drive(session, program) for rank, program in programs.items()}
                session.wait_for_all(self._timeout)
            except BaseException as error:
                session.interrupt(error)
                raise
        return results

    def meet(
        self,
        what: str,
        identity: str = "",
        fingerprint: int | None = None,
        payload: bytes = b"",
        by_line: bool = False,
        balance: int = 0,
    ) -> Meeting:
        meeting.check_payload(payload, what)
        session, line = self._session(), meeting.user_line()
        with session.turn(is_meeting=True):
            gather = partial(self._gather, session, f"{what} at {line}")
            topic = meeting.digest((what, str(self.mesh), identity, by_line and line), 16)
            interruption = session.interruption
            own = Record(topic, meeting.digest(fingerprint, 8), balance % 2**64, interruption is not None, payload)
            records = [Record.unpack(packed) for packed in gather(own.pack())]
            if any(record.interrupted for record in records):
                session.restart()
            strays = [rank for rank, record in enumerate(records) if record.topic != records[0].topic]
            if strays and len({record.interrupted for record in records}) == 2:
                # Some ranks raised and went on, unseen by the rest. These raise now, so that all are at one point.
                causes = meeting.gather_bytes(gather, (interruption or "").encode(errors="replace"))
                if interruption is None:
                    raise Error(f"{what} at {line} cannot run: {next(filter(None, causes)).decode()}")
                return self.meet(what, identity, fingerprint, payload, by_line, balance)
            if strays:
                places = meeting.gather_bytes(gather, pickle.dumps(Whereabouts(what, line, str(self.mesh), identity)))
                stray = session.rank if session.rank in strays else strays[0]
                raise Error(meeting.describe_mismatch(pickle.loads(places[0]), pickle.loads(places[stray]), stray))
            self._connect(session, f"{what} at {line}")
            differing = (rank for rank, record in enumerate(records) if record.fingerprint != records[0].fingerprint)
            return Meeting(records[0].payload, tuple(differing), not sum(record.balance for record in records) % 2**64)

    def broadcast(self, tensors: Sequence[Tensor], what: str) -> None:
        # Gloo accepts a message that is too short, so the ranks must first agree on what they hold.
        with (session := self._session()).turn(is_meeting=True):
            self.meet(what, ", ".join(f"{x.dtype} {tuple(x.shape)} on {x.device.type}" for x in tensors))
            self.run({self.ranks[0]: broadcast_all(self._link, tensors, session.everyone, what)})

    def gather_objects(self, obj: Any, what: str) -> list[Any]:
        own = pickle.dumps(obj)
        with (session := self._session()).turn(is_meeting=True):
            self.meet(what, "gathering objects")
            return list(map(pickle.loads, meeting.gather_bytes(partial(self._gather, session, what), own)))

    def _session(self) -> Session:
        if (rank := join_process_group(self.mesh, self._timeout, self._device)) not in self.ranks:
            raise Error(f"this process was rank {self.ranks[0]} and is now rank {rank}; compile a new model")
        return current_session()

    def _connect(self, session: Session, what: str) -> None:
        """Opening a connection waits for its members, so it is done while all ranks are at the same point."""
        if (key := (self.mesh, self._device, type(self._link))) not in session.prepared and self.mesh.size > 1:
            self._link.connect(what)
            session.prepared.add(key)

    def _gather(self, session: Session, what: str, record: bytes) -> list[bytes]:
        try:
            return self._drive(session, meeting.gather_records(self._meetings, self.mesh.size, record, what))
        except BaseException as error:
            session.abandon(f"rank {session.rank} left {what} half-way, by {type(error).__name__}")
            raise

    def _drive(self, session: Session, program: Steps[T]) -> T:
        try:
            while True:
                session.wait(next(program), self._timeout)
        except StopIteration as stop:
            return stop.value
        finally:
            program.close()
