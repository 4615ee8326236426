"""Starting and ending the default process group."""

from __future__ import annotations

import atexit
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from apir.comm.attempt import fresh_store, mark_fresh
from apir.comm.session import end_sessions
from apir.errors import Error
from apir.ir.launchers import TORCHRUN, launched, launcher, master
from apir.ir.mesh import Mesh

# Processes start at different speeds, whatever they allow each other later.
_SHORTEST_START_SECONDS = 60.0

_started_here: weakref.WeakSet[dist.ProcessGroup | None] = weakref.WeakSet()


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


def _start(rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    try:
        store = _store(rank, size, timeout)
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


def _store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    if launcher() == TORCHRUN:
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    return dist.TCPStore(*master(), size, is_master=rank == 0, timeout=timeout)


@atexit.register
def _leave() -> None:
    """Backends have threads, which must end before the interpreter does."""
    end_sessions()
    if dist.is_available() and dist.is_initialized() and dist.group.WORLD in _started_here:
        dist.destroy_process_group()
