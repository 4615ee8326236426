"""Time planning Llama-3, capture included, as a ratio to one make_fx trace of its forward and backward.

The models are on the meta device. Every sample has a fresh process, so apir's caches are cold; on both sides a trace of
a tiny model pays for PyTorch's lazy imports first. Exits with 1 if a ratio is above the target.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import transformers
from compile_time import time_trace
from torch import Tensor, nn

import apir

TARGET = 6


class Case(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    devices: int
    rows: int


CASES = {"8B": Case(32, 4096, 14336, 32, 64, 64), "70B": Case(80, 8192, 28672, 64, 1024, 1024)}
TINY = Case(1, 64, 128, 8, 2, 2)
VOCABULARY, KEY_HEADS, LENGTH = 128_256, 8, 2048


def build(case: Case) -> tuple[nn.Module, Tensor]:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=case.width,
        intermediate_size=case.hidden,
        num_hidden_layers=case.layers,
        num_attention_heads=case.heads,
        num_key_value_heads=KEY_HEADS,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).bfloat16().train(), torch.zeros(case.rows, LENGTH).long()


def sample(case: Case, plans: bool) -> tuple[float, str]:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    time_trace(*build(TINY))
    model, ids = build(case)
    if not plans:
        return time_trace(model, ids), ""
    start = time.perf_counter()
    plan = apir.plan(model, apir.Cluster.preset("h100", case.devices), {"input_ids": ids, "labels": ids})
    return time.perf_counter() - start, plan.summary()


def in_fresh_process(case: Case, plans: bool) -> tuple[float, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(sample, case, plans).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1, help="samples of each side (default: %(default)s)")
    parser.add_argument("--only", choices=CASES, help="one of the models")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to check the script; it has no target")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    cases = {"tiny": TINY} if options.quick else {options.only: CASES[options.only]} if options.only else CASES

    print(f"Medians of {options.rounds} fresh processes; torch {torch.__version__}, one CPU thread\n")
    print("| model | devices | make_fx trace (s) | apir.plan (s) | ratio | target | plan |")
    print("|---|--:|--:|--:|--:|--:|---|", flush=True)
    missed = []
    for name, case in cases.items():
        samples = [[in_fresh_process(case, plans) for plans in (False, True)] for _ in range(options.rounds)]
        trace, planning = (statistics.median(seconds for seconds, _ in side) for side in zip(*samples))
        figures = f"{trace:.1f} | {planning:.1f} | {planning / trace:.1f}"
        print(f"| {name} | {case.devices:,} | {figures} | {TARGET} | {samples[0][1][1]} |", flush=True)
        if planning > TARGET * trace and not options.quick:
            missed.append(name)
    if missed:
        sys.exit(f"\nMissed: planning {' and '.join(missed)} takes more than {TARGET} times one trace")


if __name__ == "__main__":
    main()
