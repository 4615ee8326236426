"""Measure the peak resident memory of loading and saving a Mixtral of 1 billion parameters, on four processes.

Each process builds the model on the meta device, loads a published folder, whose experts transformers fuses, and makes
one call without gradients. It then writes the folder again with `apir.save_weights`. In both directions its peak must
stay within its own shards plus twice the largest tensor, beyond the interpreter's own memory, which is the peak of a
process that does the same with a tiny model. Exits with 1 on a miss, or if a weight or the logits are wrong.
It needs Linux, 8 GB of disk and 8 GB of memory.

With --packed, the model is a Llama in bitsandbytes' NF4, and overrides `save_pretrained` with code that reads vectors.
"""

import argparse
import ctypes
import importlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from launch import run_ranks
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, MixtralConfig
from transformers.core_model_loading import revert_weight_conversion

import apir
from apir.driver import placing
from apir.frontend.inner_tensors import flat_parameters

LAYERS, WIDTH, TINY_WIDTH = 20, 1024, 64
IDS = torch.arange(32).view(4, 8) * 97
TOLERANCE = 1e-4
STATUS = Path("/proc/self/status")
INDEX = "model.safetensors.index.json"
MIB = 2**20


class AnnotatedLlama(transformers.LlamaForCausalLM):
    def save_pretrained(self, *args: Any, **options: Any) -> None:
        super().save_pretrained(*args, **options)
        norms = {name: each.norm().item() for name, each in self.named_parameters() if each.dim() == 1}
        Path(args[0], "norms.json").write_text(json.dumps(norms))


def meta_model(config: Any) -> Any:
    """In training mode, since on some CPUs bitsandbytes repacks its weights for evaluation. There is no dropout."""
    with torch.device("meta"):
        return AnnotatedLlama(config) if isinstance(config, LlamaConfig) else AutoModelForCausalLM.from_config(config)


def in_nf4(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    if "_proj" not in name:
        return {name: weight}
    packed, state = importlib.import_module("bitsandbytes.functional").quantize_4bit(weight, quant_type="nf4")
    return {name: packed} | {f"{name}.{key}": each.clone() for key, each in state.as_dict(packed=True).items()}


def write_checkpoint(folder: Path, layers: int, width: int, is_packed: bool) -> tuple[int, list[int]]:
    """A Hugging Face folder, written one shard at a time. Returns the model's parameters, and its tensors' bytes."""
    sizes: dict[str, Any] = {"vocab_size": 4096, "num_hidden_layers": layers, "hidden_size": width, "use_cache": False}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4}
    config: Any = MixtralConfig(intermediate_size=2 * width, num_local_experts=8, **sizes)
    if is_packed:
        config = LlamaConfig(intermediate_size=16 * width, **sizes)
        config.quantization_config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    config.save_pretrained(folder)
    model, shard_of, stored = meta_model(config), dict[str, str](), []
    published = list(revert_weight_conversion(model, model.state_dict()).items())
    torch.manual_seed(0)
    for start in range(0, len(published), 30):
        # Matrices lie around 0, and the norms' scales around 1.
        shard = {name: torch.randn(p.shape).mul_(0.02).add_(p.dim() == 1) for name, p in published[start : start + 30]}
        if is_packed:
            shard = {key: each for item in shard.items() for key, each in in_nf4(*item).items()}
        save_file(shard, folder / f"{start}.safetensors")
        shard_of |= dict.fromkeys(shard, f"{start}.safetensors")
        stored += [each.nbytes for each in shard.values()]
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return model.num_parameters(), stored if is_packed else [parameter.nbytes for parameter in model.parameters()]


def restart_peak() -> float:
    """From what is resident now. Returns the time."""
    STATUS.with_name("clear_refs").write_text("5")
    return time.perf_counter()


def peak_and_seconds(start: float) -> tuple[int, float]:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", STATUS.read_text())[0]), time.perf_counter() - start


@torch.no_grad()
def load_and_save(mesh: apir.Mesh, folder: Path) -> dict[str, Any]:
    model = apir.compile(meta_model(AutoConfig.from_pretrained(folder)), mesh, device="cpu")
    record, fill, start = dict[str, Any](), placing.fill_at_placement, restart_peak()

    def fill_and_measure(*args: Any) -> None:
        """The first call loads the weights. What it gathers afterwards, to compute, is no part of that."""
        fill(*args)
        record["load"] = peak_and_seconds(start)

    with mock.patch.object(placing, "fill_at_placement", fill_and_measure):
        apir.load_weights(model, folder)
        record["logits"] = apir.full(model(input_ids=IDS).logits)
    # Nor is what the C library keeps of that.
    ctypes.CDLL(None).malloc_trim(0)
    start = restart_peak()
    apir.save_weights(model, folder / "saved")
    record["save"] = peak_and_seconds(start)
    return record | {"held": sum(apir.local(parameter).nbytes for parameter in flat_parameters(model).values())}


def run_rank(mesh: apir.Mesh, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    tiny = load_and_save(mesh, folder / "tiny")
    own = max(tiny["load"][0], tiny["save"][0]) - tiny["held"]
    torch.save(load_and_save(mesh, folder) | {"own": own}, folder / f"{mesh.rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def wrong_weights(folder: Path) -> list[str]:
    shard_of, wrong = json.loads((folder / INDEX).read_text())["weight_map"], []
    for name, shard in shard_of.items():
        with safe_open(folder / shard, "pt") as given, safe_open(folder / "saved" / "model.safetensors", "pt") as saved:
            wrong += [] if torch.equal(given.get_tensor(name), saved.get_tensor(name)) else [name]
    return [f"{name} was not saved as it was published" for name in wrong]


@torch.no_grad()
def uncompiled_logits(folder: Path) -> torch.Tensor:
    transformers.logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(folder / "saved").train()(input_ids=IDS).logits


def report(records: list[dict], largest: int, expected: torch.Tensor) -> list[str]:
    """Print the table, and return what was missed."""
    print("| rank | own shards (MiB) | limit (MiB) | load's peak (MiB) | save's peak (MiB) | load (s) | save (s) |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    misses = []
    for rank, record in enumerate(records):
        limit, peaks = record["held"] + 2 * largest, {job: record[job][0] - record["own"] for job in ("load", "save")}
        sizes = " | ".join(f"{size / MIB:.0f}" for size in (record["held"], limit, *peaks.values()))
        print(f"| {rank} | {sizes} | {record['load'][1]:.1f} | {record['save'][1]:.1f} |")
        error = ((record["logits"] - expected).abs().max() / expected.abs().max()).item()
        if not error <= TOLERANCE:
            misses.append(f"rank {rank}: the logits differ from the uncompiled model's by {error:.1e}")
        for job in (job for job, peak in peaks.items() if peak > limit):
            misses.append(f"rank {rank}: the {job}'s peak is {(peaks[job] - limit) / MIB:.0f} MiB over the limit")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mesh", default="fsdp=4", help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=LAYERS, help="default: %(default)s, for 1 billion parameters")
    parser.add_argument("--packed", action="store_true", help="a quantized model, with a save_pretrained of its own")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    try:
        mesh = apir.Mesh.parse(options.mesh)
    except apir.Error as error:
        parser.error(str(error))
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    if not STATUS.exists():
        parser.error(f"peak memory is read from {STATUS}, which only Linux has")
    if options.folder:
        return run_rank(mesh, options.folder)

    with tempfile.TemporaryDirectory() as name:
        count, sizes = write_checkpoint(folder := Path(name), options.layers, WIDTH, options.packed)
        write_checkpoint(folder / "tiny", options.layers, TINY_WIDTH, options.packed)
        print(f"{count:,} {'NF4' if options.packed else 'float32'} parameters on {mesh}; torch {torch.__version__}")
        print(f"The weights take {sum(sizes) / MIB:.0f} MiB, and the largest {max(sizes) / MIB:.0f} MiB", flush=True)
        run_ranks(mesh.size, [__file__, f"--mesh={mesh}", f"--folder={folder}"])
        records = [torch.load(folder / f"{rank}.pt") for rank in range(mesh.size)]
        print(f"Peaks are beyond the interpreter's own {records[0]['own'] / MIB:.0f} MiB\n")
        misses = report(records, max(sizes), uncompiled_logits(folder)) + wrong_weights(folder)
    if misses:
        sys.exit("\n".join(["\nMissed:", *misses]))


if __name__ == "__main__":
    main()
