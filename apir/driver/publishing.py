"""A model's `save_pretrained`, on a mesh.

The library's own method runs on rank 0, and decides the names, the files and the configs. It is given lazy tensors,
and a writer of safetensors that fetches them from the ranks block by block.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from apir.comm import World
from apir.containers import map_tensors, tensors_in
from apir.driver.compiled import compiled_in
from apir.driver.fallback.rerun import swapped
from apir.errors import Error
from apir.frontend.inner_tensors import flattened, inner_tensors, is_wrapper, map_inner
from apir.materialize.filling import awaits_values
from apir.overrides import overridden
from apir.storage.gathering import on_first_rank
from apir.storage.lazy import LazyTensor, blank
from apir.storage.paths import AnyPath, PathLike, RemotePath, durable, is_path, names_in, path_of
from apir.storage.progress import Progress, showing_progress
from apir.storage.safetensors import write_safetensors
from apir.storage.staging import move, staged
from apir.tensor import ShardedTensor, full
from apir.tune.job.settings import current_order

_LIBRARIES = ("transformers.modeling_utils", "peft.peft_model")
_NEED_REAL_WEIGHTS = ("path_initial_model_for_weight_conversion", "distributed_checkpoint")
_SHARD = re.compile(r"(.*?)(-\d{5}-of-\d{5})?\.safetensors")
_CARD = "README.md"
"""PEFT adds to the one that it finds."""
_WHAT = "save_pretrained, which every rank must call"


def save_pretrained(model: nn.Module, args: Any, kwargs: dict[str, Any], world: World | None = None) -> Any:
    """A trial writes nothing. With nothing sharded and no `world`, a process saves alone, as it would without apir."""
    if current_order() is not None:
        return None
    method, given = type(model).save_pretrained.__get__(model), tensors_in((args, kwargs))  # type: ignore[attr-defined]
    if not given:
        give_values(model)
    own = [] if given else [*model.parameters(), *model.buffers()]
    world = world_holding(given or own) or world
    if len(args) < 2 and (world or not given) and _can_stream(model, method, kwargs):
        return _stream(model, method, world, *args, **kwargs)
    if args and is_path(folder := args[0]) and isinstance(path_of(folder), RemotePath):
        raise Error(f"this model's save_pretrained can write only to a local folder, and {folder} is a URL")
    if world is None:
        return method(*args, **kwargs)
    # Other code may do anything with the weights, so it gets them in full.
    world.handshake(_WHAT)
    if any(inner_tensors(each) and not is_wrapper(each) and world_holding([each]) for each in own):
        raise Error("save_pretrained cannot gather quantized weights of this kind; call apir.uncompile(model) first")
    shards = {id(each): each.detach() for each in own if world_holding([each])}
    gathered = full((shards, args, kwargs), rank=0, device="cpu")

    def save(_: object) -> Any:
        with swapped(model, gathered[0]):
            return method(*gathered[1], **gathered[2])

    return on_first_rank(world, {}, save, _WHAT)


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


def _can_stream(model: nn.Module, method: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    if inspect.unwrap(method).__module__ not in _LIBRARIES or any(map(kwargs.get, _NEED_REAL_WEIGHTS)):
        return False
    # Accelerate keeps offloaded weights outside the model.
    return {"cpu", "disk"}.isdisjoint(vars(model).get("hf_device_map", {}).values())


def _stream(
    model: nn.Module,
    method: Callable[..., Any],
    world: World | None,
    save_directory: PathLike,
    state_dict: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    folder, own = path_of(save_directory), model.state_dict(keep_vars=True)
    state = _checked(own if state_dict is None else state_dict, folder)
    streamed = {name: each for name, each in state.items() if isinstance(each, Tensor) and not is_wrapper(each)}
    has_adapters = hasattr(model, "peft_config")
    wrappers = {} if has_adapters else {name: each for name, each in state.items() if is_wrapper(each)}
    streamed.update(flattened(wrappers.items()))
    # PEFT runs a prompt encoder, and saves what that returns.
    encoder = getattr(model, "prompt_encoder", nn.Module()) if has_adapters else nn.Module()
    encoding = full({id(each): each.detach() for each in encoder.parameters()})

    def save(tensors: dict[str, LazyTensor]) -> Any:
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(_reporting(folder, {} if has_adapters else streamed))
            stage = stack.enter_context(staged(folder, _move_in, world is not None))
            local = stage if isinstance(stage, Path) else stack.enter_context(_uploading_to(stage))
            if has_adapters and (card := folder / _CARD).is_file():
                (local / _CARD).write_bytes(card.read_bytes())

            def write(tensors: Mapping[str, Tensor], filename: str, metadata: Any = None) -> None:
                _write(stage / Path(filename).relative_to(local).as_posix(), tensors, metadata, progress)

            for library in filter(None, map(sys.modules.get, _LIBRARIES)):
                stack.enter_context(overridden(library, "safe_save_file", write))
            stack.enter_context(swapped(model, encoding))
            by_id = {id(each): tensors[name] for name, each in streamed.items()}
            lazy = {name: tensors.get(name, each) for name, each in state.items()}
            lazy |= {name: map_inner(lambda inner: by_id[id(inner)], each) for name, each in wrappers.items()}
            stack.enter_context(mock.patch.dict(vars(model), _answers(lazy, own)))
            if wrappers and (quantizer := getattr(model, "hf_quantizer", None)):
                flat = _taken_apart(quantizer, model, lazy)
                stack.enter_context(mock.patch.dict(vars(quantizer), get_state_dict_and_metadata=lambda _: flat))
            stack.enter_context(torch.inference_mode(False))
            return method(str(local), **options)

    return on_first_rank(world, streamed, save, _WHAT)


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
        if name in indexes or ((match := _SHARD.fullmatch(name)) and match[1] in stems):
            _delete(folder / name)


def _delete(file: AnyPath) -> None:
    with contextlib.suppress(FileNotFoundError):
        file.unlink()


@contextlib.contextmanager
def _uploading_to(folder: RemotePath) -> Iterator[Path]:
    """A local folder for the small files."""
    with tempfile.TemporaryDirectory() as name:
        yield (local := Path(name))
        for file in filter(Path.is_file, local.rglob("*")):
            with durable(folder / file.relative_to(local).as_posix()) as stream:
                stream.write(file.read_bytes())
