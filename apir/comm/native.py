"""A link on the backend's own collectives, as NCCL needs. Tensors on another kind of device go by gloo."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from apir.comm.backend import Backend, can_reduce
from apir.comm.gloo import GlooLink, start_sums
from apir.comm.link import finish_bucket
from apir.comm.session import current_session
from apir.comm.tensors import Bucket, Shape, copy_of, dense, flatten, fold, unflatten
from apir.comm.transport import Group, Pending, Steps
from apir.ir.mesh import STAGE_AXIS, Mesh


class NativeLink(GlooLink):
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
            current_session().wait_for_all(self._timeout)
        for source, target in itertools.permutations(self._stages, 2):
            if self.rank in (source, target):
                line = self._line(source, target, what)
                (line.start_send if self.rank == source else line.start_recv)(token)
                current_session().wait_for_all(self._timeout)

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

    def _backend(self, group: Group, what: str) -> Backend:
        return Backend(group, self._device.type, self._timeout, what)

    def _line(self, source: int, target: int, what: str) -> Backend:
        """Each direction has a connection, and so a stream, of its own: a send never holds up a receive."""
        return Backend((source, target), self._device.type, self._timeout, what, purpose="pipeline")


def _padded(x: Tensor, width: int) -> Tensor:
    flat = x.view(-1)
    return flat if len(flat) == width else torch.cat([flat, flat.new_zeros(width - len(flat))])
