"""What a graph break costs: a Llama's step with an `.item()`, over the step of the same model captured whole.

    python benchmarks/graph_breaks.py [--quick] [--mesh fsdp=2] [--profile CASE]

It runs two ranks under torchrun. The cases take turns in the same processes, and each step counts on the slower rank.
Exits with 1 if a target is missed.
"""

import argparse
import cProfile
import os
import pstats
import statistics
import sys
import time
import warnings
from typing import Any

import llama
import torch
import torch.distributed as dist
import transformers
from contest import Timed, take_turns
from launch import join_ranks, run_ranks
from torch import Tensor, nn

import apir

TARGET, WARM_UP, ROUNDS = 1.25, 3, 8
CASES = ("captured", "in forward", "in a hook")


class Talkative(transformers.LlamaForCausalLM):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        self.last_loss = output.loss.item()
        return output


def note_largest(layer: Any, args: Any, output: Tensor) -> None:
    layer.largest = output.detach().abs().max().item()


def make_model(case: str, is_quick: bool) -> nn.Module:
    sizes: dict[str, Any] = {
        "vocab_size": llama.VOCABULARY,
        "num_hidden_layers": 2 if is_quick else llama.LAYERS,
        "hidden_size": 16 if is_quick else llama.WIDTH,
        "intermediate_size": 32 if is_quick else llama.HIDDEN,
        "num_attention_heads": 2 if is_quick else llama.HEADS,
    }
    torch.manual_seed(0)
    model = (Talkative if case == "in forward" else transformers.LlamaForCausalLM)(transformers.LlamaConfig(**sizes))
    if case == "in a hook":
        model.model.layers[1].register_forward_hook(note_largest)
    return model


class Side:
    def __init__(self, case: str, mesh: apir.Mesh, device: torch.device, is_quick: bool) -> None:
        self.model = apir.compile(make_model(case, is_quick).to(device), mesh)
        self._optimizer, self._device = llama.make_optimizer(self.model.parameters()), device
        self._ids = llama.make_batches(1, device)[0][0]
        self.loss = torch.zeros(())

    def timed_step(self) -> float:
        dist.barrier()
        start = time.perf_counter()
        loss = self.model(input_ids=self._ids, labels=self._ids).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.loss = loss.detach().cpu()
        return time.perf_counter() - start


def compare(mesh: str, device: torch.device, options: argparse.Namespace) -> list[str]:
    """Returns the cases that miss the target."""
    missed = []
    sides = {case: Side(case, apir.Mesh.parse(mesh), device, options.quick) for case in CASES}
    take_turns(sides.values(), range(1 if options.quick else WARM_UP))
    seconds: dict[Timed, list[float]] = take_turns(sides.values(), range(1 if options.quick else ROUNDS))
    for case, side in sides.items():
        torch.testing.assert_close(side.loss, sides["captured"].loss, rtol=1e-3, atol=0)
        ratio = statistics.median(own / other for own, other in zip(seconds[side], seconds[sides["captured"]]))
        missed += [f"{case} on {mesh}"] if ratio > TARGET else []
        if dist.get_rank() == 0:
            verdict = "" if case == "captured" else f"{ratio:.2f} times that (target {TARGET})"
            print(f"{mesh:8}{case:12}{1000 * statistics.median(seconds[side]):7.1f} ms  {verdict}", flush=True)
    if options.profile:
        with cProfile.Profile(time.process_time) as profile:
            take_turns([sides[options.profile]], range(ROUNDS))
        if dist.get_rank() == 0:
            pstats.Stats(profile).sort_stats("cumulative").print_stats(70)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a tiny model and one round, to see that it runs")
    parser.add_argument("--mesh", action="append", help="of two ranks; by default fsdp=2 and tp=2")
    parser.add_argument("--profile", choices=CASES)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        return run_ranks(2, sys.argv)
    warnings.simplefilter("ignore", apir.CaptureWarning)
    device = join_ranks()
    missed = [case for mesh in options.mesh or ("fsdp=2", "tp=2") for case in compare(mesh, device, options)]
    dist.destroy_process_group()
    if missed and not options.quick:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
