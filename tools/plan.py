"""apir-plan: choose how to train a model on given machines, with no weights and no devices."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from apir.cost.cluster import GPUS, Cluster
from apir.driver.api import plan
from apir.errors import Error
from apir.formats import values
from apir.formats.documents import read_document
from apir.ir.mesh import Mesh
from apir.planner.plan import Plan, read_figures
from apir.strategy import Strategy

from .support import loading
from .support.diagnostics import CommandParser, exit_status, warnings_shown

MAX_COUNT = 2**24
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_PLAN_SUFFIXES = [".json", ".yaml", ".yml", ".html", ".htm"]
_FIGURES = {
    "memory": "80GB", "flops": "400T", "bandwidth": "300GB/s", "network_bandwidth": "50GB/s",
    "memory_bandwidth": "2TB/s",
}  # fmt: skip
MAX_LAYERS = 1024
_MAX_COUNTS = {"(layers?|blocks|depths?)$": MAX_LAYERS, "experts$": 2**14, "labels$": 2**20}
_COUNT = re.compile(r"^n(um)?_|_layers$|^depths?$")
DEFAULT_LENGTH = 2048
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OWN_FUNCTION = "write a function that returns the model and its inputs, and name it as file.py:function"


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status("apir-plan", _run, argv)


def _run(argv: Sequence[str]) -> int:
    options = _read_options(argv)
    # Standard output is for the plan alone, whatever a model prints.
    with contextlib.redirect_stdout(sys.stderr), warnings_shown("apir-plan"):
        chosen = _plan(options)
        for path in options.output:
            chosen.save(path)
        if options.trace:
            chosen.save_trace(options.trace)
    print(chosen, flush=True)
    return 0


def _read_options(argv: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser(
        prog="apir-plan", description=(__doc__ or "").partition(": ")[2].capitalize(), allow_abbrev=False
    )
    add = parser.add_argument_group("the model").add_argument
    add("input", help="file.py:function, or a Hugging Face config: its file, its folder or a name on the Hub")
    add("--batch-size", type=_count, metavar="N", help="for a config: the global batch size (default: one per device)")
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
    add("-o", "--output", action="append", default=[], metavar="FILE", help="plan.json or plan.html; may be repeated")
    add("--trace", metavar="FILE.json", help="the timeline as a Chrome trace")
    add("--traceback", action="store_true", help="show Python's traceback of an error")
    options = parser.parse_args(argv)
    if loading.is_python(options.input) and (options.batch_size or options.sequence_length or options.dtype):
        parser.error("--batch-size, --sequence-length and --dtype are for a config; a function returns its own batch")
    _check_outputs(options)
    return options


def _check_outputs(options: argparse.Namespace) -> None:
    """Before the search, which takes a while."""
    wanted = [(path, _PLAN_SUFFIXES) for path in options.output]
    if options.trace:
        wanted.append((options.trace, [".json"]))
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
        batch_size, dtype = options.batch_size or cluster.devices, options.dtype and getattr(torch, options.dtype)
        model, args, kwargs = example_from_config(options.input, batch_size, options.sequence_length, dtype)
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


def example_from_config(source: str, batch_size: int, length: int | None, dtype: torch.dtype | None) -> loading.Example:
    """A model on the meta device, and a batch for it.

    `source` is a Hugging Face config file, a folder that has one, or a name on the Hub. No remote code is run.
    """
    try:
        import transformers
    except ImportError:
        raise Error("a Hugging Face config needs the package transformers; install it") from None
    config = _read_config(transformers, source)
    text = config.get_text_config()
    if (layers := getattr(text, "num_hidden_layers", 0) or 0) > MAX_LAYERS:
        raise Error(f"{source} has {layers} layers; the limit is {MAX_LAYERS}")
    for each in (each for each in (config, text) if hasattr(each, "use_cache")):
        each.use_cache = False
    dtype = dtype or config.dtype or torch.float32
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    kind = next((each for each in named if inspect.isclass(each) and issubclass(each, torch.nn.Module)), None)
    with torch.device("meta"):
        model = (kind or _usual_class(transformers, config, source))(config).to(dtype).train()
        return model, (), _batch(model, batch_size, length, dtype)


def _read_config(transformers: Any, source: str) -> Any:
    path = Path(source).expanduser()
    if not path.exists() and not source.lower().endswith(".json") and _HUB_NAME.fullmatch(source):
        try:
            return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise Error(f"{source} is no file or folder, and no config of that name can be loaded: {cause}") from None
    document = read_document(path / "config.json" if path.is_dir() else path, typed=True)
    if not isinstance(name := document.get("model_type"), str):
        raise Error(f'{source} is no Hugging Face config: it has no "model_type"')
    if name not in transformers.CONFIG_MAPPING:
        raise Error(f"transformers {transformers.__version__} has no model type {name!r}; {_OWN_FUNCTION}")
    _check_counts(source, document)
    try:
        return transformers.CONFIG_MAPPING[name].from_dict(document)
    except Exception as error:
        raise Error(f"{source}: {' '.join(str(error).split())}") from None


def _check_counts(source: str, document: dict[str, Any]) -> None:
    """transformers makes an object for each of these, even on the meta device."""
    for name, value in document.items():
        if isinstance(value, dict):
            _check_counts(source, value)
        limits = [most for kind, most in _MAX_COUNTS.items() if _COUNT.search(str(name)) and re.search(kind, name)]
        for count in value if isinstance(value, list) else [value]:
            if limits and isinstance(count, int) and count > limits[0]:
                raise Error(f"{source} has {name}={count}; the limit is {limits[0]}")


def _usual_class(transformers: Any, config: Any, source: str) -> Any:
    for task in ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"):
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    raise Error(f'{source} names no "architectures" that transformers has; {_OWN_FUNCTION}')


def _batch(model: Any, batch_size: int, length: int | None, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    config, name = model.config, type(model).__name__
    labels: tuple[int, ...] = (batch_size,)
    if model.main_input_name == "input_ids" and "MultipleChoice" not in name:
        length = length or min(getattr(config.get_text_config(), "max_position_embeddings", 0) or 512, DEFAULT_LENGTH)
        batch = {"input_ids": torch.zeros(batch_size, length, dtype=torch.long)}
        labels = labels if "SequenceClassification" in name else (batch_size, length)
    elif model.main_input_name == "pixel_values" and "ImageClassification" in name:
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        batch = {"pixel_values": torch.zeros(batch_size, getattr(config, "num_channels", 3), *sides, dtype=dtype)}
    else:
        raise Error(f"apir-plan cannot make up a batch for {name}; {_OWN_FUNCTION}")
    if "labels" in inspect.signature(model.forward).parameters:
        batch["labels"] = torch.zeros(labels, dtype=torch.long)
    return batch


if __name__ == "__main__":
    sys.exit(main())
