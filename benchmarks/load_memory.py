"""Measure the peak resident memory of loading a Llama of 1 billion parameters from safetensors, on four processes.

Each process builds the model on the meta device, loads it and makes one call without gradients. Its peak must stay
under half of the weights' size plus the interpreter's own, which is the peak of a process that only imports and joins
the group. Exits with 1 on a miss, or if a weight or the logits are wrong.
It needs Linux, 4 GB of disk and 8 GB of memory.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from launch import run_ranks
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import apir

LAYERS = 20
IDS = torch.arange(32).view(4, 8) * 997
TOLERANCE = 1e-4
STATUS = Path("/proc/self/status")
INDEX = "model.safetensors.index.json"
MIB = 2**20


def meta_model(config: LlamaConfig) -> LlamaForCausalLM:
    with torch.device("meta"):
        return LlamaForCausalLM(config).eval()


def write_checkpoint(folder: Path, layers: int) -> int:
    """A Hugging Face folder, written one shard at a time. Returns the number of parameters."""
    sizes: dict[str, Any] = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }
    config = LlamaConfig(vocab_size=32000, num_hidden_layers=layers, use_cache=False, **sizes)
    config.save_pretrained(folder)
    parameters, shard_of = list(meta_model(config).named_parameters()), dict[str, str]()
    torch.manual_seed(0)
    for start in range(0, len(parameters), 10):
        # Matrices lie around 0, and the norms' scales around 1.
        shard = {name: torch.randn(p.shape).mul_(0.02).add_(p.dim() == 1) for name, p in parameters[start : start + 10]}
        save_file(shard, folder / f"{start}.safetensors")
        shard_of |= dict.fromkeys(shard, f"{start}.safetensors")
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return sum(parameter.numel() for _, parameter in parameters)


def peak_bytes() -> int:
    """Not `ru_maxrss`, which starts at the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", STATUS.read_text())[0])


def load(mesh: apir.Mesh, folder: Path) -> dict[str, object]:
    start = time.perf_counter()
    model = apir.compile(meta_model(LlamaConfig.from_pretrained(folder)), mesh, device="cpu")
    apir.load_weights(model, folder)
    with torch.no_grad():
        logits = model(input_ids=IDS).logits
    seconds, peak = time.perf_counter() - start, peak_bytes()

    shard_of, wrong = json.loads((folder / INDEX).read_text())["weight_map"], []
    for name, tensor in model.state_dict().items():
        if (whole := apir.full(tensor, rank=0)) is not None:
            with safe_open(folder / shard_of[name], "pt") as file:
                wrong += [] if torch.equal(whole, file.get_tensor(name)) else [name]
    held = sum(apir.local(parameter).nbytes for parameter in model.parameters())
    return {"peak": peak, "seconds": seconds, "held": held, "wrong": wrong, "logits": apir.full(logits)}


def run_rank(job: str, mesh: apir.Mesh, folder: Path) -> None:
    dist.init_process_group("gloo")
    dist.barrier()
    record = load(mesh, folder) if job == "load" else {"peak": peak_bytes()}
    torch.save(record, folder / f"{job}-{mesh.rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def measure(job: str, mesh: apir.Mesh, folder: Path) -> list[dict]:
    script = [__file__, f"--mesh={mesh}", f"--job={job}", f"--folder={folder}"]
    run_ranks(mesh.size, script)
    return [torch.load(folder / f"{job}-{rank}.pt") for rank in range(mesh.size)]


@torch.no_grad()
def uncompiled_logits(folder: Path) -> torch.Tensor:
    transformers.logging.disable_progress_bar()
    return LlamaForCausalLM.from_pretrained(folder)(input_ids=IDS).logits


def report(records: list[dict], target: int, expected: torch.Tensor) -> list[str]:
    """Print the table, and return what was missed."""
    print("| rank | own weights (MiB) | peak (MiB) | target (MiB) | load and first call (s) | logit error |")
    print("|--:|--:|--:|--:|--:|--:|")
    misses = []
    for rank, record in enumerate(records):
        error = ((record["logits"] - expected).abs().max() / expected.abs().max()).item()
        sizes = " | ".join(f"{size / MIB:.0f}" for size in (record["held"], record["peak"], target))
        print(f"| {rank} | {sizes} | {record['seconds']:.1f} | {error:.0e} |")
        misses += [f"{name} is not what the checkpoint holds" for name in record["wrong"]]
        if not error <= TOLERANCE:
            misses.append(f"rank {rank}: the logits differ from the uncompiled model's by {error:.1e}")
        if record["peak"] >= target:
            misses.append(f"rank {rank}: the peak is {(record['peak'] - target) / MIB:.0f} MiB over the target")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mesh", default="fsdp=4", help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=LAYERS, help="default: %(default)s, for 1 billion parameters")
    parser.add_argument("--job", help=argparse.SUPPRESS)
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
    if options.job:
        return run_rank(options.job, mesh, options.folder)

    with tempfile.TemporaryDirectory() as name:
        count = write_checkpoint(folder := Path(name), options.layers)
        weights = count * torch.float32.itemsize
        own = min(record["peak"] for record in measure("idle", mesh, folder))
        print(f"{count:,} parameters in float32 on {mesh}; torch {torch.__version__}, gloo")
        print(f"The weights take {weights / MIB:.0f} MiB, and the interpreter {own / MIB:.0f} MiB\n", flush=True)
        misses = report(measure("load", mesh, folder), weights // 2 + own, uncompiled_logits(folder))
    if misses:
        sys.exit("\n".join(["\nMissed:", *misses]))


if __name__ == "__main__":
    main()
