"""`apir.load_weights` and `apir.save_weights`: published weights, checked against a model and put into its shards."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from apir.checkpoint import adapters
from apir.checkpoint.conversion import Conversion, ConvertedReader, convert, is_leftover, is_optional, is_pretrained
from apir.checkpoint.formats.huggingface import HUB_OPTIONS, Folder
from apir.checkpoint.parts import MODEL, StatePart
from apir.checkpoint.ranks import Ranks
from apir.checkpoint.reader import LoadRequest, Reader, check_scales, module_of
from apir.driver.api import initialized_module, world_of
from apir.driver.publishing import save_pretrained, save_state_dict
from apir.errors import Error
from apir.materialize.deferred import FillRequest, has_requests, waiting_for
from apir.materialize.filling import submit
from apir.materialize.initialization import Initialization
from apir.materialize.slots import Slot, listed, slots_of
from apir.storage.boxes import Box, split
from apir.storage.paths import PathLike, is_path, path_of

_APPLIED = "_weight_conversions"
"""Where `from_pretrained` notes how it converted the weights, for `save_pretrained` to undo."""
_ELEMENTS_COMPARED = 2**12


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Plan(NamedTuple):
    """Making one reads only headers, and changes nothing."""

    requests: list[FillRequest]
    mismatch: Mismatch
    conversion: Conversion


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
    folder = Folder(path, subfolder, variant, **hub_options)
    base, reader = folder, folder.weights()
    if folder.adapter_config is None:
        assert reader is not None
        plans = [_plan_base(model, reader, base, strict)]
    else:
        (config, adapter), present = folder.adapter(), list(adapters.adapters_of(model))
        name = adapter_name or (present[0] if len(present) == 1 else "default")
        if reader is None and config.get("base_model_name_or_path") and _lacks_base(model):
            options = {key: value for key, value in hub_options.items() if key != "revision"}
            base = Folder(config["base_model_name_or_path"], revision=config.get("revision"), **options)
            reader = base.weights()
        for each in [model] if name in present else [adapters.blank_twin(model, str(folder)), model]:
            if name not in present:
                adapters.add_adapter(each, config, name, str(folder))
            adapters.check_settings(each, config, name, str(folder.adapter_config))
            plans = [_plan_base(each, reader, base, strict)] if reader else []
            plans.append(_plan_adapter(each, adapter, name, strict))
    submit(model, [request for plan in plans for request in plan.requests], world_of(model))
    if reader is not None and is_pretrained(inner := adapters.base_of(model)):
        vars(inner)[_APPLIED] = plans[0].conversion.applied
    return Mismatch(*([key for keys in both for key in keys] for both in zip(*(plan.mismatch for plan in plans))))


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


def _lacks_base(model: nn.Module) -> bool:
    """Whether an adapter's base model must be loaded with it: if it has no values, or only its constructor's."""
    asked = {id(slot.tensor) for request in waiting_for(model) for slot in request.slots}
    own = _saved_slots(adapters.base_of(model))
    if any(s.tensor.is_meta and id(s.tensor) not in asked and adapters.name_in_base(model, n) for n, s in own.items()):
        return True
    return not adapters.adapters_of(model) and _APPLIED not in vars(model) and not has_requests(model)


def _saved_slots(model: nn.Module) -> dict[str, Slot]:
    """By the state dict's names, since hooks may change them. A tied tensor has one slot."""
    slots = {id(slot.tensor): slot for slot in reversed(slots_of(model))}
    return {name: slots[id(value)] for name, value in model.state_dict(keep_vars=True).items() if id(value) in slots}


def _plan_base(model: nn.Module, reader: Reader, folder: Folder, strict: bool) -> _Plan:
    own = [*_saved_slots(model).items()]
    inner = adapters.base_of(model)
    # Unless the file was saved from the model with its adapters, it knows neither them nor their wrappers.
    if adapters.adapters_of(model) and all(adapters.name_in_base(model, key) == key for key in reader.tensors):
        named = ((adapters.name_in_base(model, name), slot) for name, slot in _saved_slots(inner).items())
        own = [(name, slot) for name, slot in named if name]
    else:
        inner = model
    quantization = folder.config.get("quantization_config")
    conversion = convert(inner, reader, {name for name, _ in own}, quantization)
    saved = {id(slot.tensor) for slot in _saved_slots(model).values()}
    unsaved = list({id(s.tensor): s for s in reversed(slots_of(model)) if id(s.tensor) not in saved}.values())
    buffers = [slot.name for slot in unsaved if not slot.is_parameter]
    extra = [
        key for key, new in conversion.unused.items() if not any(is_leftover(inner, n, buffers) for n in {key, new})
    ]
    optional = {name for name, _ in own if is_optional(inner, name)}
    load, mismatch = _checked(reader, conversion, own, optional, extra, strict, bool(quantization))

    requests: list[FillRequest] = [load]
    loaded = set(load.slots)
    never_stored = [*unsaved, *(slot for name, slot in own if name in optional and slot not in loaded)]
    if to_make := [slot for slot in never_stored if slot.tensor.is_meta]:
        requests.append(Initialization(model, 0, None, only=to_make))
    return _Plan(requests, mismatch, conversion)


def _plan_adapter(model: nn.Module, reader: Reader, adapter: str, strict: bool) -> _Plan:
    conversion = adapters.convert_adapter(model, reader, adapter, model.state_dict(keep_vars=True))
    own = _saved_slots(model)
    optional = {
        name for name, s in own.items() if not (s.is_parameter and adapters.is_of_adapter(model, name, adapter))
    }
    load, mismatch = _checked(reader, conversion, [*own.items()], optional, [*conversion.unused], strict, False)
    return _Plan([load], mismatch, conversion)


def _checked(
    stored: Reader,
    conversion: Conversion,
    own: list[tuple[str, Slot]],
    optional: Collection[str],
    extra: list[str],
    strict: bool,
    is_declared_quantized: bool,
) -> tuple[LoadRequest, Mismatch]:
    reader = ConvertedReader(stored, conversion.tensors)
    found, keys = [(name, slot) for name, slot in own if name in reader.tensors], dict[Slot, str]()
    for name, slot in found:
        if (first := keys.setdefault(slot, name)) != name and not _begin_alike(reader, first, name):
            raise Error(
                f"{reader.file_of(name)} does not fit the model: {first} and {name} are tied in the model, and differ "
                "in the file. Give one of them a Parameter of its own, as tie_word_embeddings=False does"
            )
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


def _begin_alike(reader: Reader, *keys: str) -> bool:
    starts = []
    for key in keys:
        stored = reader.tensors[key]
        whole = Box(stored.chunks[0].offsets, torch.empty(stored.shape, device="meta"))
        start = torch.empty(next(split(whole, _ELEMENTS_COMPARED)).values.shape, dtype=torch.cdouble, device="cpu")
        reader.read(key, stored.chunks[0], [Box(whole.offsets, start)])
        starts.append(start)
    return starts[0].shape == starts[1].shape and torch.allclose(starts[0], starts[1], 0, 0, equal_nan=True)
