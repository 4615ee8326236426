"""Time a training step and a decoding step on two ranks of one thread each: apir against PyTorch's tool for each axis.

Exits with 1 if apir misses a target, or if any side's losses are not those of the uncompiled model.
"""

import argparse
import copy
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import decoders
import language_models
import torch
import torch.distributed as dist
from contest import Products, Side, Task, faster, take_turns
from launch import join_ranks, run_ranks
from llama import make_batches
from step_report import METHOD, Result, line_for, misses_of, tables_for
from trainers import RANKS, Trainer, ordinary_loop, own_rows, peers, with_apir

from apir.comm.connections import close_pools
from apir.kernels.memory import keep_freed_memory

PARTS, BACKENDS = ("dp", "fsdp", "tp", "pp", "decode"), ("eager", "inductor")
OTHER_SCHEDULES = ("zero-bubble", "zbv")
ROUNDS = {"llama": 12, "distilgpt2": 4}
LONGEST_HEAT = 3
DECODING_STEPS_PER_ROUND = 5
MOST_DECODED = 800  # distilgpt2 has 1,024 positions.
CHECKED_STEPS = 3  # Rounding differences grow with every update, so only the first steps can be held to a tolerance.

Pairs = dict[str, tuple[Side, Side]]
"""For each row of the table, apir's side and the peer's."""
Notes = dict[str, list[Any]]
"""What one backend's run leaves to the next: each model's expected losses, and the leaders of each set of heats."""


def make_task(name: str, device: torch.device, decodes: bool, heat: int, notes: Notes) -> Task:
    model = (language_models.from_hugging_face if decodes else language_models.for_training)(name, device)
    batches = make_batches(64, device)
    # The length of the cache becomes symbolic only after it has changed a few times.
    warm_up, checked = (8, 12) if decodes else (2, CHECKED_STEPS)
    if not (expected := notes.setdefault(f"{name}, {'decoding' if decodes else 'training'}", [])):
        step = (decoders.decoding_loop if decodes else ordinary_loop)(copy.deepcopy(model))
        expected += [step(*batch)[0].item() for batch in batches[:checked]]
    return Task(model, batches, expected, warm_up, heat)


def first_and_fastest(trainers: dict[str, Trainer], task: Task, leaders: list[str], needs_first: bool) -> list[Side]:
    """Each challenger meets the best so far, and `leaders` gains the winners. If it has some, there are no heats."""
    first, *challengers = trainers
    if leaders:
        best = [name for name in leaders if name in trainers][-1]
        names = [first, best] if needs_first else [best]
        made = {name: Side(name, trainers[name], task) for name in dict.fromkeys(names)}
        return [made[name] for name in names]
    sides = [Side(first, trainers[first], task)] * (1 + needs_first)
    leaders.append(first)
    for name in challengers:
        sides[-1] = faster(sides[-1], Side(name, trainers[name], task), task.heat)
        leaders.append(sides[-1].name)
    return sides


def training_pairs(name: str, axis: str, backend: str, task: Task, notes: Notes) -> Pairs:
    trainer = partial(with_apir, axis=axis, backend=backend)
    ours: dict[str, Trainer] = {"apir": trainer}
    if axis == "pp":
        ours = {f"apir, {each}": partial(trainer, schedule=each) for each in ("1f1b", *OTHER_SCHEDULES)}
    theirs = peers(axis, task.model.is_tied, backend == "inductor")
    # DTensor's plans differ in their losses, which compiling speeds up unequally. Other settings differ in traffic.
    heats = f"{name}, {axis}, {backend}" if axis == "tp" else f"{name}, {axis}"
    sides = [
        first_and_fastest(trainers, task, notes.setdefault(f"{heats}, {who}", []), axis == "pp")
        for who, trainers in (("apir", ours), ("peer", theirs))
    ]
    return dict(zip(("1f1b", "pp") if axis == "pp" else (axis,), zip(*sides)))


def decoding_pairs(task: Task) -> Pairs:
    theirs: dict[str, Trainer] = {"DTensor, split embedding": partial(decoders.with_dtensor, split_embedding=True)}
    if not task.model.config.tie_word_embeddings:
        theirs["DTensor, whole embedding"] = partial(decoders.with_dtensor, split_embedding=False)
    return {"decode": (Side("apir", decoders.with_apir, task), first_and_fastest(theirs, task, [], False)[0])}


def final(
    name: str, backend: str, task: Task, pairs: Pairs, rounds: int, products: Products | None, floor: Side | None
) -> list[Result]:
    sides = [side for pair in pairs.values() for side in pair]
    seconds = take_turns([*sides, *filter(None, [floor]), *filter(None, [products])], range(rounds))
    work = 6 * language_models.matrix_weights(task.model) * task.batches[0][0].numel()
    return [
        Result(
            model=name,
            backend=backend,
            row=row,
            names=[side.name for side in pair],
            seconds=[seconds[side] for side in pair],
            peaks=[side.peak_bytes for side in pair],
            errors=[side.loss_error() for side in pair],
            at_full_rate=work / products.operations * statistics.median(seconds[products]) if products else 0.0,
            floor=statistics.median(seconds[floor]) if floor else None,
        )
        for row, pair in pairs.items()
    ]


def measure(name: str, options: argparse.Namespace, device: torch.device, notes: Notes) -> Iterator[Result]:
    rounds, (backend,) = options.rounds or ROUNDS[name], options.backends
    heat = 1 if options.quick else min(max(rounds // 4, 1), LONGEST_HEAT)
    if axes := [part for part in options.only if part != "decode"]:
        task, products = make_task(name, device, False, heat, notes), Products(device, 64 if options.quick else 2048)
    for axis in axes:
        close_pools()  # Buffers that apir has kept from earlier sides would not be counted.
        pairs = training_pairs(name, axis, backend, task, notes)
        floor = Side("floor", own_rows, task) if (axis, backend) == ("dp", "eager") else None
        yield from final(name, backend, task, pairs, rounds, products, floor)
        del pairs, floor
    if "decode" in options.only and backend == "eager":
        close_pools()
        task = make_task(name, device, True, heat * DECODING_STEPS_PER_ROUND, notes)
        steps = min(rounds * DECODING_STEPS_PER_ROUND, MOST_DECODED)
        yield from final(name, backend, task, decoding_pairs(task), steps, None, None)


def run_rank(options: argparse.Namespace) -> None:
    device = join_ranks()
    keep_freed_memory()
    torch.backends.mkldnn.enabled = not options.no_onednn  # type: ignore[assignment]
    # Each tool and each stage's layers count as another version of the same compiled code.
    torch.compiler.config.recompile_limit = 256
    if options.quick:
        language_models.make_tiny()
    notes_file = options.write_records.with_name("notes")
    notes: Notes = json.loads(notes_file.read_text()) if notes_file.exists() else {}
    for name in options.models:
        for result in measure(name, options, device, notes):
            if dist.get_rank() == 0:
                print(line_for(result), flush=True)
                with options.write_records.open("a") as records:
                    print(json.dumps(result._asdict()), file=records)
                notes_file.write_text(json.dumps(notes))
    dist.barrier()
    dist.destroy_process_group()


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    lists = {"only": PARTS, "backends": BACKENDS, "models": language_models.NAMES}
    for name, known in lists.items():
        parser.add_argument(f"--{name}", default=",".join(known), metavar="NAMES", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, help=f"timed steps of each side (default: {ROUNDS})")
    parser.add_argument("--no-onednn", action="store_true", help="on AMD processors, give apir the peers' kernels")
    parser.add_argument("--quick", action="store_true", help="tiny models, to try the benchmark; only losses count")
    parser.add_argument("--write-records", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    for name, known in lists.items():
        given = [each.strip() for each in getattr(options, name).split(",")]
        if not set(given) <= set(known):
            parser.error(f"--{name} takes some of {','.join(known)}, not {getattr(options, name)!r}")
        setattr(options, name, list(dict.fromkeys(given)))
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    if options.only == ["decode"]:
        if "eager" not in options.backends:
            parser.error("decoding is timed with the eager backend only")
        options.backends = ["eager"]
    return options


def main() -> None:
    options = parse_options(sys.argv[1:])
    if options.write_records:
        return run_rank(options)
    has_gpus = torch.cuda.device_count() >= RANKS
    hardware = f"{torch.cuda.get_device_name()}, NCCL" if has_gpus else f"{os.cpu_count()} CPU cores, gloo"
    print(f"torch {torch.__version__}, {hardware}\n", flush=True)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each measurement of memory.
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder, "records")
        records.touch()
        failures = []
        for backend in (each for each in BACKENDS if each in options.backends):
            try:
                run_ranks(RANKS, [__file__, *sys.argv[1:], f"--backends={backend}", f"--write-records={records}"])
            except SystemExit as failure:  # What has been measured is still printed.
                failures.append(f"{backend}: {failure}")
        results = [Result(**json.loads(line)) for line in records.read_text().splitlines()]
    print(f"\n{tables_for(results)}\n\n{METHOD}")
    if misses := [*failures, *misses_of(results, only_losses=options.quick)]:
        sys.exit("\n".join(["\nMissed:", *misses]))


if __name__ == "__main__":
    main()
