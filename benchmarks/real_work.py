"""Train an unedited Hugging Face Llama as people do: bfloat16 autocast, a large vocabulary, long rows and a mask.

Without a GPU, or with several, it runs on two ranks. With one GPU it compares apir with PyTorch on that device.
Exits with 1 if apir misses a target, or if the sides' losses differ.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import real_trainers as ways
import torch
import torch.distributed as dist
from contest import Side, Task, take_turns
from launch import join_ranks, run_ranks
from torch import Tensor
from trainers import Trainer
from transformers import LlamaConfig, LlamaForCausalLM

from apir.comm.connections import close_pools

# Width, the MLP's width, layers, heads, key heads, vocabulary, and the length of each of the two rows.
SIZES = {
    "cpu": (512, 1536, 6, 8, 2, 49152, 2048),
    "cuda": (2048, 8192, 8, 16, 4, 49152, 4096),
    "quick": (32, 64, 2, 4, 2, 256, 64),
}
DOCUMENT_ENDS = (0.06, 0.17, 0.31, 0.44, 0.63, 0.71, 0.88)
CHECKED_STEPS = 3
TOLERANCE = 0.01
"""Of a loss, relative. The sides round to bfloat16 in different places."""
EAGER, INDUCTOR = "apir", "apir, Inductor"


@dataclass(frozen=True)
class Contest:
    axis: str
    peers: dict[str, Trainer]
    """The first is the stock tool, with which the others' losses are compared."""
    speed_ups: dict[str, tuple[str, float]]
    """For each of apir's sides, a peer and the least speed-up over it."""
    leaner_than: dict[str, str]
    is_packed: bool = False

    @property
    def trainers(self) -> dict[str, Trainer]:
        backends = {name: "inductor" if name == INDUCTOR else "eager" for name in self.speed_ups}
        return self.peers | {name: partial(ways.with_apir, axis=self.axis, backend=backends[name]) for name in backends}


def _against(axis: str, name: str, peer: Trainer, speed_up: float = 1.0, is_packed: bool = False) -> Contest:
    return Contest(axis, {name: peer}, {EAGER: (name, speed_up)}, {EAGER: name}, is_packed)


ON_TWO_RANKS = {
    "fsdp": Contest(
        "fsdp",
        {"FSDP2": ways.with_fsdp2, "expert": ways.as_an_expert},
        {EAGER: ("FSDP2", 1.25), INDUCTOR: ("expert", 1.1)},
        {EAGER: "expert", INDUCTOR: "expert"},
    ),
    "packed": _against("fsdp", "FSDP2", ways.with_fsdp2, 1.8, is_packed=True),
    "dp": _against("dp", "DistributedDataParallel", ways.with_ddp),
    "tp": _against("tp", "DTensor", ways.with_dtensor),
    "pp": _against("pp", "pipelining, 1F1B", ways.with_pipelining),
}
ON_ONE_GPU = {
    "one": Contest(
        "dp",
        {"uncompiled": ways.uncompiled, "torch.compile": ways.with_torch_compile, "expert": ways.as_an_expert},
        {EAGER: ("uncompiled", 1.0), INDUCTOR: ("torch.compile", 1.0)},
        {EAGER: "uncompiled", INDUCTOR: "torch.compile"},
    ),
    "one-packed": _against("dp", "uncompiled", ways.uncompiled, is_packed=True),
}
CONTESTS = ON_TWO_RANKS | ON_ONE_GPU


def make_model(sizes: tuple[int, ...], device: torch.device) -> LlamaForCausalLM:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    given: dict[str, Any] = dict(zip([*names.split(), "max_position_embeddings"], sizes))
    torch.manual_seed(0)
    with device:
        return LlamaForCausalLM(LlamaConfig(**given, tie_word_embeddings=True, use_cache=False))


def make_batch(sizes: tuple[int, ...], is_packed: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids, and positions if packed. Tokens follow Zipf's law, so that a wrong gradient shows in the next loss."""
    *_, vocabulary, length = sizes
    odds = 1 / torch.arange(1, vocabulary + 1).expand(2, -1)
    ids = torch.multinomial(odds, length, True, generator=torch.Generator().manual_seed(0))
    documents = torch.arange(length).tensor_split([int(length * end) for end in DOCUMENT_ENDS])
    positions = torch.cat([torch.arange(len(each)) for each in documents]).repeat(2, 1)
    return ids.to(device), positions[:, : length if is_packed else 0].to(device)


def race(name: str, options: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    contest, sizes = CONTESTS[name], SIZES["quick" if options.quick else device.type]
    close_pools()  # Buffers that apir has kept from earlier sides would not be counted.
    task = Task(make_model(sizes, device), [make_batch(sizes, contest.is_packed, device)], [], 2, 0)
    chosen = {side: each for side, each in contest.trainers.items() if not options.sides or side in options.sides}
    sides = [Side(side, trainer, task) for side, trainer in chosen.items()]
    for side, seconds in zip(sides, take_turns(sides, range(options.rounds)).values()):
        losses = side.mean_losses()[:CHECKED_STEPS]
        yield {"contest": name, "side": side.name, "seconds": seconds, "peak": side.peak_bytes, "losses": losses}


def resident_rise(side: str, options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """How far the fuller process's resident memory is above its start in a steady step. Linux only."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])

    sizes, start = SIZES["quick" if options.quick else device.type], status("VmRSS")
    step, batch = CONTESTS["fsdp"].trainers[side](make_model(sizes, device)), make_batch(sizes, False, device)
    step(*batch)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark, which compiling has raised.
    for _ in range(2):
        step(*batch)
    rise = torch.tensor(status("VmHWM") - start)
    dist.all_reduce(rise, dist.ReduceOp.MAX)
    return {"contest": "fsdp", "side": side, "resident": rise.item()}


def run_rank(options: argparse.Namespace) -> None:
    device = join_ranks()
    if options.float32:
        ways.matmul_dtype = torch.float32
    found = (
        [resident_rise(options.resident_of, options, device)]
        if options.resident_of
        else (record for name in options.only for record in race(name, options, device))
    )
    for record in found:
        if dist.get_rank() == 0:
            with options.write_records.open("a") as records:
                print(json.dumps(record), file=records)
    dist.barrier()
    dist.destroy_process_group()


def quartiles(ours: dict[str, Any], theirs: dict[str, Any]) -> list[float]:
    ratios = [peer / own for own, peer in zip(ours["seconds"], theirs["seconds"])]
    return statistics.quantiles(ratios, method="inclusive")


def table_for(results: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| contest | side | step (ms) | speed-up over the first | over the expert | tensors (MiB) | resident (MiB) |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, sides in results.items():
        for side, own in sides.items():
            peers = next(iter(sides.values())), sides.get("expert", own)
            gains = [
                "" if peer is own else "{1:.2f} ({0:.2f} to {2:.2f})".format(*quartiles(own, peer)) for peer in peers
            ]
            sizes = [f"{own[kind] / 2**20:,.0f}" if kind in own else "" for kind in ("peak", "resident")]
            cells = [name, side, f"{1000 * statistics.median(own['seconds']):,.1f}", *gains, *sizes]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def misses_of(name: str, sides: dict[str, Any], only_losses: bool) -> Iterator[str]:
    first, expected = next(iter(sides.items()))
    for side, own in sides.items():
        if not torch.tensor(own["losses"]).allclose(torch.tensor(expected["losses"]), TOLERANCE):
            yield f"{name}: the losses of {side} are {own['losses']}, and those of {first} {expected['losses']}"
    if only_losses:
        return
    for side, (peer, target) in CONTESTS[name].speed_ups.items():
        if {side, peer} <= sides.keys() and (gain := quartiles(sides[side], sides[peer])[1]) < target:
            yield f"{name}: {side} is {gain:.2f} times as fast as {peer}; the target is {target}"
    for side, peer in CONTESTS[name].leaner_than.items():
        if {side, peer} <= sides.keys():
            kind = "resident" if "resident" in sides[side] and "resident" in sides[peer] else "peak"
            if (ratio := sides[side][kind] / sides[peer][kind]) > 1:
                yield f"{name}: {side} takes {ratio:.2f} times the memory of {peer}"


def parse_options() -> argparse.Namespace:
    known = ON_ONE_GPU if torch.cuda.device_count() == 1 else ON_TWO_RANKS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known), help="some of the contests")
    parser.add_argument("--sides", nargs="+", help="some of the sides, by their names in the table")
    parser.add_argument("--rounds", type=int, help="timed steps of each side (default: 5, and 20 on a GPU)")
    parser.add_argument("--float32", action="store_true", help="no autocast, for a CPU without bfloat16 kernels")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to try the benchmark; only losses count")
    parser.add_argument("--write-records", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--resident-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds is None:
        options.rounds = 20 if torch.cuda.is_available() else 5
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    has_bfloat16 = torch.cuda.is_available() or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if not (has_bfloat16 or options.float32 or options.quick):
        parser.error("this CPU has no bfloat16 kernels, so a run would take hours; pass --float32")
    sides = list(dict.fromkeys(side for name in options.only for side in known[name].trainers))
    if unknown := set(options.sides or ()) - set(sides):
        parser.error(f"--sides takes some of {sides}, not {sorted(unknown)}")
    return options


def main() -> None:
    options = parse_options()
    if options.write_records:
        return run_rank(options)
    gpus = torch.cuda.device_count()
    hardware = f"{torch.cuda.get_device_name()}, NCCL" if gpus else f"{os.cpu_count()} CPU cores, gloo"
    print(f"torch {torch.__version__}, {hardware}\n", flush=True)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each measurement of memory.
    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder, "records")
        command = [__file__, *sys.argv[1:], f"--write-records={records}"]
        run_ranks(1 if gpus == 1 else 2, command)
        if "fsdp" in options.only and not gpus and sys.platform == "linux":
            for side in CONTESTS["fsdp"].trainers:
                if not options.sides or side in options.sides:
                    run_ranks(2, [*command, f"--resident-of={side}"])
        for record in map(json.loads, records.read_text().splitlines()):
            results.setdefault(record["contest"], {}).setdefault(record["side"], {}).update(record)
    print(table_for(results))
    if misses := [miss for name, sides in results.items() for miss in misses_of(name, sides, options.quick)]:
        sys.exit("\n".join(["\nMissed:", *misses]))


if __name__ == "__main__":
    main()
