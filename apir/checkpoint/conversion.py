"""From the tensors in a file to a model's, by transformers' own tables and code, which run on lazy tensors."""

from __future__ import annotations

import contextlib
import copy
import importlib
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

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


def blank_model(model: Any) -> Any:
    """What the model's config makes, on the meta device."""
    dtypes = (each.dtype for each in model.parameters() if each.is_floating_point() and each.itemsize > 1)
    with torch.device("meta"):
        return type(model)._from_config(copy.deepcopy(model.config), dtype=next(dtypes, None))


def extra_files(model: Any) -> tuple[str, ...]:
    """Where `from_pretrained` looks for more of its weights."""
    return getattr(type(model.config), "extra_files", ()) if is_pretrained(model) else ()


def was_loaded(model: nn.Module) -> bool:
    """By `from_pretrained` or `apir.load_weights`."""
    return _APPLIED in vars(model)


class Recipe(NamedTuple):
    """How one of a model's tensors, and maybe its siblings, are made of stored ones."""

    name: str
    patterns: dict[str, str | None]
    """By the stored tensors' names, the pattern of the converter that each matched."""
    converter: Any = None

    def run(self, model: Any, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: sources[next(iter(self.patterns))]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, sources[key])
        made = converter.convert(self.name, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    @contextlib.contextmanager
    def reporting(self, reader: Reader) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            files = listed(dict.fromkeys(str(reader.file_of(key)) for key in self.patterns))
            problem = f"{listed(self.patterns)} do not make {self.name} ({str(error) or type(error).__name__})"
            raise Error(f"{files} does not fit the model: {problem}") from error


def convert(
    model: nn.Module, reader: Reader, keys: Collection[str], own: Collection[str], dequantizer: Any
) -> Conversion:
    """Of the stored tensors that have these keys."""
    stored = {key: each for key, each in lazy_tensors(reader).items() if key in keys}
    if is_pretrained(model):
        return _by_transformers(model, reader, stored, own, dequantizer)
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
    model: Any, reader: Reader, stored: dict[str, LazyTensor], own: Collection[str], dequantizer: Any
) -> Conversion:
    table = table_of(model, dequantizer) if reader.has_published_layout else []
    recipes, unused = recipes_for(model, table, stored, own)
    applied = [each for each in table if each.was_used()] if reader.has_published_layout else None
    conversion = Conversion({}, unused, applied, dequantizer is not None)
    for recipe in recipes:
        with recipe.reporting(reader):
            made = _lazily(partial(recipe.run, model), {key: stored[key] for key in recipe.patterns})
        conversion.tensors |= {name: each for name, each in made.items() if name in own}
        conversion.unused |= {name: name for name in made if name not in own}
    return conversion


def table_of(model: nn.Module, quantizer: Any) -> list[Any]:
    tables = importlib.import_module("transformers.conversion_mapping")
    return tables.get_model_conversion_mapping(model, hf_quantizer=quantizer)


def recipes_for(
    model: Any, table: list[Any], keys: Iterable[str], own: Collection[str]
) -> tuple[list[Recipe], dict[str, str]]:
    """And the keys that are left, each with the name that it was looked for under."""
    loading, names = importlib.import_module("transformers.core_model_loading"), dict.fromkeys(own, True)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    recipes, unused = dict[str, Recipe](), {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if name not in names or (name in recipes and None in (pattern, recipes[name].converter)):
            unused[key] = name
        else:
            recipes.setdefault(name, Recipe(name, {}, by_pattern.get(pattern))).patterns[key] = pattern
    return list(recipes.values()), unused


def _lazily(run: Any, sources: dict[str, LazyTensor]) -> Mapping[str, Tensor]:
    """Code that cannot run on lazy tensors gets the full ones, when its result is read."""
    try:
        made = run(sources)
    except NotLazy:
        made = run({key: blank(each) for key, each in sources.items()})
    # Such code may also skip its work on the meta device.
    skipped = {name: like for name, like in made.items() if like.is_meta and not isinstance(like, LazyTensor)}
    return made | {
        name: computed(lambda given, name: run(given)[name], (sources, name), like) for name, like in skipped.items()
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
