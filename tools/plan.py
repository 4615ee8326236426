"""apir-plan: choose how to train a model on given machines, with no weights and no devices."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import inspect
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from apir.cost.cluster import Cluster
from apir.cost.presets import GPUS
from apir.errors import Error
from apir.formats import values
from apir.formats.documents import read_document
from apir.ir.mesh import Mesh
from apir.planner.api import plan
from apir.planner.plan import Plan, read_figures
from apir.strategy import Strategy

from . import loading
from .diagnostics import diagnose, exit_status
from .hugging_face import DEFAULT_LENGTH, example_from_config
from .options import Parser

MAX_COUNT = 2**24
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_FIGURES = {
    "memory": "80GB", "flops": "400T", "bandwidth": "300GB/s", "network_bandwidth": "50GB/s",
    "memory_bandwidth": "2TB/s",
}  # fmt: skip


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status("apir-plan", _run, argv)


def _run(argv: Sequence[str]) -> int:
    options = _read_options(argv)
    # Standard output is for the plan alone, whatever a model prints.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(diagnose(message, command="apir-plan").shown)
        chosen = _plan(options)
        for path in options.output:
            chosen.save(path)
        if options.trace:
            chosen.save_trace(options.trace)
    print(chosen, flush=True)
    return 0


def _read_options(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="apir-plan", description=(__doc__ or "").partition(": ")[2].capitalize(), allow_abbrev=False)
    add = parser.add_argument_group("the model").add_argument
    add("input", help="file.py:function, or a Hugging Face config: its file, its folder or a name on the Hub")
    add("--batch-size", type=_count, metavar="N", help="for a config: rows in a step (default: one for each device)")
    add("--sequence-length", type=_count, metavar="N", help=f"for a config (default: up to {DEFAULT_LENGTH})")
    add("--dtype", choices=_DTYPES, help="for a config (default: its own)")
    add("--no-meta", action="store_true", help="call the function as it is, and not on the meta device")

    add = parser.add_argument_group("the machines; each figure is for one device, and overrides --cluster").add_argument
    add("--cluster", metavar="NAME", help=f"{', '.join(GPUS)}, a .json or .yaml file, or measure for this machine")
    add("--devices", type=_count, metavar="N")
    add("--devices-per-node", type=_count, metavar="N")
    for name, example in _FIGURES.items():
        add(f"--{name.replace('_', '-')}", type=_quantity, metavar=example)
    add("--latency", type=float, metavar="SECONDS")

    add = parser.add_argument_group("the search and its results").add_argument
    add("--mesh", metavar="fsdp=8,tp=8", help="search only the rest")
    add("--strategy", metavar="FILE", help="a saved apir.Strategy, whose options are held fixed")
    add(
        "-o", "--output", action="append", default=[], metavar="FILE", help="plan.json or plan.html; it may be repeated"
    )
    add("--trace", metavar="FILE.json", help="the timeline as a Chrome trace")
    add("--traceback", action="store_true", help="show Python's traceback of an error")
    options = parser.parse_args(argv)
    if loading.is_python(options.input) and (options.batch_size or options.sequence_length or options.dtype):
        parser.error("--batch-size, --sequence-length and --dtype are for a config; a function returns its own batch")
    _check_outputs(options)
    return options


def _check_outputs(options: argparse.Namespace) -> None:
    """Before the search, which takes a while."""
    wanted = [(path, (".json", ".yaml", ".yml", ".html", ".htm")) for path in options.output] + [
        (options.trace, (".json",))
    ] * bool(options.trace)
    inputs = (options.input, os.path.join(options.input, "config.json"), options.cluster, options.strategy)
    taken = [Path(path).expanduser().resolve() for path in inputs if path]
    for name, suffixes in wanted:
        path = Path(name).expanduser().resolve()
        if Path(name).suffix.lower() not in suffixes:
            raise Error(f"{name}: the name must end in one of {', '.join(suffixes)}")
        if not path.parent.is_dir():
            raise Error(f"cannot write {name}: there is no folder {path.parent}")
        if path in taken:
            raise Error(f"{name} is also an input or another output; give it a name of its own")
        taken.append(path)


def _plan(options: argparse.Namespace) -> Plan:
    mesh = None if options.mesh is None else Mesh.parse(options.mesh)
    strategy = None if options.strategy is None else Strategy.load(options.strategy)
    cluster = _cluster(options, mesh)
    if loading.is_python(options.input):
        model, args, kwargs = loading.call_function(options.input, on_meta=not options.no_meta)
    else:
        rows, dtype = options.batch_size or cluster.devices, options.dtype and getattr(torch, options.dtype)
        model, args, kwargs = example_from_config(options.input, rows, options.sequence_length, dtype)
        print("the batch:", ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in kwargs.items()))
    if args and kwargs:
        kwargs = dict(zip(inspect.signature(model.forward).parameters, args)) | kwargs
    return plan(model, cluster, kwargs or args, mesh=mesh, strategy=strategy)


def _cluster(options: argparse.Namespace, mesh: Mesh | None) -> Cluster:
    names = ("devices", "devices_per_node", *_FIGURES, "latency")
    given: dict[str, Any] = {name: value for name in names if (value := getattr(options, name)) is not None}
    name, by_mesh = options.cluster, dict[str, Any]({"devices": mesh.size} if mesh else {})
    if name is None:
        if missing := [each for each in ("devices", "memory", "flops", "bandwidth") if each not in by_mesh | given]:
            flags = ", ".join(f"--{each}" for each in missing)
            raise Error(f"describe the machines: give {flags}, or a preset as in --cluster h100 --devices 8")
        return Cluster(**by_mesh | given)
    if name == "measure":
        figures = by_mesh | given
        return dataclasses.replace(Cluster.measure(), **{"devices_per_node": figures.get("devices", 1)} | figures)
    if Path(name).suffix.lower() in (".json", ".yaml", ".yml"):
        document = read_document(Path(name))
        try:
            return Cluster.from_dict(by_mesh | read_figures(document) | given)
        except Error as error:
            raise Error(f"{name}: {error}") from None
    return Cluster.preset(name, **by_mesh | given)


def _count(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= MAX_COUNT):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to {MAX_COUNT}")
    return int(text)


def _quantity(text: str) -> float:
    try:
        return values.amount("it", text)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


if __name__ == "__main__":
    sys.exit(main())
