"""Measure what each option does to the peak tensor memory of a training step, on two ranks.

The small Llama trains on a batch of 32 rows, where activations and state take similar shares. The figure is that of
the fuller rank, with weights, gradients and optimizer state.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from launch import join_ranks, run_ranks
from llama import make_batches, make_model
from peak import peak_tensor_bytes
from trainers import RANKS, ordinary_loop

import apir

BATCHES_JOINED = 4
CHOICES: list[tuple[str, dict[str, Any]]] = [
    ("dp", {}),
    ("dp", {"microbatches": 4}),
    *(("dp", {"recompute": level}) for level in ("core_attn", "full_attn", "full")),
    *(("fsdp", {"zero_stage": stage, "microbatches": 4}) for stage in (1, 2, 3)),
    ("fsdp", {}),
    ("fsdp", {"recompute": "full"}),
    ("tp", {}),
    ("tp", {"sequence_parallel": True}),
    ("sp", {}),
    *(("pp", {"schedule": name}) for name in ("gpipe", "1f1b", "interleaved", "zero-bubble", "zbv")),
]


def build(axis: str | None, options: dict[str, Any], device: torch.device) -> Callable[[], object]:
    model = make_model(device)
    if axis is not None:
        apir.compile(model, apir.Mesh(**{axis: RANKS}), **options)
    return partial(ordinary_loop(model), *map(torch.cat, zip(*make_batches(BATCHES_JOINED, device))))


def run_rank() -> None:
    device, whole = join_ranks(), 0
    for axis, options in [(None, dict[str, Any]()), *CHOICES]:
        peaks: list[Any] = [0] * RANKS
        dist.all_gather_object(peaks, peak_tensor_bytes(partial(build, axis, options, device), device))
        whole = whole or max(peaks)
        mesh = f"`{axis}={RANKS}`" if axis else "one device, without apir"
        named = ", ".join(f"`{name}={value!r}`".replace("'", '"') for name, value in options.items())
        if dist.get_rank() == 0:
            print(f"| {mesh} | {named} | {max(peaks) / 2**20:.0f} | {max(peaks) / whole:.2f} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if "RANK" in os.environ:
        return run_rank()
    print("| mesh | options | peak (MiB) | share |\n|---|---|--:|--:|", flush=True)
    run_ranks(RANKS, [__file__])


if __name__ == "__main__":
    main()
