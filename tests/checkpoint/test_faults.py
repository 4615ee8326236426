"""Jobs whose ranks are killed end with the weights of an unbroken one."""

import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import faulty_job
import pytest
import torch
import torch.distributed as dist
from faulty_job import STEPS, Fault
from processes import run_in_processes
from training import assert_same

import apir
from apir.comm.store import fresh_store

MESHES = ("fsdp=2", "pp=2", "tp=2", "dp=2")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    weights, losses, taken = faulty_job.run(tmp_path_factory.mktemp("unbroken"), "")
    assert taken == len(losses) == STEPS
    return weights, losses


def finish_one_run_and_break_the_next(folder, seed, is_last):
    """Sharing the processes halves the number of launches."""
    if seed:
        result = faulty_job.run(folder / str(seed - 1), MESHES[(seed - 1) % 4])
        torch.save(result, folder / f"result{seed - 1}-{apir.Mesh().rank}.pt")
    if not is_last:
        with pytest.raises(apir.Error, match="lost its connection"):
            faulty_job.run(folder / str(seed), MESHES[seed % 4], Fault.seeded(seed))
        return "survived"


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_rank_is_killed_at_seeded_moments(kills, unbroken, tmp_path):
    seeds = range(kills)
    for seed in seeds:
        victim = Fault.seeded(seed).rank
        ends = run_in_processes(finish_one_run_and_break_the_next, 2, tmp_path, seed, False, may_die=[victim])
        assert ends[victim] is None and ends[1 - victim] == "survived"
    run_in_processes(finish_one_run_and_break_the_next, 2, tmp_path, len(seeds), True)
    for seed in seeds:
        for rank in range(2):
            *result, taken = torch.load(tmp_path / f"result{seed}-{rank}.pt")
            assert_same(result, unbroken)
            # At worst, the last save before the step was still being written.
            assert taken <= STEPS - max(0, Fault.seeded(seed).step // 2 * 2 - 2)
        assert sorted(os.listdir(tmp_path / str(seed)))[-2:] == ["step-00000006", "step-00000008"]


def find_a_bad_row(*_):
    raise KeyError("row 17")


def stop_and_resume(folder):
    signal.signal(signal.SIGUSR1, find_a_bad_row)
    kind, text = (KeyError, "row 17") if dist.get_rank() else (apir.Error, "(?s)rank 1 failed.*__getitem__.*row 17")
    with pytest.raises(kind, match=text):
        faulty_job.run(folder, "dp=2", Fault(1, 2, "row", 1, signal=signal.SIGUSR1))
    with pytest.raises(SystemExit) as stopped:
        faulty_job.run(folder, "dp=2", Fault(1, 4, "update", 1, background=True, signal=signal.SIGTERM))
    assert stopped.value.code == 128 + signal.SIGTERM
    return faulty_job.run(folder, "dp=2")


def test_an_exception_on_one_rank_ends_all_and_sigterm_on_one_saves_on_all(unbroken, tmp_path):
    for *result, taken in run_in_processes(stop_and_resume, 2, tmp_path):
        assert_same(result, unbroken)
        assert taken == STEPS - 5


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def check_results(folder, unbroken, nodes):
    for rank, node in enumerate(nodes):
        *result, taken, group = torch.load(folder / f"rank{rank}.pt")
        assert_same(result, unbroken)
        assert (taken, group) == (STEPS - 2, node)


def be_a_node(folder, port):
    """torchrun itself, but with ranks that it forks, which saves their imports."""
    from torch.distributed.run import main

    node = os.environ["RANK"]
    for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    nodes = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    forked = ["--start-method=fork", "--run-path", f"--log-dir={folder}"]
    main([*nodes, "--local-addr=127.0.0.1", "--max-restarts=1", *forked, faulty_job.__file__, str(folder), "fsdp=2"])


@pytest.mark.slow
def test_two_torchrun_nodes_restart_after_a_kill(unbroken, tmp_path):
    run_in_processes(be_a_node, 2, tmp_path, free_port(), init=False)
    check_results(tmp_path, unbroken, nodes="01")


@pytest.mark.slow
def test_the_torchrun_command_restarts_after_a_kill(unbroken, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, faulty_job.__file__, tmp_path, "tp=2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    check_results(tmp_path, unbroken, nodes="00")


@pytest.mark.slow
def test_python_waits_for_a_background_save_before_it_exits(tmp_path):
    script = "import sys, torch, apir; apir.save(sys.argv[1], x=torch.ones(10**7), step=1, background=True)"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=300)
    assert apir.load(tmp_path)["step"] == 1


def start_three_times():
    """In one store, as under torchrun. The rank that is late has its old keys read, and nodes count differently."""
    rank, weights = int(os.environ["RANK"]), []
    for attempt in range(3):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)
        time.sleep(0.1 * (attempt % 2 == rank))
        torch.manual_seed(rank)
        weights.append(apir.compile(torch.nn.Linear(1, 1), apir.Mesh(dp=2), timeout=20).weight.item())
        dist.barrier()
        dist.destroy_process_group()
    return weights


def test_a_restarted_job_finds_none_of_its_old_addresses():
    first, second = run_in_processes(start_three_times, 2, init=False, timeout=60)
    assert first == second and len(first) == 3


def test_a_rank_that_never_joins_is_named():
    with pytest.raises(RuntimeError, match="rank 1 did not join"):
        fresh_store(dist.HashStore(), 0, 2, timedelta(milliseconds=10))
