import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes

import apir
from apir.comm import Handshake, world_for
from apir.comm import collectives as broadcast
from apir.comm.connections import current_pool


def count(world, axis="dp"):
    """An ordinary call."""
    (rank,) = world.ranks
    world.handshake("call")
    return world.run(
        {rank: world.communicator(rank).all_reduce(torch.ones(()), world.mesh.group(rank, axis), "sum", "count")}
    )[rank]


def next_line():
    return f"test_distributed.py:{sys._getframe(1).f_lineno + 1}"


def meetings(size):
    world, rank = world_for(apir.Mesh(dp=size), timeout=30), dist.get_rank()
    is_last = rank == size - 1
    assert world.handshake("call", "f32[2]", rank % 2 - 2**70, bytes([rank]) * 16) == Handshake(
        bytes(16), (1, 3)[: size // 2]
    )
    assert world.handshake("call", payload=b"x" * rank) == Handshake(b"", ())
    assert world.gather_objects({"rows": "é" * rank}, "rows") == [{"rows": "é" * peer} for peer in range(size)]

    with pytest.raises(apir.Error) as raised:
        line = next_line()
        world.handshake("backward" if is_last else "forward")
    assert f"rank 0 is in forward at {line}, and rank {size - 1} is in backward at {line}" in str(raised.value)
    with pytest.raises(apir.Error, match=r"f32\[2\].* against .*f32\[3\]"):
        world.handshake("call", "same, " * 99 + ("f32[3]" if is_last else "f32[2]"))
    with pytest.raises(apir.Error, match=f"dp={size} against tp={size}"):
        (world_for(apir.Mesh(tp=size)) if is_last else world).handshake("call")

    first, other = next_line(), f"test_distributed.py:{sys._getframe().f_lineno + 2}"
    places = [lambda by_line: world.handshake("call", by_line=by_line)]
    places.append(lambda by_line: world.handshake("call", by_line=by_line))
    places[is_last](False)
    with pytest.raises(apir.Error, match=f"{first}, .* {other}"):
        places[is_last](True)
    assert count(world) == size


@pytest.mark.parametrize("size", [2, 3, 5])
def test_handshakes(size):
    run_in_processes(meetings, size, size)


def weights(seed):
    torch.manual_seed(seed)
    with torch.inference_mode():
        frozen = torch.randn(3, 2).t()
    return [
        torch.nn.Parameter(torch.randn(3, 4)),
        torch.randn(300, 200).t() if seed else torch.randn(200, 300),
        torch.randn(1, 300, 900),
        torch.randn(200_000)[::2],
        torch.randn(1, 5).expand(4, 5),
        torch.randn(()).double(),
        torch.randn(0, 2),
        torch.randn(99) > 0,
        torch.randn(7).bfloat16(),
        torch.randn(2, dtype=torch.complex64).conj(),
        frozen,
        *torch.randn(9, 2),
    ]


def broadcasts(size):
    world, rank = world_for(apir.Mesh(dp=size), timeout=30), dist.get_rank()
    broadcast.MAX_MESSAGE_BYTES = 2**19
    tensors = weights(rank)
    assert max(sum(x.nbytes for x in batch) for batch in broadcast._batches(tensors)) <= 2**19
    strides = [x.stride() for x in tensors]
    world.broadcast([*tensors, torch.empty(3, device="meta")], "weights")
    assert all(map(torch.equal, tensors, weights(0))) and strides == [x.stride() for x in tensors]
    with pytest.raises(apir.Error, match=r"\(1,\).* against .*\(2,\)"):
        world.broadcast([torch.ones(2 if rank else 1)], "weights")
    assert count(world) == size


@pytest.mark.parametrize("size", [2, 3])
def test_broadcast(size):
    run_in_processes(broadcasts, size, size)


def lifetimes():
    with pytest.raises(apir.Error, match="has 3 ranks, but the number of processes is 2"):
        world_for(apir.Mesh(dp=3))
    assert not dist.is_initialized()
    policy = os.sched_getscheduler(0)
    world, other = world_for(apir.Mesh(dp=2)), world_for(apir.Mesh(tp=2), timeout=20)
    assert dist.get_backend() == "gloo" and world is world_for(apir.Mesh(dp=2))
    assert count(world) == count(other, "tp") == 2 and os.sched_getscheduler(0) == policy
    with pytest.raises(apir.Error, match="this process runs rank"):
        world.communicator(1 - dist.get_rank())

    store, rank, old = dist.group.WORLD.get_group_store(), dist.get_rank(), current_pool()._root
    for attempt in range(2):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=2)
        assert count(world) == 2 and current_pool()._root is not old


def test_worlds_coexist_and_outlive_the_process_group():
    run_in_processes(lifetimes, 2, init=False)


def alone():
    world = world_for(apir.Mesh(dp=1))
    world.broadcast([torch.ones(2)], "weights")
    return count(world).item(), world.gather_objects(5, "rows"), world.is_embedded


def test_a_launch_of_one_process():
    assert run_in_processes(alone, 1) == [(1, [5], False)]


SCRIPT = """
import torch, apir
from apir.comm import world_for
world = world_for(apir.Mesh(dp=2))
(rank,) = world.ranks
world.handshake("call")
kept = world.run({rank: world.communicator(rank).start_all_reduce([torch.ones(10**5)], (0, 1), "sum", "bucket").wait()})
print(kept[rank][0].sum().item())
"""


@pytest.mark.slow
def test_processes_exit_cleanly():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    environment |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment | {"RANK": r}, **options) for r in "01"]
    try:
        assert [(rank.communicate(timeout=120)[0], rank.returncode) for rank in ranks] == [("200000.0\n", 0)] * 2
    finally:
        for rank in ranks:
            rank.kill()
