"""The time of `generate()` on one rank, as a share of the uncompiled model's, with each kind of cache.

    python benchmarks/decoding.py [--quick] [--cache sliding] [--model small] [--profile]

The model is a tiny Mistral, whose step is mostly Python, as on a GPU. The two take turns, and the ratio is the
median of those of neighbouring rounds. Compiling is not timed. Exits with 1 if a ratio is over 1.
"""

import argparse
import copy
import cProfile
import pstats
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import apir

FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MODELS = {"quick": (1, 32, 64, 2, 1), "tiny": (4, 64, 128, 4, 2), "small": (4, 256, 704, 8, 4)}
VOCABULARY, BATCH, PROMPT, WINDOW = 1024, 2, 16, 8
CACHES: dict[str, tuple[int | None, str | None]] = {
    "dynamic": (None, None),
    "static": (None, "static"),
    "sliding": (WINDOW, None),
}
"""The model's window, and `cache_implementation`."""


def generators(cache: str, model_name: str, tokens: int) -> list[Callable[[], Any]]:
    """Of the uncompiled model and of the compiled one."""
    window, implementation = CACHES[cache]
    sizes: dict[str, Any] = dict(zip(FIELDS, MODELS[model_name]))
    config = transformers.MistralConfig(**sizes, vocab_size=VOCABULARY, sliding_window=window)
    model = transformers.MistralForCausalLM(config).eval()
    prompt = torch.randint(3, VOCABULARY, (BATCH, PROMPT))
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "cache_implementation": implementation}
    models = model, apir.compile(copy.deepcopy(model), apir.Mesh(dp=1))
    return [partial(each.generate, prompt, do_sample=False, pad_token_id=0, **options) for each in models]


def seconds(run: Callable[[], Any]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only to see that it runs")
    parser.add_argument("--cache", choices=list(CACHES), action="append")
    parser.add_argument("--model", choices=list(MODELS), default="tiny")
    parser.add_argument("--profile", action="store_true", help="show where the compiled model spends its time")
    args = parser.parse_args(argv)
    model, tokens, rounds = ("quick", 4, 1) if args.quick else (args.model, 64, 25)
    torch.manual_seed(0)
    print("| Cache | Uncompiled, ms a token | Compiled | Ratio |\n|---|--:|--:|--:|")
    missed = []
    for cache in args.cache or CACHES:
        plain, compiled = generators(cache, model, tokens)
        with warnings.catch_warnings(action="error", category=apir.CaptureWarning):
            if not torch.equal(plain(), compiled()):
                raise SystemExit(f"the tokens differ with a {cache} cache")
        times = [(seconds(plain), seconds(compiled)) for _ in range(rounds)]
        theirs, ours = (1000 * statistics.median(each) / tokens for each in zip(*times))
        ratio = statistics.median(own / other for other, own in times)
        print(f"| {cache} | {theirs:.2f} | {ours:.2f} | {ratio:.2f} |", flush=True)
        missed += [cache] if ratio > 1 else []
        if args.profile:
            with cProfile.Profile() as profile:
                compiled()
            pstats.Stats(profile).sort_stats("cumulative").print_stats(70)
    if missed and not args.quick:
        raise SystemExit(f"\nMissed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
