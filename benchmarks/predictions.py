"""Check the cost model's step time and peak memory, and the planner's choice, against real runs on two ranks.

Three models train under each configuration, taking turns step by step so that the machine's drift hits all alike.
The cluster is measured in the same processes, and nothing else about the runs enters a prediction. With `--again`,
it runs nothing and predicts the stored measurements with today's cost model.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from launch import join_ranks, run_ranks
from peak import peak_tensor_bytes
from prediction_models import CONFIGURATIONS, MODELS
from prediction_plot import write_plot

import apir
from apir.planner.exact import estimate
from apir.strategy import options_for_passes

RANKS, WARM_UP, STEPS = 2, 1, 13
TARGETS = {"step time": 0.15, "peak memory": 0.10, "choice": 0.05}
DOCS = Path(__file__).parents[1] / "docs"
Run = dict[str, Any]
Trainer = tuple[torch.nn.Module, Callable[[], None]]


def build(name: str, mesh: str, options: dict[str, Any], device: torch.device, quick: bool) -> Trainer:
    torch.manual_seed(0)
    with device:
        model, batch = MODELS[name](quick)
    apir.compile(model, apir.Mesh.parse(mesh), **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return model, step


def chosen_by_planner(name: str, cluster: apir.Cluster, quick: bool) -> tuple[str, dict[str, Any]]:
    with torch.device("meta"):
        model, batch = MODELS[name](quick)
    plan, defaults = apir.plan(model, cluster, batch), vars(apir.Strategy())
    options = {option: value for option, value in vars(plan.strategy).items() if value != defaults[option]}
    return str(plan.mesh), json.loads(json.dumps(options))


def largest(value: float) -> float:
    values: list[Any] = [None] * RANKS
    dist.all_gather_object(values, value)
    return max(values)


def measure_model(name: str, device: torch.device, quick: bool) -> tuple[apir.Cluster, list[Run]]:
    chosen = chosen_by_planner(name, apir.Cluster.measure(device), quick)
    listed = CONFIGURATIONS[name][: 2 if quick else None]
    runs: list[Run] = []
    trainers: list[Trainer] = []

    def build_and_keep(mesh: str, options: dict[str, Any]) -> Callable[[], None]:
        trainers.append(build(name, mesh, options, device, quick))
        return trainers[-1][1]

    for mesh, options in listed if chosen in listed else [*listed, chosen]:
        peak = largest(peak_tensor_bytes(partial(build_and_keep, mesh, options), device))
        run: Run = {"model": name, "mesh": mesh, "options": options, "chosen": (mesh, options) == chosen}
        runs.append(run | {"peak_memory": peak, "step_times": []})
    turns = 2 if quick else WARM_UP + STEPS
    for turn in range(turns):
        # A shared machine's speed drifts by a third within a minute, so it is measured in the midst of the steps.
        if turn == turns // 2:
            cluster = apir.Cluster.measure(device)
        for run, (_, step) in zip(runs, trainers):
            dist.barrier()
            start = time.perf_counter()
            step()
            seconds = largest(time.perf_counter() - start)
            run["step_times"] += [seconds] if quick or turn >= WARM_UP else []
    for run, (model, _) in zip(runs, trainers):
        found = apir.explain(model).estimate(cluster)
        run |= {"predicted_time": found.step_time, "predicted_memory": found.peak_memory}
    return cluster, runs


def run_rank(path: Path, quick: bool) -> None:
    device, clusters, runs = join_ranks(), {}, []
    for name in list(MODELS)[-1:] if quick else MODELS:
        cluster, own = measure_model(name, device, quick)
        clusters[name] = cluster.to_dict()
        runs += own
    if dist.get_rank() == 0:
        stored = {"version": 1, "quick": quick, "device": device.type, "clusters": clusters, "runs": runs}
        path.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
    dist.destroy_process_group()


def predict(run: Run, stored: dict[str, Any]) -> Run:
    with torch.device(stored["device"]):
        model, batch = MODELS[run["model"]](stored["quick"])
    module = apir.capture(model, apir.Mesh.parse(run["mesh"]), *batch)
    module.options |= options_for_passes(apir.Strategy(**run["options"]))
    apir.default_passes().without("lower-to-ranks").run(module)
    found = estimate(module, apir.Cluster.from_dict(stored["clusters"][run["model"]]))
    return {"predicted_time": found.step_time, "predicted_memory": found.peak_memory}


def judge(runs: list[Run]) -> bool:
    print("| model | mesh | options | step (ms) | predicted | peak (MiB) | predicted |\n|---|---|---|--:|--:|--:|--:|")
    for run in runs:
        run["step_time"] = statistics.median(run["step_times"])
        named = ", ".join(f"`{name}={json.dumps(value)}`" for name, value in run["options"].items())
        times = (f"{run[key] * 1e3:.0f}" for key in ("step_time", "predicted_time"))
        sizes = (f"{run[key] / 2**20:.1f}" for key in ("peak_memory", "predicted_memory"))
        cells = [run["model"], f"`{run['mesh']}`" + " (chosen)" * run["chosen"], named, *times, *sizes]
        print(f"| {' | '.join(cells)} |")
    fastest = {
        name: min(run["step_time"] for run in runs if run["model"] == name) for name in {r["model"] for r in runs}
    }
    errors = {
        "step time": [abs(run["predicted_time"] / run["step_time"] - 1) for run in runs],
        "peak memory": [abs(run["predicted_memory"] / run["peak_memory"] - 1) for run in runs],
        "choice": [run["step_time"] / fastest[run["model"]] - 1 for run in runs if run["chosen"]],
    }
    is_met = True
    for name, each in errors.items():
        judged, which = (statistics.median(each), "median") if name == "step time" else (max(each), "worst")
        is_met &= judged < TARGETS[name]
        target = f"{which} under {TARGETS[name]:.0%}"
        print(f"{name}: median {statistics.median(each):.1%}, worst {max(each):.1%}; the target is a {target}")
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=DOCS, help="for predictions.json and predictions.svg")
    parser.add_argument("--again", action="store_true", help="predict the stored measurements anew")
    parser.add_argument("--quick", action="store_true", help="one tiny model, to check this script; needs --output")
    arguments = parser.parse_args()
    if arguments.quick and arguments.output == DOCS:
        parser.error("--quick would replace the manual's figures; give --output")
    path = arguments.output / "predictions.json"
    if "RANK" in os.environ:
        return run_rank(path, arguments.quick)
    arguments.output.mkdir(parents=True, exist_ok=True)
    if not arguments.again:
        run_ranks(RANKS, [__file__, *sys.argv[1:]])
    stored = json.loads(path.read_text(encoding="utf-8"))
    runs = [run | predict(run, stored) if arguments.again else run for run in stored["runs"]]
    is_met = judge(runs)
    write_plot(runs, path.with_suffix(".svg"))
    if not is_met and not stored["quick"]:
        sys.exit("error: a target was missed")


if __name__ == "__main__":
    main()
