"""`apir.load_weights`: checking published weights against a model, and loading them into its shards."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from torch import nn

from apir.checkpoint.formats import open_weights
from apir.checkpoint.formats.huggingface import is_declared_quantized, is_leftover, is_optional, match_names
from apir.checkpoint.reader import LoadRequest, check_scales, module_of
from apir.driver.api import initialized_module, world_of
from apir.errors import Error
from apir.materialize.deferred import FillRequest
from apir.materialize.filling import submit
from apir.materialize.initialization import Initialization
from apir.materialize.slots import listed, slots_of


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_weights(model: nn.Module, path: str | os.PathLike[str], strict: bool = True) -> Mismatch:
    """Load a safetensors file or a Hugging Face folder, each rank reading only its own shards.

    The headers are checked now. On the meta device, the reading waits for the model's first call. It returns the
    `missing_keys` and `unexpected_keys`, which are an error if `strict`.
    """
    model = initialized_module(model)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"apir.load_weights needs the path of a file or folder, not a {type(path).__name__}")
    requests, mismatch = _plan(model, Path(os.path.expanduser(path)).absolute(), strict)
    submit(model, requests, world_of(model))
    return mismatch


def _plan(model: nn.Module, path: Path, strict: bool) -> tuple[list[FillRequest], Mismatch]:
    """It reads only headers, and changes nothing."""
    reader = open_weights(path)
    stored = reader.tensors
    slots = {id(slot.tensor): slot for slot in reversed(slots_of(model))}
    # The state dict's names, since hooks may change them.
    saved = {name: slots[id(value)] for name, value in model.state_dict(keep_vars=True).items() if id(value) in slots}
    matched = match_names(model, stored, saved)
    keys = {slot: matched[name] for name, slot in saved.items() if name in matched}

    absent = {name: slot for name, slot in saved.items() if slot not in keys}
    missing = [name for name in absent if not is_optional(model, name)]
    saved_slots, used = set(saved.values()), set(matched.values())
    unsaved = [slot for slot in slots.values() if slot not in saved_slots]
    unsaved_names = [slot.name for slot in unsaved if not slot.is_parameter]
    extra = [name for name in stored if name not in used and not is_leftover(model, name, unsaved_names)]
    dtypes = {matched[name]: (stored[keys[slot]].dtype, slot.tensor) for name, slot in saved.items() if name in matched}
    # A module may have another name in the checkpoint than in the model.
    modules = {module_of(name): module_of(theirs) for name, theirs in matched.items()}
    lacking = [modules.get(module_of(name), module_of(name)) + name.rpartition(".")[2] for name in missing]
    check_scales(dtypes, {name: stored[name].dtype for name in extra}, lacking, is_declared_quantized(path))
    load = LoadRequest(reader, keys, "apir.load_weights")
    load.check_shapes()
    if strict and (missing or extra):
        problems = [f"it lacks {listed(missing)}"] if missing else []
        problems += [f"the model has no place for {listed(extra)}"] if extra else []
        raise Error(f"{path} does not fit the model: {'; '.join(problems)}. With strict=False, what fits is loaded")

    requests: list[FillRequest] = [load]
    never_stored = [*unsaved, *(slot for name, slot in absent.items() if is_optional(model, name))]
    if to_make := [slot for slot in never_stored if slot.tensor.is_meta]:
        requests.append(Initialization(model, 0, None, only=to_make))
    return requests, Mismatch(missing, extra)
