"""From a bad bucket size, let `autotune` choose one for a job of two ranks, and compare that with a sweep.

The model is deep and narrow, so that a bucket for each of its many small gradients costs much of a step. First the job
trains until the tuner has chosen. Then it takes turns with a model for each size of the sweep, in the same processes,
to find the best of those. Last, the choice and that best take turns anew, since the winner of a sweep has also had
luck. A step's time is the slower rank's. Exits with 1 if the choice is 5% slower or more. It takes under 2 minutes.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from launch import join_ranks, run_ranks
from torch import Tensor, nn

import apir

RANKS, ROWS, WIDTH = 2, 8, 64
BAD_KIB = 1 / 8
SWEEP_KIB = (BAD_KIB, 16, 64, 128, 256, 512, 25 * 1024)
TARGET = 0.05

Step = Callable[[], None]


class Tower(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


def make_job(depth: int, device: torch.device, kib: float, autotune: bool | str = False) -> tuple[nn.Module, Step]:
    torch.manual_seed(0)
    model, x = Tower(depth).to(device), torch.randn(ROWS, WIDTH).to(device)
    apir.compile(model, apir.Mesh(dp=RANKS), bucket_mb=kib / 1024, autotune=autotune)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, foreach=True)

    def step() -> None:
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, step


def take_turns(steps: Sequence[Step], rounds: int, device: torch.device) -> Tensor:
    """Seconds, by round and job. The first step of each turn warms the caches."""
    seconds = torch.zeros(rounds, len(steps))
    for number in range(rounds):
        for index in random.Random(number).sample(range(len(steps)), len(steps)):
            steps[index]()
            dist.barrier()
            began = time.perf_counter()
            steps[index]()
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds[number, index] = time.perf_counter() - began
    dist.all_reduce(slowest := seconds.to(device), dist.ReduceOp.MAX)
    return slowest.cpu()


def tune(model: nn.Module, step: Step) -> tuple[str, int]:
    """The choice, and about how many steps it took."""
    for count in range(50, 5000, 50):
        for _ in range(50):
            step()
        if choice := str(apir.explain(model)).partition("autotune has chosen ")[2]:
            return choice.splitlines()[0], count
    sys.exit("error: the tuner has not chosen in 5,000 steps")


def run_rank(depth: int, rounds: int, autotune: bool | str) -> None:
    device = join_ranks()
    model, tuned = make_job(depth, device, BAD_KIB, autotune)
    began = time.perf_counter()
    choice, count = tune(model, tuned)
    took = time.perf_counter() - began
    steps = [make_job(depth, device, kib)[1] for kib in SWEEP_KIB]
    seconds = take_turns([*steps, tuned], rounds, device)
    shares = (seconds / seconds.median(1, keepdim=True).values).median(0).values
    best = int(shares[:-1].argmin())
    own, other = take_turns([tuned, steps[best]], 4 * rounds, device).t()
    low, ratio, high = statistics.quantiles((own / other).tolist(), method="inclusive")
    is_first = dist.get_rank() == 0
    dist.barrier()
    dist.destroy_process_group()
    if not is_first:
        return
    print("| bucket (KiB) | step (ms) | against the best |\n|---|--:|--:|")
    for label, median, share in zip((*(f"{kib:g}" for kib in SWEEP_KIB), "tuned"), seconds.median(0).values, shares):
        print(f"| {label} | {1000 * median:.1f} | {share / shares[best]:.2f} |")
    print(f"\nFrom {BAD_KIB:g} KiB, it chose {choice} within {count} steps and {took:.0f} s.")
    print(f"Against the sweep's best, {SWEEP_KIB[best]:g} KiB: {ratio:.3f} (quartiles {low:.3f} and {high:.3f})")
    if ratio >= 1 + TARGET:
        sys.exit(f"Missed: the choice is {ratio - 1:.1%} slower than the sweep's best")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--service", metavar="URL", help="use this `apir-tune serve` in place of autotune=True")
    parser.add_argument("--quick", action="store_true", help="a tiny run, to see that the script works")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    depth, rounds = (2, 5) if options.quick else (24, 50)
    if options.as_rank:
        return run_rank(depth, rounds, options.service or True)
    print(f"Medians of {rounds} steps; torch {torch.__version__}, {os.cpu_count()} CPU cores\n", flush=True)
    run_ranks(RANKS, [__file__, "--as-rank", *sys.argv[1:]])


if __name__ == "__main__":
    main()
