"""A model's `save_pretrained`, on a mesh.

The model's own method runs on rank 0, and decides the names, the files and the configs. Those of transformers and PEFT,
which it may be or call, are given lazy tensors, and a writer of safetensors that fetches them block by block.
"""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import itertools
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor, nn

from apir.comm import World
from apir.containers import map_tensors, tensors_in
from apir.driver.compiled import compiled_in
from apir.driver.first_rank import with_weights_on_first_rank
from apir.errors import Error
from apir.frontend.inner_tensors import flattened, is_wrapper, map_inner
from apir.materialize.filling import awaits_values
from apir.overrides import original_of, overridden
from apir.storage.fetched import lazy_of
from apir.storage.gathering import on_first_rank
from apir.storage.lazy import LazyTensor, blank
from apir.storage.paths import AnyPath, PathLike, RemotePath, durable, is_path, names_in, path_of
from apir.storage.progress import Progress, showing_progress
from apir.storage.safetensors import RANK_FILE, write_safetensors
from apir.storage.staging import move, staged
from apir.tensor import ShardedTensor
from apir.tune.job.settings import current_order

_LIBRARIES = {"transformers.modeling_utils": "PreTrainedModel", "peft.peft_model": "PeftModel"}
_NEED_REAL_WEIGHTS = ("path_initial_model_for_weight_conversion", "distributed_checkpoint")
_SHARD = re.compile(r"(.*?)(-\d{5}-of-\d{5})?\.safetensors")
_CARD = "README.md"
"""PEFT adds to the one that it finds."""
_WHAT = "save_pretrained, which every rank must call"


def save_pretrained(model: nn.Module, args: Any, kwargs: dict[str, Any], world: World | None = None) -> Any:
    """A trial writes nothing. With nothing sharded and no `world`, a process saves alone, as it would without apir."""
    if current_order() is not None:
        return None
    if not (given := tensors_in((args, kwargs))):
        give_values(model)
    world = world_holding(given or [*model.parameters(), *model.buffers()]) or world
    streams = bool(world or not given)

    def save(arguments: Any) -> Any:
        (args, kwargs), kind = arguments, cast(Any, type(model))
        with contextlib.ExitStack() as stack:
            takes_urls = streams and _can_stream(model, kind.save_pretrained, args, kwargs)
            if not takes_urls and args and is_path(args[0]) and isinstance(folder := path_of(args[0]), RemotePath):
                stack.enter_context(_reporting(folder, {}))
                stage: Any = stack.enter_context(staged(folder, _move_in, world is not None))
                args = str(stack.enter_context(_uploading_to(stage))), *args[1:]
            if streams:
                stack.enter_context(_streaming(kind, world is not None))
            return kind.save_pretrained(model, *args, **kwargs)

    if world is None:
        return save((args, kwargs))
    return with_weights_on_first_rank(model, (args, kwargs), save, world, _WHAT)


def save_state_dict(model: nn.Module, folder: AnyPath, world: World | None, what: str) -> None:
    """For a model that has no `save_pretrained`. A tied weight has its first name."""
    if current_order() is not None:
        return
    give_values(model)
    state = _checked(model.state_dict(keep_vars=True), folder)
    for name in (name for name, each in state.items() if not isinstance(each, Tensor) or is_wrapper(each)):
        raise Error(f"{what}: {name} is a {type(state[name]).__name__}, which safetensors cannot hold; use apir.save")
    first_names = {id(each): name for name, each in reversed(state.items())}
    distinct = {name: each for name, each in state.items() if first_names[id(each)] == name}

    def save(tensors: dict[str, LazyTensor]) -> None:
        with _reporting(folder, distinct) as progress, staged(folder, _move_in, world is not None) as stage:
            _write(stage / "model.safetensors", tensors, {"format": "pt"}, progress)

    on_first_rank(world_holding(distinct.values()) or world, distinct, save, what)


def give_values(model: nn.Module) -> None:
    """A model on the meta device may be saved before its first call."""
    for forward in compiled_in(model):
        if awaits_values(forward.model):
            forward.placing.give_values({}, *forward.home())


def world_holding(tensors: Iterable[Tensor]) -> World | None:
    inner = (each for _, each in flattened(("", each) for each in tensors))
    return next((each.world for each in inner if isinstance(each, ShardedTensor)), None)


@contextlib.contextmanager
def _streaming(kind: type, has_world: bool) -> Iterator[None]:
    """The libraries' writers of safetensors, which a model's own `save_pretrained` may call, fetch block by block."""

    def streamed(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def save(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if _can_stream(model, method, args, kwargs):
                return _stream(model, method, has_world, *args, **kwargs)
            return method(model, *args, **kwargs)

        return save

    with contextlib.ExitStack() as stack:
        for owner in (getattr(sys.modules[name], _LIBRARIES[name]) for name in _LIBRARIES if name in sys.modules):
            stack.enter_context(overridden(owner, "save_pretrained", streamed(original_of(owner, "save_pretrained"))))
        if importlib.util.find_spec("safetensors"):
            library = vars(importlib.import_module("safetensors.torch"))
            methods = (each for owner in kind.__mro__ for each in vars(owner).values() if inspect.isfunction(each))
            scopes = {id(each): each for each in (library, *(method.__globals__ for method in methods))}
            for scope, (name, replacement) in itertools.product(scopes.values(), _WRITERS.items()):
                if scope is library or getattr(scope.get(name), "__module__", None) == library["__name__"]:
                    stack.enter_context(overridden(scope, name, replacement))
        yield


def _save_file(tensors: Mapping[str, Tensor], filename: PathLike, metadata: Any = None) -> None:
    tensors = _checked(tensors, file := path_of(filename))
    with showing_progress(f"saving weights to {file}", sum(each.nbytes for each in tensors.values())) as progress:
        lazy = {name: each if is_wrapper(each) else lazy_of(each) for name, each in tensors.items()}
        write_safetensors(file, lazy, metadata, progress)


def _save_model(model: nn.Module, filename: PathLike, metadata: Any = None, force_contiguous: bool = True) -> None:
    """As in safetensors, a tied weight has the name that sorts first, and the metadata lists the others."""
    state = model.state_dict(keep_vars=True)
    kept = {id(state[name]): name for name in sorted(state, reverse=True)}
    dropped = {name: kept[id(each)] for name, each in state.items() if kept[id(each)] != name}
    _save_file({name: state[name] for name in kept.values()}, filename, dropped | (metadata or {}))


_WRITERS: dict[str, Callable[..., None]] = {"save_file": _save_file, "save_model": _save_model}


def _can_stream(model: nn.Module, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    if inspect.unwrap(method).__module__ not in _LIBRARIES or len(args) > 1 or any(map(kwargs.get, _NEED_REAL_WEIGHTS)):
        return False
    # Accelerate keeps offloaded weights outside the model.
    return {"cpu", "disk"}.isdisjoint(vars(model).get("hf_device_map", {}).values())


def _stream(
    model: nn.Module,
    method: Callable[..., Any],
    has_world: bool,
    save_directory: PathLike,
    state_dict: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    folder, own = path_of(save_directory), model.state_dict(keep_vars=True)
    state = _checked(own if state_dict is None else state_dict, folder)
    streamed = {name: each for name, each in state.items() if isinstance(each, Tensor) and not is_wrapper(each)}
    has_adapters = hasattr(model, "peft_config")
    wrappers = {} if has_adapters else {name: each for name, each in state.items() if is_wrapper(each)}
    lazy = state | {name: map_inner(lazy_of, each) for name, each in (streamed | wrappers).items()}
    with contextlib.ExitStack() as stack:
        total = {} if has_adapters else streamed | dict(flattened(wrappers.items()))
        progress = stack.enter_context(_reporting(folder, total))
        stage = stack.enter_context(staged(folder, _move_in, has_world))
        local = stage if isinstance(stage, Path) else stack.enter_context(_uploading_to(stage))
        if has_adapters and (card := folder / _CARD).is_file():
            (local / _CARD).write_bytes(card.read_bytes())

        def write(tensors: Mapping[str, Tensor], filename: str, metadata: Any = None) -> None:
            _write(stage / Path(filename).relative_to(local).as_posix(), tensors, metadata, progress)

        for library in filter(None, map(sys.modules.get, _LIBRARIES)):
            stack.enter_context(overridden(library, "safe_save_file", write))
        stack.enter_context(mock.patch.dict(vars(model), _answers(lazy, own)))
        if wrappers and (quantizer := getattr(model, "hf_quantizer", None)):
            flat = _taken_apart(quantizer, model, lazy)
            stack.enter_context(mock.patch.dict(vars(quantizer), get_state_dict_and_metadata=lambda _: flat))
        stack.enter_context(torch.inference_mode(False))
        return method(model, str(local), **options)


def _answers(state: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """In place of two of the model's methods. By the second, transformers finds the ties of meta tensors."""
    identities = defaultdict(object, own)
    return {"state_dict": lambda: dict(state), "get_parameter_or_buffer": identities.__getitem__}


def _taken_apart(quantizer: Any, model: nn.Module, state: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The quantizer names the inner tensors of wrappers, and accepts only ordinary tensors beside them."""
    lazy = {name: each for name, each in state.items() if isinstance(each, LazyTensor)}
    with mock.patch.dict(vars(model), state_dict=lambda: state | map_tensors(blank, lazy)):
        flat, metadata = quantizer.get_state_dict_and_metadata(model)
    return (state if flat is None else flat) | lazy, metadata


def _checked(state: Mapping[str, Any], folder: AnyPath) -> dict[str, Any]:
    for name in (name for name, each in state.items() if isinstance(each, Tensor) and each.is_meta):
        raise Error(f"cannot save weights to {folder}: {name} is on the meta device, and has no values")
    return dict(state)


@contextlib.contextmanager
def _reporting(folder: AnyPath, tensors: Mapping[str, Tensor]) -> Iterator[Progress]:
    if folder.is_file():
        raise Error(f"cannot save weights to {folder}: a file is in its place, and they need a folder")
    total = sum({id(each): each.nbytes for each in tensors.values()}.values())
    try:
        with showing_progress(f"saving weights to {folder}", total) as progress:
            yield progress
    except OSError as error:
        raise Error(f"cannot save weights to {folder}: {error}") from error


def _write(file: AnyPath, tensors: Mapping[str, Tensor], metadata: Any, progress: Progress) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_safetensors(file, tensors, metadata, progress)


def _move_in(stage: AnyPath, folder: AnyPath) -> None:
    """An index goes first and comes back last, so that no loader takes a mix of old and new shards."""
    new, old = names_in(stage), names_in(folder)
    stems = {match[1] for match in map(_SHARD.fullmatch, new) if match}
    # A variant's name is "model.fp16-00001-of-00002.safetensors", and its index "model.safetensors.index.fp16.json".
    indexes = {"{}.safetensors.index{}{}.json".format(*stem.partition(".")) for stem in stems}
    overwrites_shards = any(map(_SHARD.fullmatch, set(new).intersection(old)))
    for name in indexes.intersection(new, old) if overwrites_shards else ():
        _delete(folder / name)
    for name in sorted(new, key=lambda name: (name in indexes, not _SHARD.fullmatch(name))):
        move(stage / name, folder / name)
    for name in set(old).difference(new):
        match = _SHARD.fullmatch(name)
        if name in indexes or (match and ("model" if RANK_FILE.fullmatch(name) else match[1]) in stems):
            _delete(folder / name)


def _delete(file: AnyPath) -> None:
    with contextlib.suppress(FileNotFoundError):
        file.unlink()


@contextlib.contextmanager
def _uploading_to(folder: RemotePath) -> Iterator[Path]:
    """A local folder for the files that other code writes."""
    with tempfile.TemporaryDirectory() as name:
        yield (local := Path(name))
        for file in filter(Path.is_file, local.rglob("*")):
            with durable(folder / file.relative_to(local).as_posix()) as stream, open(file, "rb") as source:
                shutil.copyfileobj(source, stream)
