"""Running a benchmark's ranks under torchrun, with one thread each, on loopback."""

import os
import subprocess
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist


def run_ranks(count: int, script: Sequence[str]) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    settings |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    if subprocess.run([*torchrun, *script], env=os.environ | settings).returncode:
        sys.exit("error: a rank failed; its traceback is above")


def join_ranks() -> torch.device:
    """In a rank: start the process group, on GPUs if there is one for each rank."""
    has_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["RANK"])) if has_gpus else torch.device("cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    return device
