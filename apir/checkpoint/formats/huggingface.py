"""Hugging Face folders: their index of files, and the ways in which their names differ from a model's."""

from __future__ import annotations

import importlib
import json
import re
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import nn

from apir.checkpoint.boxes import Box
from apir.checkpoint.formats.safetensors import CheckedFile, SafetensorsReader
from apir.checkpoint.reader import Chunk, Reader
from apir.errors import Error
from apir.formats.documents import without_repeats

MAX_JSON_BYTES = 100_000_000
_IN_ORDER_OF_PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
)


class HuggingFaceReader(Reader):
    """The safetensors files that an index lists."""

    def __init__(self, path: Path) -> None:
        file_of = _read_weight_map(path)
        files = {file: SafetensorsReader(path.parent / file) for file in sorted(set(file_of.values()))}
        for name, file in file_of.items():
            if name not in files[file].tensors:
                raise Error(f"the index {path} says that {name!r} is in {file}, but it is not")
        self._readers = {
            name: each for file, each in files.items() for name in each.tensors if file_of.get(name) == file
        }
        super().__init__(path, {name: reader.tensors[name] for name, reader in self._readers.items()})

    def read(self, key: str, chunk: Chunk, boxes: list[Box]) -> None:
        self._readers[key].read(key, chunk, boxes)


def is_declared_quantized(path: Path) -> bool:
    """One file may hold weights whose scales are in another."""
    try:
        config = (path if path.is_dir() else path.parent) / "config.json"
        return bool(_read_json(config).get("quantization_config"))
    except Error:
        return False


def main_file(folder: Path) -> Path:
    for pattern in _IN_ORDER_OF_PREFERENCE:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            raise Error(
                f"{folder} has both {found[0].name} and {found[1].name}; name one file, or add the "
                "model.safetensors.index.json that lists the shards"
            )
        if found:
            return found[0]
    raise Error(f"{folder} has no .safetensors file; weights in other formats must be converted first")


def _read_weight_map(path: Path) -> dict[str, str]:
    file_of = _read_json(path).get("weight_map")
    if not isinstance(file_of, dict) or not all(isinstance(file, str) for file in file_of.values()):
        raise Error(f'{path} is not an index of shards: it needs a "weight_map" from tensor names to file names')
    for file in dict.fromkeys(file_of.values()):
        # By name alone, because Hugging Face's cache is made of links that lead out of the folder.
        # Windows's rules know both kinds of slash.
        if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise Error(f"the index {path} points outside its folder, to {file!r}")
    return file_of


def _read_json(path: Path) -> dict[str, Any]:
    file = CheckedFile.at(path)
    if file.size > MAX_JSON_BYTES:
        raise Error(f"{path} has {file.size} bytes, and the limit is {MAX_JSON_BYTES}")
    try:
        with file.open() as stream:
            parsed = json.loads(stream.read(), object_pairs_hook=partial(without_repeats, str(path)))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise Error(f"{path} is not a JSON object")
    return parsed


def match_names(model: nn.Module, stored: Collection[str], own: Collection[str]) -> dict[str, str]:
    """For each of the model's names that a stored tensor fits, the stored name."""
    renamed = _renamed_by_transformers(model, stored)
    spellings = [renamed, {name: name for name in stored}]
    # A model with a head keeps the base model under a prefix, and either loads the other's checkpoint.
    if prefix := getattr(model, "base_model_prefix", ""):
        for spelling in list(spellings):
            spellings.append({name: f"{prefix}.{new}" for name, new in spelling.items()})
            spellings.append({name: new.removeprefix(f"{prefix}.") for name, new in spelling.items()})
    matched: dict[str, str] = {}
    for spelling in spellings:
        used = set(matched.values())
        matched = {new: name for name, new in spelling.items() if new in own and name not in used} | matched
    return matched


def is_leftover(model: nn.Module, name: str, unsaved_buffers: Collection[str]) -> bool:
    """Whether an extra tensor is one that the model has since stopped saving.

    Such a buffer may have moved too, as rotary frequencies did from each layer to the model.
    """
    is_buffer = any(name.split(".")[-2:] == buffer.split(".")[-2:] for buffer in unsaved_buffers)
    return is_buffer or _declares(model, "_keys_to_ignore_on_load_unexpected", name)


def is_optional(model: nn.Module, name: str) -> bool:
    return _declares(model, "_keys_to_ignore_on_load_missing", name)


def _renamed_by_transformers(model: nn.Module, stored: Collection[str]) -> dict[str, str]:
    """Since version 5, that library keeps a table of how its models differ from their published checkpoints."""
    table = sys.modules.get("transformers.conversion_mapping")
    if table is None or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return {}
    loading = importlib.import_module("transformers.core_model_loading")
    changes = table.get_model_conversion_mapping(model)
    renamings = [change for change in changes if isinstance(change, loading.WeightRenaming)]
    converters = [change for change in changes if isinstance(change, loading.WeightConverter)]
    renamed = {}
    for name in sorted(stored, key=loading.dot_natural_key):
        renamed[name], converter = loading.rename_source_key(name, renamings, converters)
        if converter is not None:
            raise Error(
                f"transformers fuses, splits or reorders {name} as it loads it, which apir cannot do. Load the model "
                "once with from_pretrained, and write it with save_pretrained(folder, save_original_format=False)"
            )
    return renamed


def _declares(model: nn.Module, attribute: str, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in getattr(model, attribute, None) or ())
