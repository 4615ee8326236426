"""Checking a checkpoint against a model, and copying it into the model's pieces."""

from __future__ import annotations

import zlib
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from torch import nn

from apir.errors import Error
from apir.tensor import type_of
from apir.weights.folder import is_declared_quantized, stored_tensors
from apir.weights.header import Stored
from apir.weights.initializing import Initialization
from apir.weights.names import is_leftover, is_optional, match_names
from apir.weights.quantized import check_scales, module_of
from apir.weights.reading import read_piece
from apir.weights.slots import Slot, listed, own_shards, slots_of, written


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Load:
    def __init__(self, sources: dict[Slot, Stored]) -> None:
        self._sources = sources
        self.slots = self.overwrites = list(sources)
        # Each machine may have its copy under another path.
        contents = [(slot.name, each.start, each.dtype, each.shape) for slot, each in sources.items()]
        self.identity = f"apir.load_weights of {len(sources)} tensors ({zlib.crc32(repr(contents).encode()):08x})"

    def run(self, blank: set[int], needless: Set[int]) -> list[Slot]:
        for slot, stored in sorted(self._sources.items(), key=lambda item: (item[1].file.path, item[1].start)):
            tensor = slot.tensor
            if id(tensor) not in needless and not tensor.is_meta:
                _check_shape(slot, stored)
                for at, piece in own_shards(tensor):
                    read_piece(stored, type_of(tensor), at, piece)
                written(tensor)
                blank.discard(id(tensor))
        return []


def plan_load(model: nn.Module, path: Path, strict: bool) -> tuple[list[Load | Initialization], Mismatch]:
    """It reads only headers, and changes nothing."""
    stored = stored_tensors(path)
    slots = {id(slot.tensor): slot for slot in reversed(slots_of(model))}
    # The state dict's names, since hooks may change them.
    saved = {name: slots[id(value)] for name, value in model.state_dict(keep_vars=True).items() if id(value) in slots}
    matched = match_names(model, stored, saved)
    sources = {slot: stored[matched[name]] for name, slot in saved.items() if name in matched}

    absent = {name: slot for name, slot in saved.items() if slot not in sources}
    missing = [name for name in absent if not is_optional(model, name)]
    saved_slots, used = set(saved.values()), set(matched.values())
    unsaved = [slot for slot in slots.values() if slot not in saved_slots]
    unsaved_names = [slot.name for slot in unsaved if not slot.is_parameter]
    extra = [name for name in stored if name not in used and not is_leftover(model, name, unsaved_names)]
    dtypes = {matched[name]: (sources[slot].dtype, slot.tensor) for name, slot in saved.items() if name in matched}
    # A module may have another name in the checkpoint than in the model.
    modules = {module_of(name): module_of(theirs) for name, theirs in matched.items()}
    lacking = [modules.get(module_of(name), module_of(name)) + name.rpartition(".")[2] for name in missing]
    check_scales(dtypes, {name: stored[name].dtype for name in extra}, lacking, is_declared_quantized(path))
    for slot, source in sources.items():
        _check_shape(slot, source)
    if strict and (missing or extra):
        problems = [f"it lacks {listed(missing)}"] if missing else []
        problems += [f"the model has no place for {listed(extra)}"] if extra else []
        raise Error(f"{path} does not fit the model: {'; '.join(problems)}. With strict=False, what fits is loaded")

    requests: list[Load | Initialization] = [Load(sources)]
    never_stored = [*unsaved, *(slot for name, slot in absent.items() if is_optional(model, name))]
    if to_make := [slot for slot in never_stored if slot.tensor.is_meta]:
        requests.append(Initialization(model, 0, None, only=to_make))
    return requests, Mismatch(missing, extra)


def _check_shape(slot: Slot, stored: Stored) -> None:
    if stored.shape != slot.tensor.shape:
        raise Error(
            f"{slot.name} has the shape {list(slot.tensor.shape)} in the model, "
            f"but {list(stored.shape)} in {stored.file.path}"
        )
