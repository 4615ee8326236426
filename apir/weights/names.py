"""The ways in which real checkpoints name tensors otherwise than the model does."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Collection

from torch import nn

from apir.errors import Error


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
