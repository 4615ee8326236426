"""What only shared memory can get wrong. test_collectives.py and test_failures.py run on it too."""

import os
import resource
import select
import signal
import time

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes

import apir
from apir.comm import world_for
from apir.comm.connections import current_pool
from apir.comm.shared_memory import SharedMemory

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="shared memory needs Linux")


def reduce(world, size=3):
    (rank,) = world.ranks
    world.handshake("call")
    return world.run({rank: world.communicator(rank).all_reduce(torch.ones(size), (0, 1), "sum", "the sum")})[rank]


def is_shared():
    return current_pool().shared[0, 1] is not None


def mishaps():
    world, rank = world_for(apir.Mesh(dp=2), timeout=20), dist.get_rank()
    assert reduce(world).tolist() == [2, 2, 2] and is_shared()

    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(3):
        with pytest.raises(apir.Error, match=f"the sum: rank {1 - rank} is in another collective, or has other sizes"):
            reduce(world, 3 + rank)
        assert reduce(world).tolist() == [2, 2, 2] and is_shared()
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2  # A thread may be reading the store.

    def late(link):
        time.sleep(0.3 * rank)
        switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        yield from link.all_reduce(torch.ones(3), (0, 1), "sum", "the sum")
        assert rank or resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > switches, "it never slept"

    world.run({rank: late(world.communicator(rank))})

    # A peer on another machine: its process number means something else here.
    address = SharedMemory.address
    if rank == 1:
        SharedMemory.address = lambda self: [os.getpid(), 5, *address(self)[2:]]
    current_pool().restart()
    assert reduce(world).tolist() == [2, 2, 2] and not is_shared()
    SharedMemory.address = address

    current_pool().restart()
    first = os.pidfd_open(world.gather_objects(os.getpid(), "processes")[0])
    if rank == 1:
        if not os.fork():  # A data loader's worker, which outlives its rank.
            select.select([first], [], [], 60)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(apir.Error, match="lost its connection to rank 1"):
        world.run({rank: world.communicator(rank).all_reduce(torch.ones(3), (0, 1), "sum", "the sum")})


def test_mismatches_waits_strangers_and_workers():
    run_in_processes(mishaps, 2, may_die=[1], timeout=60)
