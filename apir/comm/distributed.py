"""One process per rank, on torch.distributed, whose default process group is started here unless the user has."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import socket
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apir.accelerators import HostCopy, is_accelerator
from apir.comm import handshake
from apir.comm.collectives import Communicator, broadcast_all
from apir.comm.connections import HANDSHAKES, ConnectionPool, close_pools, current_pool
from apir.comm.gloo import GlooCommunicator, GlooTransport
from apir.comm.handshake import CallSite, Handshake, HandshakeRecord, Records
from apir.comm.late_checks import LateCheck
from apir.comm.nccl import NcclCommunicator
from apir.comm.shared_collectives import SharedMemoryCommunicator
from apir.comm.store import all_arrive, fresh_store, mark_fresh
from apir.comm.transport import Steps, T
from apir.comm.world import World
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.launchers import TORCHRUN, launched, launcher, master

# Processes start at different speeds, whatever they allow each other later.
_SHORTEST_START_SECONDS = 60.0
ROLL_CALL_SECONDS = 15.0, 120.0
"""How long rank 0 waits, and any other. Rank 0 is the one that does things alone, and so also the one that is late."""
_started_here: weakref.WeakSet[dist.ProcessGroup | None] = weakref.WeakSet()


class DistributedWorld(World):
    """It holds no connection itself, so it outlives the process group."""

    is_embedded = False

    def __init__(self, mesh: Mesh, timeout: float, device: torch.device) -> None:
        self.mesh, self._timeout, self._device = mesh, timeout, device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.ranks = (join_process_group(mesh, timeout, device),)
        self._comm: GlooCommunicator = SharedMemoryCommunicator(mesh, self.ranks[0], timeout)
        if is_accelerator(device) and hasattr(dist, "ProcessGroupNCCL"):
            self._comm = NcclCommunicator(mesh, self.ranks[0], timeout, device)
        self._handshakes = GlooTransport(self.ranks[0], timeout, HANDSHAKES)
        self._last = "a call"
        """What the last handshake was for."""

    def communicator(self, rank: int) -> Communicator:
        if rank not in self.ranks:
            raise Error(f"this process runs rank {self.ranks[0]}, not rank {rank}")
        return self._comm

    def run(self, programs: Mapping[int, Steps[Any]]) -> dict[int, Any]:
        for rank in programs:
            self.communicator(rank)
        with self._communicating() as pool:
            results = {rank: self._drive(pool, program) for rank, program in programs.items()}
            pool.wait_for_all(self._timeout)
            if self.mesh.size > 1:
                self._comm.end_run(self._last)
        return results

    def check_later(
        self, terms: Tensor, passes: Callable[[list[Any]], bool], on_failure: Callable[[], None], what: str
    ) -> None:
        with self._communicating() as pool:
            totals = self._drive(pool, self._comm.all_reduce(terms, pool.everyone, "sum", what, is_spare=True))
            pool.late_checks.open.append(LateCheck(HostCopy(totals), passes, on_failure))

    def finish_checks(self) -> None:
        self._pool().late_checks.finish()

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[ConnectionPool]:
        with (pool := self._pool()).turn(is_handshake=False):
            try:
                self._connect(pool, "connecting the ranks")
                yield pool
            except BaseException as error:
                if (cause := pool.interrupt(error)) and isinstance(error, Exception) and not isinstance(error, Error):
                    raise Error(f"{self._last} was stopped: {cause}") from error
                raise

    def handshake(
        self,
        what: str,
        identity: str = "",
        fingerprint: int | None = None,
        payload: bytes = b"",
        by_line: bool = False,
        balance: int = 0,
    ) -> Handshake:
        handshake.check_payload(payload, what)
        pool, line = self._pool(), handshake.user_line()
        with pool.turn(is_handshake=True):
            self._last = f"{what} at {line}"
            gather = partial(self._gather, pool, self._last)
            topic = handshake.digest((what, str(self.mesh), identity, by_line and line), 16)
            interruption = pool.interruption
            state = interruption is not None, pool.late_checks.one_has_failed()
            own = HandshakeRecord(topic, handshake.digest(fingerprint, 8), *state, payload, balance % 2**64)
            records = Records(gather(own.pack()))
            if records.any("interrupted"):
                pool.restart()
            strays = records.differing("topic")
            if strays and records.differing("interrupted"):
                # Some ranks raised and went on, unseen by the rest. These raise now, so that all are at one point.
                causes = handshake.gather_bytes(gather, (interruption or "").encode(errors="replace"))
                if interruption is None:
                    raise Error(f"{what} at {line} cannot run: {next(filter(None, causes)).decode()}")
                return self.handshake(what, identity, fingerprint, payload, by_line, balance)
            if strays:
                places = handshake.gather_bytes(gather, pickle.dumps(CallSite(what, line, str(self.mesh), identity)))
                stray = pool.rank if pool.rank in strays else strays[0]
                raise Error(handshake.describe_mismatch(pickle.loads(places[0]), pickle.loads(places[stray]), stray))
            if records.any("has_failed_a_check"):
                pool.late_checks.finish()
            self._connect(pool, self._last)
            return Handshake(records.first.payload, records.differing("fingerprint"), records.is_balanced())

    def roll_call(self) -> str | None:
        pool = self._pool()
        seconds = min(self._timeout, ROLL_CALL_SECONDS[pool.rank != 0])
        try:
            if all_arrive(pool.roll_calls, self.mesh.size, seconds):
                return None
        except RuntimeError:
            return "a rank has ended"
        return f"not all came to {handshake.user_line()} while rank {pool.rank} waited, for up to {seconds:g} s"

    def broadcast(self, tensors: Sequence[Tensor], what: str) -> None:
        # Gloo accepts a message that is too short, so the ranks must first agree on what they hold.
        with (pool := self._pool()).turn(is_handshake=True):
            self.handshake(what, ", ".join(f"{x.dtype} {tuple(x.shape)} on {x.device.type}" for x in tensors))
            self.run({self.ranks[0]: broadcast_all(self._comm, tensors, pool.everyone, what)})

    def gather_objects(self, obj: Any, what: str) -> list[Any]:
        own = pickle.dumps(obj)
        with (pool := self._pool()).turn(is_handshake=True):
            self.handshake(what, "gathering objects")
            return list(map(pickle.loads, handshake.gather_bytes(partial(self._gather, pool, what), own)))

    def _pool(self) -> ConnectionPool:
        if (rank := join_process_group(self.mesh, self._timeout, self._device)) not in self.ranks:
            raise Error(f"this process was rank {self.ranks[0]} and is now rank {rank}; compile a new model")
        return current_pool()

    def _connect(self, pool: ConnectionPool, what: str) -> None:
        """Opening a connection waits for its members, so it is done while all ranks are at the same point."""
        if (key := (self.mesh, self._device, type(self._comm))) not in pool.prepared and self.mesh.size > 1:
            if self._device.type == "cuda":
                _refuse_shared_gpus(partial(self._gather, pool, what), self._device)
            self._comm.connect(what)
            pool.prepared.add(key)

    def _gather(self, pool: ConnectionPool, what: str, record: bytes) -> bytes:
        try:
            return self._drive(pool, handshake.gather_records(self._handshakes, self.mesh.size, record, what))
        except BaseException as error:
            pool.abandon(f"rank {pool.rank} left {what} half-way, by {type(error).__name__}")
            raise

    def _drive(self, pool: ConnectionPool, program: Steps[T]) -> T:
        try:
            while True:
                pool.wait(next(program), self._timeout)
        except StopIteration as stop:
            return stop.value
        finally:
            program.close()


def join_process_group(mesh: Mesh, timeout: float, device: torch.device) -> int:
    """This process's rank. Starts the process group unless there is one."""
    if (launch := launched()) is None:
        raise Error("the process group was destroyed; call torch.distributed.init_process_group again")
    rank, size = launch
    if size != mesh.size:
        raise Error(
            f"{mesh!r} has {mesh.size} ranks, but the number of processes is {size}; "
            f"launch {mesh.size} (torchrun --nproc-per-node {mesh.size}), or change the mesh"
        )
    if not dist.is_initialized():
        _start(rank, size, device, timedelta(seconds=max(timeout, _SHORTEST_START_SECONDS)))
    return rank


def _refuse_shared_gpus(gather: Callable[[bytes], bytes], device: torch.device) -> None:
    """NCCL would, with a message that does not say what to do."""
    own = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    firsts: dict[bytes, int] = {}
    for rank, gpu in enumerate(handshake.gather_bytes(gather, own.encode())):
        if (first := firsts.setdefault(gpu, rank)) != rank:
            raise Error(
                f"ranks {first} and {rank} are on the same GPU. Launch one process for each GPU, and move the model "
                'to mesh.device, or leave it on the CPU and pass device="cuda" to apir.compile'
            )


def _start(rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
    try:
        if launcher() == TORCHRUN:
            store = next(dist.rendezvous("env://", timeout=timeout))[0]
        else:
            store = dist.TCPStore(*master(), size, is_master=rank == 0, timeout=timeout)
        store.set_timeout(timeout)
        backend, store = "nccl" if device.type == "cuda" else "gloo", fresh_store(store, rank, size, timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    except (RuntimeError, ValueError) as error:
        raise Error(
            f"{' and '.join(launcher() or ())} are set, but the process group did not start: {error}. "
            "Launch with torchrun, or unset them to run every rank in this process"
        ) from error
    assert dist.group.WORLD is not None
    mark_fresh(dist.group.WORLD.get_group_store())
    _started_here.add(dist.group.WORLD)


@atexit.register
def _leave() -> None:
    """Backends have threads, which must end before the interpreter does."""
    try:
        close_pools(has_failed=hasattr(sys, "last_value"))
    except Error:
        # Python would print it, but keep the status 0.
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)
    if dist.is_available() and dist.is_initialized() and dist.group.WORLD in _started_here:
        dist.destroy_process_group()
