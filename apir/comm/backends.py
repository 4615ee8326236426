"""Collectives between processes: on gloo's sends and receives, which beat its collectives, or on NCCL's own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apir.comm.collectives import Communicator, finish_bucket
from apir.comm.connections import HANDSHAKES, NO_TIMEOUT, HandshakeRequest, current_pool
from apir.comm.transport import (
    PIPELINE,
    Bucket,
    Group,
    Pending,
    Shape,
    Steps,
    T,
    Transport,
    Work,
    copy_of,
    dense,
    flatten,
    fold,
    unflatten,
    when_done,
)
from apir.errors import Error
from apir.ir.mesh import STAGE_AXIS, Mesh

_SUMMABLE = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64))
_MESSAGES = "messages"


def can_reduce(x: Tensor, reduction: str) -> bool:
    """A backend's max and min may drop a NaN, and it lacks some dtypes."""
    return reduction == "sum" and x.dtype in _SUMMABLE


class BackendCollectives:
    """One operation's view of a group's connection, which opens on first use. Tensors are contiguous.

    Each method starts at once, and returns the steps that wait for the end.
    """

    def __init__(self, group: Group, device_type: str, timeout: float, what: str, purpose: str = "collectives") -> None:
        self._pool, self._group, self._timeout, self._what = current_pool(), group, timeout, what
        self._backend = self._pool.connection(purpose, group, device_type, what, timeout).backend

    def start_sum(self, x: Tensor) -> Steps[Tensor]:
        """In place."""
        return self._start(x, self._backend.allreduce, [x], _patient(dist.AllreduceOptions()))

    def start_sum_scatter(self, parts: Sequence[Tensor], out: Tensor) -> Steps[Tensor]:
        options = _patient(dist.ReduceScatterOptions())
        return self._start(out, self._backend.reduce_scatter, [out], [list(parts)], options)

    def start_all_gather(self, x: Tensor, rows: Tensor) -> Steps[Tensor]:
        options = _patient(dist.distributed_c10d.AllgatherOptions())
        return self._start(rows, self._backend.allgather, [list(map(_as_bytes, rows))], [_as_bytes(x)], options)

    def start_all_to_all(self, x: Tensor, sizes: Sequence[int], out: Tensor, out_sizes: Sequence[int]) -> Steps[Tensor]:
        splits = ([size * x.itemsize for size in counts] for counts in (out_sizes, sizes))
        options = _patient(dist.AllToAllOptions())
        return self._start(out, self._backend.alltoall_base, _as_bytes(out), _as_bytes(x), *splits, options)

    def start_broadcast(self, x: Tensor) -> Steps[None]:
        return self._start(None, self._backend.broadcast, [_as_bytes(x)], _patient(dist.BroadcastOptions()))

    def start_send(self, x: Tensor) -> Steps[None]:
        """From the first of two members to the second."""
        return self._start(None, self._backend.send, [_as_bytes(x)], 1, PIPELINE)

    def start_recv(self, out: Tensor) -> Steps[Tensor]:
        return self._start(out, self._backend.recv, [_as_bytes(out)], 0, PIPELINE)

    def _start(self, result: T, operation: Any, *arguments: object) -> Steps[T]:
        request = Work(self._what, tuple(peer for peer in self._group if peer != self._pool.rank))
        return when_done([self._pool.start(request, self._timeout, operation, *arguments)], result)


def _patient(options: Any) -> Any:
    options.timeout = NO_TIMEOUT
    return options


def _as_bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


class GlooTransport(Transport):
    def __init__(self, rank: int, timeout: float, purpose: str = _MESSAGES) -> None:
        self.rank, self._timeout, self._purpose = rank, timeout, purpose

    def send(self, x: Tensor, peer: int, channel: int, what: str) -> Work:
        return self._post("send", x, peer, channel, what)

    def recv(self, out: Tensor, peer: int, channel: int, what: str) -> Work:
        return self._post("recv", out, peer, channel, what)

    def _post(self, verb: str, x: Tensor, peer: int, channel: int, what: str) -> Work:
        pool = current_pool()
        # Gloo checks neither, and would crash the process.
        if not x.is_cpu:
            raise Error(
                f"{what}: a tensor on {x.device} cannot travel between ranks that were set up for another device"
            )
        if peer == self.rank or not 0 <= peer < len(pool.everyone):
            raise Error(f"{what}: rank {self.rank} has no peer {peer}")
        backend = pool.connection(self._purpose, pool.everyone, "cpu", what, self._timeout).backend
        request = (HandshakeRequest if self._purpose == HANDSHAKES else Work)(what, (peer,))
        return pool.start(request, self._timeout, getattr(backend, verb), [x], peer, channel)


class GlooCommunicator(Communicator):
    """Buckets among more than two ranks take several rounds, so gloo's own threads run them."""

    def __init__(self, mesh: Mesh, rank: int, timeout: float) -> None:
        super().__init__(GlooTransport(rank, timeout))
        self._timeout = timeout
        self._axis_groups = [mesh.group(rank, axis) for axis, size in mesh.items() if size > 1]
        self._wide_groups = [group for group in self._axis_groups if len(group) > 2]

    def connect(self, what: str) -> None:
        """Open every connection that must not be waited for later. All ranks call this together."""
        pool = current_pool()
        pool.connection(_MESSAGES, pool.everyone, "cpu", what, self._timeout)
        for group in self._wide_groups:
            BackendCollectives(group, "cpu", self._timeout, what)

    def _start_bucket(
        self, tensors: Sequence[Tensor], group: Group, reduction: str, what: str, spare: Sequence[int]
    ) -> Steps[list[Tensor]]:
        if group not in self._wide_groups or not can_reduce(tensors[0], reduction):
            return super()._start_bucket(tensors, group, reduction, what, spare)
        bucket, backend = Bucket(tensors, what), BackendCollectives(group, "cpu", self._timeout, what)
        return start_sums(backend, bucket, tensors, spare)


def start_sums(
    backend: BackendCollectives, bucket: Bucket, tensors: Sequence[Tensor], spare: Sequence[int]
) -> Steps[list[Tensor]]:
    """A backend sums in place."""
    messages = zip(bucket.pack(tensors), bucket.spare_messages(spare))
    return finish_bucket(bucket, [backend.start_sum(x if is_spare else copy_of(x)) for x, is_spare in messages])


class NativeCommunicator(GlooCommunicator):
    def __init__(self, mesh: Mesh, rank: int, timeout: float, device: torch.device) -> None:
        super().__init__(mesh, rank, timeout)
        self._device = device
        self._stages = mesh.group(rank, STAGE_AXIS) if STAGE_AXIS in mesh else (rank,)
        self._open_groups = self._axis_groups.copy()
        # The first and last stages often share a weight.
        if len(self._stages) > 2 and rank in (ends := (self._stages[0], self._stages[-1])):
            self._open_groups.append(ends)

    def connect(self, what: str) -> None:
        """NCCL connects in a group's first operation, and blocks there, so each group does a small one now."""
        super().connect(what)
        token = torch.zeros(1, device=self._device)
        for group in self._open_groups:
            self._backend(group, what).start_sum(token)
            current_pool().wait_for_all(self._timeout)
        for source, target in itertools.permutations(self._stages, 2):
            if self.rank in (source, target):
                line = self._line(source, target, what)
                (line.start_send if self.rank == source else line.start_recv)(token)
                current_pool().wait_for_all(self._timeout)

    def broadcast(self, x: Tensor, group: Group, what: str) -> Steps[None]:
        if not self._is_native(x, group):
            return super().broadcast(x, group, what)
        return self._backend(group, what).start_broadcast(x)

    def send(self, x: Tensor, peer: int, what: str) -> Pending[None]:
        if not self._is_native(x, (self.rank, peer)):
            return super().send(x, peer, what)
        return Pending(self._line(self.rank, peer, what).start_send(dense(x)))

    def _start_recv(self, out: Tensor, peer: int, what: str) -> Steps[Tensor]:
        if not self._is_native(out, (peer, self.rank)):
            return super()._start_recv(out, peer, what)
        return self._line(peer, self.rank, what).start_recv(out)

    def _all_reduce(self, x: Tensor, group: Group, reduction: str, what: str, is_spare: bool) -> Steps[Tensor]:
        if not self._is_native(x, group):
            return (yield from super()._all_reduce(x, group, reduction, what, is_spare))
        if can_reduce(x, reduction):
            return (yield from self._backend(group, what).start_sum(x if is_spare else copy_of(x)))
        terms = yield from self.all_gather(x, [x.shape] * len(group), group, what)
        return fold(terms, reduction, x.new_empty(x.shape))

    def _start_bucket(
        self, tensors: Sequence[Tensor], group: Group, reduction: str, what: str, spare: Sequence[int]
    ) -> Steps[list[Tensor]]:
        if not self._is_native(tensors[0], group):
            return super()._start_bucket(tensors, group, reduction, what, spare)
        bucket = Bucket(tensors, what)
        if group in self._open_groups and can_reduce(tensors[0], reduction):
            return start_sums(self._backend(group, what), bucket, tensors, spare)
        # Starting now could block, so these run when they are waited for.
        return finish_bucket(bucket, [self.all_reduce(x, group, reduction, what) for x in bucket.pack(tensors)])

    def _start_gather(self, x: Tensor, outs: Sequence[Tensor], group: Group, what: str) -> Steps[None]:
        if not self._is_native(x, group):
            return super()._start_gather(x, outs, group, what)
        width = max(1, *(out.numel() for out in outs))

        def start() -> Steps[Tensor]:
            return self._backend(group, what).start_all_gather(_padded(x, width), x.new_empty(len(group), width))

        def finish(started: Steps[Tensor] | None) -> Steps[None]:
            for out, row in zip(outs, (yield from started or start())):
                out.copy_(row[: out.numel()].view(out.shape))

        return finish(start() if group in self._open_groups else None)

    def _reduce_scatter(self, parts: list[Tensor], group: Group, reduction: str, what: str) -> Steps[Tensor]:
        own = parts[group.index(self.rank)]
        if not self._is_native(own, group):
            return super()._reduce_scatter(parts, group, reduction, what)
        width = max(1, *(x.numel() for x in parts))

        def start() -> Steps[Tensor]:
            padded = [_padded(x, width) for x in parts]
            return self._backend(group, what).start_sum_scatter(padded, own.new_empty(width))

        def finish(started: Steps[Tensor] | None) -> Steps[Tensor]:
            if not can_reduce(own, reduction):
                terms = yield from self._all_to_all(parts, [own.shape] * len(group), group, what)
                return fold(terms, reduction, own.new_empty(own.shape))
            return (yield from started or start())[: own.numel()].view(own.shape)

        return finish(start() if group in self._open_groups and can_reduce(own, reduction) else None)

    def _all_to_all(self, parts: list[Tensor], shapes: Sequence[Shape], group: Group, what: str) -> Steps[list[Tensor]]:
        if not self._is_native(parts[0], group):
            return (yield from super()._all_to_all(parts, shapes, group, what))
        sizes, out_sizes = [x.numel() for x in parts], [math.prod(shape) for shape in shapes]
        out = parts[0].new_empty(sum(out_sizes))
        yield from self._backend(group, what).start_all_to_all(flatten(parts), sizes, out, out_sizes)
        return unflatten(out, shapes)

    def _is_native(self, x: Tensor, group: Group) -> bool:
        return x.device.type == self._device.type and len(group) > 1

    def _backend(self, group: Group, what: str) -> BackendCollectives:
        return BackendCollectives(group, self._device.type, self._timeout, what)

    def _line(self, source: int, target: int, what: str) -> BackendCollectives:
        """Each direction has a connection, and so a stream, of its own: a send never holds up a receive."""
        return BackendCollectives((source, target), self._device.type, self._timeout, what, purpose="pipeline")


def _padded(x: Tensor, width: int) -> Tensor:
    flat = x.view(-1)
    return flat if len(flat) == width else torch.cat([flat, flat.new_zeros(width - len(flat))])
