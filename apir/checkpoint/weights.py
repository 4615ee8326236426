"""`apir.load_weights` and `apir.save_weights`: published weights, checked against a model and put into its shards."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from apir.checkpoint import adapters
from apir.checkpoint.conversion import (
    Conversion,
    ConvertedReader,
    convert,
    extra_files,
    is_leftover,
    is_optional,
    is_pretrained,
    was_loaded,
)
from apir.checkpoint.formats.huggingface import HUB_OPTIONS, Folder
from apir.checkpoint.grafting import grafted
from apir.checkpoint.parts import MODEL, StatePart
from apir.checkpoint.quantized import Quantized, read_quantized
from apir.checkpoint.ranks import Ranks
from apir.checkpoint.reader import LoadRequest, check_scales, module_of
from apir.checkpoint.ties import differing_ties, untied
from apir.driver.api import initialized_module, world_of
from apir.driver.compiled import compiled_forward
from apir.driver.publishing import give_values, save_pretrained, save_state_dict, world_holding
from apir.errors import Error
from apir.frontend.inner_tensors import flat_state_dict
from apir.ir.mesh import Mesh
from apir.materialize.deferred import FillRequest, waiting_for
from apir.materialize.filling import awaits_values, submit
from apir.materialize.initialization import Initialization
from apir.materialize.slots import Slot, listed, slots_of
from apir.storage.paths import PathLike, is_path, path_of
from apir.strategy import Strategy, device_for


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Plan(NamedTuple):
    """Making one changes no weight."""

    requests: list[FillRequest]
    mismatch: Mismatch
    conversion: Conversion
    converted: nn.Module | None = None
    """The model of transformers whose tables were followed."""


def load_weights(
    model: nn.Module,
    path: PathLike,
    strict: bool = True,
    *,
    adapter_name: str | None = None,
    subfolder: str = "",
    variant: str | None = None,
    **hub_options: Any,
) -> Mismatch:
    """Load a file, a Hugging Face folder or a name on the hub, each rank reading only its own shards.

    The headers are checked now. On the meta device, the reading waits for the model's first call. It returns the
    `missing_keys` and `unexpected_keys`, which are an error if `strict`.
    """
    model = initialized_module(model)
    if not is_path(path):
        raise Error(f"apir.load_weights needs the path of a file or folder, not a {type(path).__name__}")
    for name in hub_options.keys() - HUB_OPTIONS:
        raise Error(f"apir.load_weights has no option {name!r}; those for the hub are {', '.join(HUB_OPTIONS)}")
    folder = Folder(path, extra_files(adapters.base_of(model)), subfolder, variant, **hub_options)
    had_values = not awaits_values(model)
    with contextlib.ExitStack() as undoing:
        if folder.adapter_config is None:
            plans = [_plan_base(model, folder, _unpack(model, folder, undoing), strict, undoing)]
        else:
            base = folder if folder.weights else _named_base(model, folder, hub_options)
            plans = _plan_with_adapter(model, base, folder, adapter_name, strict, undoing)
        submit(model, [request for plan in plans for request in plan.requests], world_of(model))
        if had_values:
            give_values(model)  # To the quantized layers that it has got.
    for plan in (plan for plan in plans if plan.converted is not None):
        plan.conversion.note_on(plan.converted)
    missing = [key for plan in plans for key in plan.mismatch.missing_keys]
    return Mismatch(missing, [key for plan in plans for key in plan.mismatch.unexpected_keys])


def save_weights(model: nn.Module, folder: PathLike, **options: Any) -> None:
    """Write a folder that `from_pretrained` opens. Every rank calls it, and none holds the whole model.

    The options are those of the model's `save_pretrained`. A model without one gets a `model.safetensors`.
    """
    model = initialized_module(model)
    if not is_path(folder) or folder == "":
        raise Error(f"apir.save_weights needs the path of a folder, not {folder!r:.40}")
    world = Ranks([StatePart((MODEL,), model)], "apir.save_weights").world
    if hasattr(type(model), "save_pretrained"):
        save_pretrained(model, (folder,), options, world)
    elif options:
        raise Error(f"apir.save_weights: {listed(options)} would be for save_pretrained, which the model does not have")
    else:
        save_state_dict(model, path_of(folder), world, "apir.save_weights")


def _named_base(model: nn.Module, folder: Folder, hub_options: dict[str, Any]) -> Folder | None:
    """An adapter's base model, if the model needs it: if it has no values, or neither adapters nor loaded weights."""
    asked = {id(slot.tensor) for request in waiting_for(model) for slot in request.slots}
    own = (slot for name, slot in _saved_slots(model).items() if adapters.name_in_base(model, name))
    is_blank = any(slot.tensor.is_meta and id(slot.tensor) not in asked for slot in own)
    is_fresh = is_pretrained(model) and not adapters.adapters_of(model) and not was_loaded(model)
    config, _ = folder.adapter
    if not (name := config.get("base_model_name_or_path")) or not (is_blank or is_fresh):
        return None
    if not isinstance(name, str) or "://" in name:
        raise Error(f"{folder.adapter_config} names the base {name!r}, which is not followed; load the base first")
    options: dict[str, Any] = hub_options | {"revision": config.get("revision")}
    base = Folder(name, extra_files(adapters.base_of(model)), **options)
    return base if base.weights else None


def _saved_slots(model: nn.Module) -> dict[str, Slot]:
    """By the state dict's names, since hooks may change them. A tied tensor has one slot."""
    slots, state = {id(slot.tensor): slot for slot in reversed(slots_of(model))}, model.state_dict(keep_vars=True)
    return {name: slots[id(value)] for name, value in flat_state_dict(state).items() if id(value) in slots}


def _plan_with_adapter(
    model: nn.Module, base: Folder | None, folder: Folder, name: str | None, strict: bool, undoing: contextlib.ExitStack
) -> list[_Plan]:
    (config, reader), present = folder.adapter, list(adapters.adapters_of(model))
    name = name or (present[0] if len(present) == 1 else "default")

    def plan(each: nn.Module, undoing: contextlib.ExitStack) -> list[_Plan]:
        # PEFT chooses its layers by those of the base.
        quantized = None if base is None else _unpack(each, base, undoing)
        if name not in present:
            adapters.add_adapter(each, config, name, str(folder))
        adapters.check_settings(each, config, name, str(folder.adapter_config))
        plans = [] if base is None or quantized is None else [_plan_base(each, base, quantized, strict, undoing)]
        conversion, own = adapters.convert_adapter(each, reader, name), _saved_slots(each)
        optional = {key for key, slot in own.items() if not (slot.is_parameter and adapters.is_own(each, key, name))}
        converted = ConvertedReader(reader, conversion.tensors)
        load, mismatch = _checked(converted, [*own.items()], optional, [*conversion.unused], strict, False)
        if name not in present:
            adapters.check_magnitudes(mismatch.missing_keys, str(reader.path))
        return [*plans, _Plan([load], mismatch, conversion)]

    if name not in present:
        with contextlib.ExitStack() as discarding:
            plan(adapters.blank_twin(model, str(folder)), discarding)
    return plan(model, undoing)


def _unpack(model: nn.Module, folder: Folder, undoing: contextlib.ExitStack) -> Quantized:
    """Give the model the quantized layers that the folder has, if any."""
    assert folder.weights is not None
    base, forward = adapters.base_of(model), compiled_forward(model)
    device = device_for(model, Mesh(), Strategy()) if forward is None else forward.home()[1]
    # A model that is whole in each process gets whole layers, since it may never be compiled.
    defers = awaits_values(model) or (forward is not None and world_holding(model.parameters()) is not None)
    quantized = read_quantized(base, folder.weights, folder.quantization, device, defers)
    if quantized.packed is not None:
        undoing.enter_context(grafted(model, quantized.packed, str(folder)))
    return quantized


def _plan_base(
    model: nn.Module, folder: Folder, quantized: Quantized, strict: bool, undoing: contextlib.ExitStack
) -> _Plan:
    stored, packed = folder.weights, quantized.packed
    assert stored is not None
    # Unless the file was saved from the model with its adapters, it knows neither them nor their wrappers.
    is_bare = all(adapters.name_in_base(model, key) == key for key in stored.tensors)
    inner = adapters.base_of(model) if is_bare else model
    names = {
        name: plain
        for name in _saved_slots(inner)
        if (plain := adapters.name_in_base(model, name) if is_bare else name)
    }

    def own_slots() -> list[tuple[str, Slot]]:
        return [(names[name], slot) for name, slot in _saved_slots(inner).items() if name in names]

    keys = stored.tensors.keys() - (packed.keys if packed else ())
    conversion = convert(inner, stored, keys, set(names.values()), quantized.dequantizer)
    if packed is not None:
        names = {name: plain for name, plain in names.items() if plain in packed.unread or not packed.has(plain)}
        conversion.tensors |= packed.unread
        conversion.applied = packed.applied
    reader = ConvertedReader(stored, conversion.tensors)
    for name, first in differing_ties(reader, own_slots()).items():
        problem = f"{first} and {name} are tied in the model, and differ in {reader.file_of(name)}"
        undoing.enter_context(untied(inner, next(key for key in names if names[key] == name), problem))

    own, saved = own_slots(), {id(slot.tensor) for slot in _saved_slots(model).values()}
    unsaved = list({id(s.tensor): s for s in reversed(slots_of(model)) if id(s.tensor) not in saved}.values())
    buffers = [slot.name for slot in unsaved if not slot.is_parameter]
    extra = [
        key for key, new in conversion.unused.items() if not any(is_leftover(inner, n, buffers) for n in {key, new})
    ]
    optional = {name for name, _ in own if is_optional(inner, name)}
    load, mismatch = _checked(reader, own, optional, extra, strict, bool(folder.quantization))

    requests: list[FillRequest] = [load]
    loaded = set(load.slots)
    never_stored = [*unsaved, *(slot for name, slot in own if name in optional and slot not in loaded)]
    if to_make := [slot for slot in never_stored if slot.tensor.is_meta]:
        requests.append(Initialization(model, 0, None, only=to_make))
    return _Plan(requests, mismatch, conversion, inner if is_pretrained(inner) else None)


def _checked(
    reader: ConvertedReader,
    own: list[tuple[str, Slot]],
    optional: Collection[str],
    extra: list[str],
    strict: bool,
    is_declared_quantized: bool,
) -> tuple[LoadRequest, Mismatch]:
    found, stored = [(name, slot) for name, slot in own if name in reader.tensors], reader.stored
    keys = {slot: name for name, slot in found}
    missing = list(dict.fromkeys(name for name, slot in own if slot not in keys and name not in optional))
    # A module may have another name in the file than in the model.
    modules = {module_of(name): module_of(reader.stored_name(name)) for name, _ in found}
    check_scales(
        {reader.stored_name(name): (reader.stored_dtype(name), slot.tensor) for name, slot in found},
        {key: stored.tensors[key].dtype for key in extra if key in stored.tensors},
        [modules.get(module_of(name), module_of(name)) + name.rpartition(".")[2] for name in missing],
        is_declared_quantized,
        f" in {stored.path}",
    )
    load = LoadRequest(reader, keys, "apir.load_weights")
    load.check_shapes()
    if strict and (missing or extra):
        problems = [f"it lacks {listed(missing)}"] if missing else []
        problems += [f"the model has no place for {listed(extra)}"] if extra else []
        raise Error(
            f"{stored.path} does not fit the model: {'; '.join(problems)}. With strict=False, what fits is loaded"
        )
    return load, Mismatch(missing, extra)
