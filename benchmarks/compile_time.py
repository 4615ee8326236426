"""Time compiling, as a ratio to one make_fx trace of the model's forward and backward on fake tensors.

distilgpt2 on tp=2 costs its first training call less a later one, with both ranks embedded. Llama-3 8B, on the meta
device, goes from the model to the Python code of rank 0. Every sample is the CPU time of a process of its own, forked
once a trace of a tiny model has paid for PyTorch's lazy imports, so apir's caches are cold. The disk cache is off but
for its own row. A round takes about two minutes. Exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

import apir
from apir.codegen.python import python_source
from apir.driver.disk_cache import run_with_cache
from apir.passes.lowering.late import specialized
from apir.passes.registry import split_late
from apir.strategy import options_for_passes

SMALL = "distilbert/distilgpt2"
SMALL_BATCH = 2, 32  # So that the noise of running it stays far below the cost of compiling.
LARGE_BATCH = 4096, 2048
MESH, FEW_RANKS, MANY_RANKS = "fsdp=8,tp=8,pp=4", "fsdp=2,tp=2,pp=2", "fsdp=512,tp=8,pp=2"
DEPTHS, QUICK_DEPTHS = (8, 32, 80), (2, 3, 4)


class Row(NamedTuple):
    what: str
    against: str
    ours: list[float]
    theirs: list[float]
    target: float


def time_trace(model: nn.Module, ids: Tensor) -> float:
    def forward_and_backward(parameters: dict[str, Tensor], buffers: dict[str, Tensor], ids: Tensor) -> object:
        loss = torch.func.functional_call(model, (parameters, buffers), kwargs={"input_ids": ids, "labels": ids}).loss
        return loss, torch.autograd.grad(loss, list(parameters.values()))

    start = time.process_time()
    make_fx(forward_and_backward, tracing_mode="fake")(dict(model.named_parameters()), dict(model.named_buffers()), ids)
    return time.process_time() - start


def time_call(model: nn.Module, ids: Tensor) -> float:
    model.zero_grad()
    start = time.process_time()
    model(input_ids=ids, labels=ids).loss.backward()
    return time.process_time() - start


def time_first_call(model: nn.Module, ids: Tensor) -> float:
    start = time.process_time()
    model = apir.compile(model, apir.Mesh(tp=2))
    time_call(model, ids)
    first = time.process_time() - start
    return first - min(time_call(model, ids) for _ in range(2))


def small(side: Callable[[nn.Module, Tensor], float]) -> float:
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(SMALL).train(), torch.randint(100, SMALL_BATCH)
    time_call(model, ids)  # Weights are read from disk at their first use.
    model.zero_grad()
    return side(model, ids)


def llama(layers: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).bfloat16()


def trace_large(layers: int) -> float:
    return time_trace(llama(layers), torch.zeros(LARGE_BATCH, dtype=torch.long, device="meta"))


def compile_large(layers: int, mesh: str, cache: str = "off") -> float:
    os.environ["APIR_CACHE_DIR"] = cache
    model, ids = llama(layers), torch.zeros(LARGE_BATCH, dtype=torch.long)
    start = time.process_time()
    module = apir.capture(model, apir.Mesh.parse(mesh), input_ids=ids, labels=ids)
    module.options |= options_for_passes(apir.Strategy()) | {"ranks": (0,)}
    module.bound = {}
    early, late = split_late(apir.default_passes())
    run_with_cache(early, module)
    compile(python_source(specialized(module, late), 0), "rank 0", "exec")
    return time.process_time() - start


def in_own_process(sample: Callable[[], float]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(sample).result()


def in_turns(rounds: int, *samples: Callable[[], float]) -> list[list[float]]:
    return [list(each) for each in zip(*([in_own_process(sample) for sample in samples] for _ in range(rounds)))]


def measure_small(rounds: int) -> Row:
    ours, trace = in_turns(rounds, partial(small, time_first_call), partial(small, time_trace))
    return Row("distilgpt2, tp=2", "one trace", ours, trace, 8)


def measure_large(rounds: int, depths: tuple[int, int, int]) -> list[Row]:
    shallow, usual, deep = depths
    with tempfile.TemporaryDirectory() as cache:
        in_own_process(partial(compile_large, shallow, MESH, cache))
        hit, least, trace, middle, most, few, many = in_turns(
            rounds,
            partial(compile_large, shallow, MESH, cache),
            partial(compile_large, shallow, MESH),
            partial(trace_large, usual),
            *(partial(compile_large, layers, MESH) for layers in (usual, deep)),
            *(partial(compile_large, shallow, mesh) for mesh in (FEW_RANKS, MANY_RANKS)),
        )
    early = [(more - less) / (usual - shallow) for less, more in zip(least, middle)]
    late = [(more - less) / (deep - usual) for less, more in zip(middle, most)]
    return [
        Row(f"Llama-3 8B, {usual} layers, {MESH}", "one trace", middle, trace, 5),
        Row(f"each layer from {usual} to {deep}", f"each from {shallow} to {usual}", late, early, 1.25),
        Row(f"{shallow} layers on 8,192 ranks", "on 8 ranks", many, few, 1.15),
        Row(f"{shallow} layers, from the disk cache", "without it", hit, least, 0.8),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2, help="samples of each side (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="try the script once on a few layers, and judge nothing")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds = 1 if options.quick else options.rounds

    os.environ["APIR_CACHE_DIR"] = "off"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tiny = transformers.GPT2Config(vocab_size=100, n_embd=8, n_layer=1, n_head=2)
    time_trace(transformers.GPT2LMHeadModel(tiny), torch.randint(100, SMALL_BATCH))
    trace_large(1)

    print(f"Medians of {rounds} processes; torch {torch.__version__}, CPU time on one thread\n")
    print("| compiling | time (s) | against | time (s) | ratio | range of that ratio | target |")
    print("|---|--:|---|--:|--:|--:|--:|", flush=True)
    missed = []
    rows = measure_large(1, QUICK_DEPTHS) if options.quick else [measure_small(rounds), *measure_large(rounds, DEPTHS)]
    for what, against, ours, theirs, target in rows:
        time_taken, other = statistics.median(ours), statistics.median(theirs)
        ratios = [one / its for one, its in zip(ours, theirs)]
        figures = f"{time_taken / other:.2f} | {min(ratios):.2f} to {max(ratios):.2f} | {target}"
        print(f"| {what} | {time_taken:.2f} | {against} | {other:.2f} | {figures} |")
        missed += [what] if time_taken / other > target else []
    if missed and not options.quick:
        sys.exit(f"\nMissed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
