"""Time a training step of a small Llama on two ranks of one thread each: apir against PyTorch's tool for each axis.

All sides of an axis take turns in the same two processes, so they share threads, allocator and machine load. A step's
time is the slower rank's. The floor is the plain model on half the batch, with no traffic. Memory is that of
the fuller rank. Exits with 1 if apir misses a target, or if any side's losses are not those of the uncompiled model.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from launch import join_ranks, run_ranks
from llama import make_batches, make_model
from peak import peak_tensor_bytes
from trainers import PEERS, RANKS, Step, Trainer, ordinary_loop, own_rows, with_apir, with_apir_on_default_kernels

WARM_UP = 4
CHECKED_STEPS = 12  # Rounding differences grow with every update, so only the first steps can be held to a tolerance.
TOLERANCE = 1e-4
APIR, SAME_KERNELS, FLOOR = "apir", "apir, oneDNN off", "floor"
SPEED_UP = {"dp": 1.0, "fsdp": 1.3, "tp": 1.0, "pp": 1.0}
NO_MORE_MEMORY = ("fsdp",)


@dataclass
class Record:
    """One side's steps, warm-up included."""

    seconds: list[float] = field(default_factory=list)
    losses: list[list[float]] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def timed(self) -> list[float]:
        return self.seconds[WARM_UP:]

    @property
    def median(self) -> float:
        return statistics.median(self.timed)


def take_turns(trainers: dict[str, Trainer], rounds: int, device: torch.device) -> dict[str, Record]:
    steps: dict[str, Step] = {name: trainer(make_model(device)) for name, trainer in trainers.items()}
    records, names = {name: Record() for name in steps}, list(steps)
    for index, batch in enumerate(make_batches(WARM_UP + rounds, device)):
        # The order changes, so that no side always inherits the same neighbour's caches and heap.
        for name in names if index % 2 else reversed(names):
            dist.barrier()
            start = time.perf_counter()
            losses = steps[name](*batch)
            if device.type == "cuda":
                torch.cuda.synchronize()
            records[name].seconds.append(time.perf_counter() - start)
            records[name].losses.append([loss.item() for loss in losses])
    return records


def peak_of(trainer: Trainer, device: torch.device) -> int:
    def build() -> Callable[[], object]:
        return partial(trainer(make_model(device)), *make_batches(1, device)[0])

    return peak_tensor_bytes(build, device)


def run_rank(axis: str, rounds: int, folder: Path) -> None:
    device = join_ranks()
    trainers: dict[str, Trainer] = {
        APIR: partial(with_apir, axis=axis),
        SAME_KERNELS: partial(with_apir_on_default_kernels, axis=axis),
        **PEERS[axis],
        FLOOR: own_rows,
    }
    # Memory comes first, while apir has no buffers left from earlier steps that would go uncounted.
    peaks = {name: peak_of(trainer, device) for name, trainer in trainers.items() if name != SAME_KERNELS}
    records = take_turns(trainers, rounds, device)
    for name, record in records.items():
        record.peak_bytes = peaks.get(name, 0)
    (folder / f"{dist.get_rank()}.json").write_text(
        json.dumps({name: asdict(record) for name, record in records.items()})
    )
    dist.barrier()
    dist.destroy_process_group()


def has_gpus() -> bool:
    return torch.cuda.device_count() >= RANKS


def measure(axis: str, rounds: int) -> dict[str, Record]:
    """Launch the ranks and join their records."""
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(RANKS, [__file__, f"--only={axis}", f"--rounds={rounds}", f"--write-records={folder}"])
        ranks = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    return {name: join([Record(**rank[name]) for rank in ranks]) for name in ranks[0]}


def join(ranks: list[Record]) -> Record:
    return Record(
        [max(step) for step in zip(*(rank.seconds for rank in ranks))],
        [[loss for losses in step for loss in losses] for step in zip(*(rank.losses for rank in ranks))],
        max(rank.peak_bytes for rank in ranks),
    )


def uncompiled_losses(count: int) -> list[float]:
    device = torch.device("cuda" if has_gpus() else "cpu")
    step = ordinary_loop(make_model(device))
    return [step(*batch)[0].item() for batch in make_batches(count, device)]


def loss_error(record: Record, expected: list[float]) -> float:
    errors = [abs(statistics.fmean(losses) - loss) for losses, loss in zip(record.losses, expected)]
    return torch.tensor(errors).max().item()  # Python's max would drop a NaN.


def speed_up(ours: Record, theirs: Record) -> str:
    low, _, high = statistics.quantiles([b / a for a, b in zip(ours.timed, theirs.timed)], method="inclusive")
    return f"{theirs.median / ours.median:.2f} ({low:.2f} to {high:.2f})"


def report(axis: str, records: dict[str, Record], expected: list[float]) -> list[str]:
    """Print an axis's rows of the table, and return what it missed."""
    ours, misses = records[APIR], []
    for name, record in records.items():
        ratios = [
            "" if name in (APIR, SAME_KERNELS) else speed_up(records[own], record) for own in (APIR, SAME_KERNELS)
        ]
        error = None if name == FLOOR else loss_error(record, expected)
        if error is not None and not error <= TOLERANCE:
            misses.append(f"{axis}: the losses of {name} differ from the uncompiled model's by {error:.1e}")
        if name in PEERS[axis] and ours.median * SPEED_UP[axis] > record.median:
            misses.append(f"{axis}: apir is {record.median / ours.median:.3f} times as fast as {name}")
        if name in PEERS[axis] and axis in NO_MORE_MEMORY and ours.peak_bytes > record.peak_bytes:
            misses.append(f"{axis}: apir takes {ours.peak_bytes / record.peak_bytes:.3f} times the memory of {name}")
        figures = [
            f"{1000 * record.median:.0f}",
            *ratios,
            f"{record.peak_bytes / 2**20:.0f}" if record.peak_bytes else "",
        ]
        cells = [f"{axis}={RANKS}", name, *figures, "" if error is None else f"{error:.0e}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(PEERS), metavar="AXES", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=30, help="timed steps of each side (default: %(default)s)")
    parser.add_argument("--write-records", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    axes = [axis.strip() for axis in options.only.split(",")]
    if not set(axes) <= set(PEERS):
        parser.error(f"--only takes some of {','.join(PEERS)}, not {options.only!r}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    if options.write_records:
        return run_rank(options.only, options.rounds, options.write_records)

    hardware = f"{torch.cuda.get_device_name()}, NCCL" if has_gpus() else f"{os.cpu_count()} CPU cores, gloo"
    print(f"Medians of {options.rounds} steps; torch {torch.__version__}, {hardware}\n")
    print("| mesh | side | step (ms) | apir's speed-up | with oneDNN off | peak (MiB) | loss error |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    expected = uncompiled_losses(min(CHECKED_STEPS, WARM_UP + options.rounds))
    misses = [miss for axis in axes for miss in report(axis, measure(axis, options.rounds), expected)]
    if misses:
        sys.exit("\n".join(["\nMissed:", *misses]))


if __name__ == "__main__":
    main()
