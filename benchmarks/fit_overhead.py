"""Time what `Engine.fit` adds to a step of the plain loop, for the small Llama on two ranks of one thread each.

The two take turns on one model, in the same processes. The plain loop is handed ready batches; a step of `fit` is a
whole turn of its loop, with loading the rows, the history and the callbacks. A step's time is the slower rank's. Exits
with 1 if `fit` adds 3% or more.
"""

import argparse
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from launch import join_ranks, run_ranks
from llama import ROWS, make_batches, make_model, make_optimizer
from torch.utils.data import TensorDataset
from trainers import MICROBATCHES, RANKS, ordinary_loop

import apir

AXES = ("dp", "fsdp", "tp", "pp")
WARM_UP = 3
TARGET = 0.03


def take_turns(axis: str, rounds: int, device: torch.device) -> torch.Tensor:
    """The seconds of `fit` and of the plain loop, in each round."""
    model, batches = make_model(device), make_batches(WARM_UP + rounds, device)
    optimizer, microbatches = make_optimizer(model.parameters()), MICROBATCHES if axis == "pp" else None
    engine = apir.Engine(model, optimizer=optimizer, mesh=apir.Mesh(**{axis: RANKS}), microbatches=microbatches)
    plain_step, seconds, began = ordinary_loop(model, optimizer), [], time.perf_counter()

    def lap() -> None:
        nonlocal began
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
        dist.barrier()
        began = time.perf_counter()

    def between_steps(engine: apir.Engine, logs: dict[str, float]) -> None:
        lap()
        plain_step(*batches[engine.step - 1])
        lap()

    rows = TensorDataset(*(torch.cat(column).cpu() for column in zip(*batches)))
    engine.fit(rows, batch_size=ROWS, callbacks=[between_steps])
    slowest = torch.tensor(seconds, device=device).view(-1, 2)[WARM_UP:]
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.cpu()


def run_rank(axes: list[str], rounds: int) -> None:
    device, misses = join_ranks(), []
    for axis in axes:
        fit, plain = take_turns(axis, rounds, device).t()
        low, added, high = statistics.quantiles((fit / plain - 1).tolist(), method="inclusive")
        misses += [f"{axis}: fit adds {added:.1%}"] if added >= TARGET else []
        if dist.get_rank() == 0:
            times = f"{1000 * plain.median():.0f} | {1000 * fit.median():.0f}"
            print(f"| {axis}={RANKS} | {times} | {added:+.1%} ({low:+.1%} to {high:+.1%}) |", flush=True)
    is_first = dist.get_rank() == 0
    dist.barrier()
    dist.destroy_process_group()
    if misses and is_first:
        sys.exit("\n".join(["\nMissed:", *misses]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(AXES), metavar="AXES", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=30, help="timed steps of each side (default: %(default)s)")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    axes = [axis.strip() for axis in options.only.split(",")]
    if not set(axes) <= set(AXES):
        parser.error(f"--only takes some of {','.join(AXES)}, not {options.only!r}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    if options.as_rank:
        return run_rank(axes, options.rounds)
    print(f"Medians and quartiles of {options.rounds} steps; torch {torch.__version__}, {os.cpu_count()} CPU cores\n")
    print("| mesh | plain loop (ms) | fit (ms) | added |\n|---|--:|--:|--:|", flush=True)
    run_ranks(RANKS, [__file__, "--as-rank", f"--only={','.join(axes)}", f"--rounds={options.rounds}"])


if __name__ == "__main__":
    main()
