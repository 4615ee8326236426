"""From the tensors in a file to a model's, by transformers' own tables and code, which run on lazy tensors."""

from __future__ import annotations

import copy
import importlib
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from apir.checkpoint.reader import Chunk, Reader, StoredTensor
from apir.errors import Error
from apir.materialize.slots import listed
from apir.storage.boxes import Box
from apir.storage.lazy import LazyTensor, NotLazy, Source, as_lazy, blank, computed, lazy
from apir.storage.paths import AnyPath

_APPLIED = "_weight_conversions"


@dataclass(frozen=True)
class InFile(Source):
    reader: Reader
    key: str

    def read(self, boxes: list[Box]) -> None:
        """A file of weights has each tensor in one chunk."""
        self.reader.check_readable(self.key)
        self.reader.read(self.key, self.reader.tensors[self.key].chunks[0], boxes)


def lazy_tensors(reader: Reader) -> dict[str, LazyTensor]:
    return {key: lazy(InFile(reader, key), each.shape, each.dtype) for key, each in reader.tensors.items()}


class ConvertedReader(Reader):
    """Its tensors have the model's names, and are made of another reader's."""

    def __init__(self, stored: Reader, tensors: Mapping[str, Tensor]) -> None:
        self.stored, self._lazy = stored, {name: as_lazy(each) for name, each in tensors.items()}
        self.origins = {
            name: [leaf.key for leaf in each.leaves() if isinstance(leaf, InFile)] for name, each in self._lazy.items()
        }
        places = {key: place for place, key in enumerate(stored.tensors)}
        converted = {}
        for name in sorted(self._lazy, key=lambda name: places.get(self.stored_name(name), 0)):
            for key in self.origins[name]:
                stored.check_readable(key)
            shape, first = tuple(self._lazy[name].shape), [stored.tensors[key].chunks for key in self.origins[name][:1]]
            converted[name] = StoredTensor(
                self._lazy[name].dtype, shape, "cpu", [Chunk((0,) * len(shape), shape, first)]
            )
        super().__init__(stored.path, converted)

    def read(self, key: str, chunk: Chunk, boxes: list[Box]) -> None:
        self._lazy[key].read(boxes)

    def stored_name(self, key: str) -> str:
        return next(iter(self.origins[key]), key)

    def stored_dtype(self, key: str) -> torch.dtype:
        """A cast on the way does not hide it, but dequantizing with scales does."""
        return (self.stored.tensors[origins[0]] if len(origins := self.origins[key]) == 1 else self.tensors[key]).dtype

    def file_of(self, key: str) -> AnyPath:
        return self.stored.file_of(self.origins[key][0]) if self.origins[key] else self.path


@dataclass
class Conversion:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """By the model's names."""
    unused: dict[str, str] = field(default_factory=dict)
    """The stored tensors that it has no place for, each with the name that it was looked for under."""
    applied: list[Any] | None = None
    """The entries of transformers' table that saving will undo."""
    dequantizes: bool = False

    def note_on(self, model: Any) -> None:
        """As `from_pretrained` does, for `save_pretrained`. Dequantized weights are saved as they are."""
        vars(model)[_APPLIED] = None if self.dequantizes else self.applied
        if self.dequantizes:
            vars(model.config).pop("quantization_config", None)


def is_pretrained(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def was_loaded(model: nn.Module) -> bool:
    """By `from_pretrained` or `apir.load_weights`."""
    return _APPLIED in vars(model)


def convert(model: nn.Module, reader: Reader, own: Collection[str], quantization: Any) -> Conversion:
    """`quantization` is that of the folder's config."""
    stored = lazy_tensors(reader)
    if is_pretrained(model):
        return _by_transformers(model, reader, stored, dict.fromkeys(own, True), quantization)
    # A model with a head keeps the base model under a prefix, and either loads the other's checkpoint.
    conversion, prefix = Conversion(), f"{getattr(model, 'base_model_prefix', '')}."
    for key, tensor in stored.items():
        others = (name for name in (prefix + key, key.removeprefix(prefix)) if name not in stored)
        if (name := next((name for name in (key, *others) if name in own), None)) is None:
            conversion.unused[key] = key
        else:
            conversion.tensors[name] = tensor
    return conversion


def _by_transformers(
    model: Any, reader: Reader, stored: dict[str, LazyTensor], own: dict[str, bool], quantization: Any
) -> Conversion:
    loading = importlib.import_module("transformers.core_model_loading")
    tables = importlib.import_module("transformers.conversion_mapping")
    dequantizer = _dequantizer(model, quantization)
    table = tables.get_model_conversion_mapping(model, hf_quantizer=dequantizer)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    conversion, groups = Conversion(), dict[str, dict[str, str]]()
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name not in own or name in conversion.tensors:
            conversion.unused[key] = name
        elif pattern is None:
            conversion.tensors[name] = stored[key]
        else:
            groups.setdefault(name, {})[key] = pattern
    for name, patterns in groups.items():
        run = partial(_run, by_pattern[next(iter(patterns.values()))], model, name, patterns)
        sources = {key: stored[key] for key in patterns}
        try:
            made = _lazily(run, sources)
        except Exception as error:
            files = listed(dict.fromkeys(str(reader.file_of(key)) for key in patterns))
            raise Error(f"{files} does not fit the model: {listed(patterns)} do not make {name} ({error})") from error
        conversion.tensors |= {name: each for name, each in made.items() if name in own}
        conversion.unused |= {name: name for name in made if name not in own}
    conversion.applied, conversion.dequantizes = [each for each in table if each.was_used()], dequantizer is not None
    return conversion


def _dequantizer(model: nn.Module, quantization: Any) -> Any:
    """For a model of ordinary layers, where the format's own config offers it."""
    if not isinstance(quantization, dict) or any(each.itemsize == 1 for each in model.parameters()):
        return None
    try:
        quantizer = importlib.import_module("transformers.quantizers").AutoHfQuantizer.from_config(
            dict(quantization), pre_quantized=True
        )
    except (ImportError, ValueError, TypeError):
        return None
    if not hasattr(quantizer.quantization_config, "dequantize"):
        return None
    quantizer.quantization_config.dequantize = True
    return quantizer


def _run(
    converter: Any, model: Any, name: str, patterns: dict[str, str], sources: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern in patterns.items():
        converter.add_tensor(name, key, pattern, sources[key])
    made = converter.convert(name, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _lazily(run: Any, sources: dict[str, LazyTensor]) -> Mapping[str, Tensor]:
    """Code that cannot run on lazy tensors gets the full ones, when its result is read."""
    try:
        return run(sources)
    except NotLazy:
        shapes = run({key: blank(each) for key, each in sources.items()})
    return {
        name: computed(lambda given, name: run(given)[name], (sources, name), like) for name, like in shapes.items()
    }


def is_leftover(model: nn.Module, name: str, unsaved_buffers: Collection[str]) -> bool:
    """Whether an extra tensor is one that the model has since stopped saving.

    Such a buffer may have moved too, as rotary frequencies did from each layer to the model.
    """
    is_buffer = any(name.split(".")[-2:] == buffer.split(".")[-2:] for buffer in unsaved_buffers)
    return is_buffer or _declares(model, "_keys_to_ignore_on_load_unexpected", name)


def is_optional(model: nn.Module, name: str) -> bool:
    return _declares(model, "_keys_to_ignore_on_load_missing", name)


def _declares(model: nn.Module, attribute: str, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in getattr(model, attribute, None) or ())
