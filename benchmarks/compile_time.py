"""Time compiling distilgpt2 for tp=2, as a ratio to one make_fx trace of its forward and backward on fake tensors.

Compiling costs the first training call less a later one, with both ranks embedded. Every sample has a fresh process,
so apir's caches are cold; on both sides a trace of a tiny model pays for PyTorch's lazy imports first. Exits with 1 if
the ratio is above the target.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

import apir

MODEL = "distilbert/distilgpt2"
ROWS, LENGTH = 2, 32  # A small batch, so that the noise of running it stays far below the cost of compiling.
TARGET = 8

Side = Callable[[nn.Module, Tensor], float]


def time_trace(model: nn.Module, ids: Tensor) -> float:
    def forward_and_backward(parameters: dict[str, Tensor], buffers: dict[str, Tensor], ids: Tensor) -> object:
        loss = torch.func.functional_call(model, (parameters, buffers), kwargs={"input_ids": ids, "labels": ids}).loss
        return loss, torch.autograd.grad(loss, list(parameters.values()))

    start = time.perf_counter()
    make_fx(forward_and_backward, tracing_mode="fake")(dict(model.named_parameters()), dict(model.named_buffers()), ids)
    return time.perf_counter() - start


def time_call(model: nn.Module, ids: Tensor) -> float:
    model.zero_grad()
    start = time.perf_counter()
    model(input_ids=ids, labels=ids).loss.backward()
    return time.perf_counter() - start


def time_compile(model: nn.Module, ids: Tensor) -> float:
    start = time.perf_counter()
    model = apir.compile(model, apir.Mesh(tp=2))
    time_call(model, ids)
    first = time.perf_counter() - start
    return first - min(time_call(model, ids) for _ in range(2))


def sample(side: Side) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ids = torch.randint(100, (ROWS, LENGTH))
    tiny = transformers.GPT2Config(vocab_size=100, n_embd=8, n_layer=1, n_head=2)
    time_trace(transformers.GPT2LMHeadModel(tiny), ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    time_call(model, ids)  # Weights are read from disk at their first use.
    model.zero_grad()
    return side(model, ids)


def in_fresh_process(side: Side) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(sample, side).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="samples of each side (default: %(default)s)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")

    print(f"Medians of {rounds} fresh processes; {MODEL}, torch {torch.__version__}, one CPU thread\n", flush=True)
    pairs = [(in_fresh_process(time_trace), in_fresh_process(time_compile)) for _ in range(rounds)]
    trace, compiling = map(statistics.median, zip(*pairs))
    ratio, ratios = compiling / trace, [ours / theirs for theirs, ours in pairs]
    print("| make_fx trace (s) | apir, tp=2 (s) | ratio | range of that ratio | target |")
    print("|--:|--:|--:|--:|--:|")
    print(f"| {trace:.2f} | {compiling:.2f} | {ratio:.1f} | {min(ratios):.1f} to {max(ratios):.1f} | {TARGET} |")
    if ratio > TARGET:
        sys.exit(f"\nMissed: compiling takes {ratio:.2f} times one trace, and the target is at most {TARGET}")


if __name__ == "__main__":
    main()
