"""The collectives of gloo or NCCL itself, with apir's timeouts and errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apir.comm.connection import NO_TIMEOUT
from apir.comm.session import current_session
from apir.comm.transport import PIPELINE, Group, Request, Steps, T, when_done

_SUMMABLE = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64))


def can_reduce(x: Tensor, reduction: str) -> bool:
    """A backend's max and min may drop a NaN, and it lacks some dtypes."""
    return reduction == "sum" and x.dtype in _SUMMABLE


class Backend:
    """One operation's view of a group's connection, which opens on first use. Tensors are contiguous.

    Each method starts at once, and returns the steps that wait for the end.
    """

    def __init__(self, group: Group, device_type: str, timeout: float, what: str, purpose: str = "collectives") -> None:
        self._session, self._group, self._timeout, self._what = current_session(), group, timeout, what
        self._backend = self._session.connection(purpose, group, device_type, what, timeout).backend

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
        request = Request(self._what, tuple(peer for peer in self._group if peer != self._session.rank))
        return when_done([self._session.start(request, self._timeout, operation, *arguments)], result)


def _patient(options: Any) -> Any:
    options.timeout = NO_TIMEOUT
    return options


def _as_bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
