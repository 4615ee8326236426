"""Compare `apir-tune search` on a quarter of the candidates of examples/tune.yaml with trying them all.

Both run real trials on two ranks under the config's memory limit. The sweep prunes and predicts nothing. A machine's
speed drifts between trials, so the verdict does not come from them: all that came near the best take steps in turn
in one job, and then the leaders and the search's choice do so for longer. The target is at most 1.05 times the best.
It takes about 9 minutes on two cores.
"""

import argparse
import csv
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from launch import join_ranks, run_ranks

import apir
from apir.tune.launch.config import read_config
from apir.tune.search import Candidate
from apir_tools.tune import main as apir_tune

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TARGET, LEADERS, FIRST_ROUNDS, LAST_ROUNDS = 1.05, 3, 5, 31
HOPELESS = 1.6
"""No drift explains a step that took so many times as long as the sweep's best."""


def searched(config: dict[str, Any], folder: Path, *flags: str) -> list[dict[str, Any]]:
    """The trials."""
    (path := folder.with_suffix(".json")).write_text(json.dumps(config))
    if apir_tune(["search", str(path), "--output", str(folder), *flags]):
        sys.exit("error: the search failed")
    return list(json.loads((folder / "state.json").read_text())["trials"])


def compare(folder: Path, is_quick: bool) -> bool:
    config = yaml.safe_load((EXAMPLES / "tune.yaml").read_text()) | {"directory": str(EXAMPLES)}
    del config["limits"]["trials"]
    if is_quick:
        config["search"] = {"micro_batch_size": [4, 1]}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    config["env"] = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    start = time.monotonic()
    # The sweep's own times only sort out the hopeless, so a few steps are enough.
    swept = searched(config | {"prune": False, "predict": False, "metric": {"steps": 3}}, folder / "sweep")
    sweep_seconds, start = time.monotonic() - start, time.monotonic()
    tried = searched(config, folder / "search", "--max-trials", str(max(1, len(swept) // 4)))
    search_seconds = time.monotonic() - start

    choice = json.loads((folder / "search/best.json").read_text())["settings"]
    fit = sorted((each for each in swept if each["status"] == "ok"), key=lambda each: each["metric"])
    near = [each["settings"] for each in fit if each["metric"] <= HOPELESS * fit[0]["metric"]]
    rivals = [each for each in near if each != choice]
    (folder / "contest.json").write_text(json.dumps([choice, *rivals]))
    run_ranks(2, [__file__, "--output", str(folder), *["--quick"] * is_quick])
    with (folder / "contest.csv").open(newline="") as file:
        times = [(name, float(seconds)) for name, seconds in csv.reader(file)]
    best_name, best = min(times, key=lambda each: each[1])
    ratio, too_large = times[0][1] / best, sum(each["status"] == "out_of_memory" for each in swept)

    print("\n| | trials | out of memory | time (s) | choice | step (ms) |\n|---|--:|--:|--:|---|--:|")
    print(f"| all candidates | {len(swept)} | {too_large} | {sweep_seconds:.0f} | `{best_name}` | {best * 1e3:.1f} |")
    failed = sum(each["status"] == "out_of_memory" for each in tried)
    print(f"| search | {len(tried)} | {failed} | {search_seconds:.0f} | `{times[0][0]}` | {times[0][1] * 1e3:.1f} |")
    print(f"\nratio {ratio:.3f} (target {TARGET})")
    is_sound = len(fit) + too_large == len(swept) >= 24 and too_large > 0
    if not is_sound and not is_quick:
        print("the sweep must have 24 candidates or more, each of which fits or runs out, and some must run out")
    return is_quick or (is_sound and ratio <= TARGET)


def stepper(candidate: Candidate, device: torch.device) -> Callable[[], None]:
    sys.path.insert(0, str(EXAMPLES))
    from tune_job import BYTES, LENGTH, ROWS, Model

    torch.manual_seed(0)
    ids, labels = torch.randint(BYTES, (2, ROWS, LENGTH)).to(device)
    model = apir.compile(Model().to(device), candidate.mesh, **candidate.options)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(ids, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    return step


def in_turn(steps: Sequence[Callable[[], None]], rounds: int, device: torch.device) -> list[float]:
    """The median time of each, on the slower rank."""
    times = torch.zeros(len(steps), rounds, dtype=torch.float64)
    for turn in range(rounds):
        for index in ((each + turn) % len(steps) for each in range(len(steps))):
            dist.barrier()
            start = time.perf_counter()
            steps[index]()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[index, turn] = time.perf_counter() - start
    dist.all_reduce(times := times.to(device), dist.ReduceOp.MAX)
    return [statistics.median(each) for each in times.tolist()]


def run_rank(folder: Path, is_quick: bool) -> None:
    device, rows = join_ranks(), read_config(EXAMPLES / "tune.yaml").space.batch_size
    candidates = [Candidate(each, rows) for each in json.loads((folder / "contest.json").read_text())]
    steps = [stepper(each, device) for each in candidates]
    rough = in_turn(steps, 1 if is_quick else FIRST_ROUNDS, device)
    finalists = [0, *sorted(range(1, len(steps)), key=rough.__getitem__)[:LEADERS]]
    times = in_turn([steps[index] for index in finalists], 3 if is_quick else LAST_ROUNDS, device)
    if dist.get_rank() == 0:
        print("\nin turn:", *(f"{1e3 * t:8.1f} ms  {c}" for t, c in sorted(zip(rough, map(str, candidates)))), sep="\n")
        with (folder / "contest.csv").open("w", newline="") as file:
            csv.writer(file).writerows(zip((candidates[index] for index in finalists), times))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="two candidates, to see that it runs")
    parser.add_argument("--output", type=Path, metavar="DIR", help="keep the searches' files there")
    options = parser.parse_args()
    if "RANK" in os.environ:
        return run_rank(options.output, options.quick)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.output or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        sys.exit(0 if compare(folder, options.quick) else 1)


if __name__ == "__main__":
    main()
