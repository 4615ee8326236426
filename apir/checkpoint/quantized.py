"""The quantized layers of a published folder, as the quantizers of transformers make them.

That code replaces a model's layers and builds their weights, so it runs on a twin on the meta device. A weight with
inner tensors is built around uninitialized memory, which is then dropped: each rank reads its own shards of them later.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apir.checkpoint.conversion import Recipe, blank_model, is_pretrained, lazy_tensors, recipes_for, table_of
from apir.checkpoint.reader import Reader, is_packed, module_of
from apir.containers import tensors_in
from apir.dialect.torch_internals import OpOverload, TorchDispatchMode
from apir.errors import Error
from apir.frontend.inner_tensors import flattened, inner_tensors, is_table, is_wrapper
from apir.frontend.torch_internals import members_of
from apir.materialize.slots import listed, slots_of
from apir.storage.lazy import LazyTensor, NotLazy, blank


@dataclass
class PackedLayers:
    twin: Any
    ordinary: dict[str, nn.Module] = field(default_factory=dict)
    """By the path of each of the twin's quantized layers, what the config makes there, if anything."""
    keys: set[str] = field(default_factory=set)
    """The stored tensors of those layers."""
    unread: dict[str, Tensor] = field(default_factory=dict)
    """The values of those of their tensors that are on the meta device."""
    marks: list[tuple[str, dict[str, Any], dict[str, Any]]] = field(default_factory=list)
    """The path of each model in the twin, with the attributes that the quantizer gave it and its config."""
    applied: list[Any] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return any(path in self.ordinary for path in _paths_above(name))


class Quantized(NamedTuple):
    """What becomes of a folder's quantized weights. With neither, there are none, or they have no known format."""

    dequantizer: Any = None
    packed: PackedLayers | None = None


def read_quantized(model: Any, reader: Reader, config: Any, device: torch.device, defers: bool) -> Quantized:
    """`config` is the folder's `quantization_config`. It does not change the model."""
    if not is_pretrained(model) or not isinstance(config, dict):
        return Quantized()
    # The user may have built the layers that the file was saved from.
    own = {} if hasattr(model, "hf_quantizer") else model.state_dict(keep_vars=True)
    stored = {key: each.dtype for key, each in reader.tensors.items() if is_packed(each.dtype)}
    if all(getattr(own.get(key), "dtype", None) == dtype for key, dtype in stored.items()):
        return Quantized()
    with _reporting(reader):
        quantizers = importlib.import_module("transformers.quantizers").AutoHfQuantizer
        if not quantizers.supports_quant_method(config):
            return Quantized()
        quantizer = quantizers.from_config(copy.deepcopy(config), pre_quantized=True)
        if dequantizes := hasattr(quantizer.quantization_config, "dequantize"):
            quantizer.quantization_config.dequantize = True
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    if dequantizes:
        return Quantized(None if any(each.itemsize == 1 for each in model.parameters()) else quantizer)
    with torch.inference_mode(False), torch.no_grad():
        packed = _Unpacking(model, reader, quantizer, device, defers).run()
    return Quantized(None, packed if packed.ordinary else None)


@contextlib.contextmanager
def _reporting(reader: Reader) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"transformers cannot make the quantized layers of {reader.path}: {error}") from error


class _Unpacking:
    def __init__(self, model: Any, reader: Reader, quantizer: Any, device: torch.device, defers: bool) -> None:
        self._reader, self._quantizer, self._device, self._defers = reader, quantizer, device, defers
        self._stored = lazy_tensors(reader)
        with _reporting(reader):
            self._twin = blank_model(model)
        self._packed = PackedLayers(self._twin)

    def run(self) -> PackedLayers:
        twin, packed = self._twin, self._packed
        ordinary, tensors = dict(twin.named_modules()), twin.state_dict()
        models = {path: (dict(vars(x)), dict(vars(x.config))) for path, x in ordinary.items() if is_pretrained(x)}
        self._replace_layers()
        table, own = table_of(twin, self._quantizer), twin.state_dict(keep_vars=True)
        replaced = {path for path, module in twin.named_modules() if module is not ordinary.get(path)}
        layers: dict[str, list[Recipe]] = {}
        for recipe in recipes_for(twin, table, self._stored, own)[0]:
            outermost = next((path for path in _paths_above(recipe.name) if path in replaced), None)
            layers.setdefault(outermost or module_of(recipe.name)[:-1], []).append(recipe)
        for path, recipes in layers.items():
            if any(self._is_packed(recipe, tensors.get(recipe.name)) for recipe in recipes):
                packed.ordinary[path] = ordinary.get(path, nn.Module())
                packed.keys.update(key for recipe in recipes for key in recipe.patterns)
                self._fill(path, recipes, tensors)
            elif path in replaced and path in ordinary:
                twin.set_submodule(path, ordinary[path])
        # Only those that have values may be prepared for their kernels.
        for path in sorted(replaced & ordinary.keys() - layers.keys()):
            if not packed.has(path):
                twin.set_submodule(path, ordinary[path])
        twin.hf_quantizer, published = self._quantizer, _sums_of_codes(twin)
        with _reporting(self._reader):
            self._quantizer.postprocess_model(twin)
        # Codes that it has converted would be saved under the old format's name, and converted again.
        if not published.items() <= _sums_of_codes(twin).items():
            self._quantizer.is_serializable = _cannot_be_saved
        for path, (attributes, settings) in models.items():
            model = twin.get_submodule(path)
            packed.marks.append((path, _changed(attributes, model), _changed(settings, model.config)))
        packed.applied = [each for each in table if each.was_used() and not _deserializes(each)]
        return packed

    def _replace_layers(self) -> None:
        twin, quantizer, device_map = self._twin, self._quantizer, {"": self._device}
        dtypes = importlib.import_module("transformers.modeling_utils")
        with _reporting(self._reader), tempfile.TemporaryDirectory() as folder:
            # A quantizer reads the files' metadata, and can open only local ones.
            files = [f"{folder}/metadata.safetensors"]
            importlib.import_module("safetensors.torch").save_file({}, files[0], self._reader.metadata)
            twin.config.quantization_config = quantizer.quantization_config
            with torch.device("meta"), dtypes.local_torch_dtype(dtype := twin.dtype):
                quantizer.preprocess_model(model=twin, dtype=dtype, device_map=device_map, checkpoint_files=files)

    def _is_packed(self, recipe: Recipe, ordinary: Tensor | None) -> bool:
        """A quantizer also replaces layers that the file has left as they were."""
        dtypes = (self._stored[key].dtype for key in recipe.patterns)
        return ordinary is None or (ordinary.is_floating_point() and any(map(is_packed, dtypes)))

    def _fill(self, path: str, recipes: list[Recipe], ordinary: Mapping[str, Tensor]) -> None:
        layer = self._twin.get_submodule(path)
        blanks = layer.state_dict(prefix=f"{path}.", keep_vars=True)
        for recipe in recipes:
            like = blanks[recipe.name]
            with recipe.reporting(self._reader):
                made, unread = self._hollow(recipe, like) or (self._full(recipe, like), {})
            for name, tensor in made.items():
                self._check(recipe, name, tensor, blanks.pop(name, None), ordinary.get(name))
                self._set(name, tensor)
            self._packed.unread |= unread
            for slot in (slot for slot in slots_of(layer, path) if slot.name in unread):
                slot.entries[slot.attribute] = _on_meta(slot.tensor)
        if blanks:
            raise Error(
                f"{self._reader.path} does not fit the model: the quantized layer {path} lacks {listed(blanks)}"
            )

    def _full(self, recipe: Recipe, like: Tensor) -> dict[str, Tensor]:
        return recipe.run(self._twin, {key: self._read(recipe, key, like) for key in recipe.patterns})

    def _read(self, recipe: Recipe, key: str, like: Tensor) -> Tensor:
        stored = self._stored[key]
        dtype = self._quantizer.get_new_dtype(
            recipe.converter, stored, like.dtype if like.is_floating_point() else None
        )
        return stored.full().to(self._device, dtype)

    def _hollow(self, recipe: Recipe, like: Tensor) -> tuple[dict[str, Tensor], dict[str, LazyTensor]] | None:
        """The result, and the values of its tensors that have none. None unless it only wraps the large sources."""
        large = {key: self._stored[key] for key in recipe.patterns if not is_table(self._stored[key])}
        if not self._defers or not large or not _deserializes(recipe.converter):
            return None
        hollow = {key: torch.empty(x.shape, dtype=x.dtype, device=self._device) for key, x in large.items()}
        sources = {key: hollow[key] if key in hollow else self._read(recipe, key, like) for key in recipe.patterns}
        try:
            with _RefusingReads(list(hollow.values())):
                made = recipe.run(self._twin, sources)
        except Exception:  # If it is the file's fault, it comes again with the values.
            return None
        found = {_place_of(each): key for key, each in hollow.items()}
        inner = {name: found.get(_place_of(each)) for name, each in flattened(made.items()) if not is_table(each)}
        if not all(map(inner_tensors, made.values())) or set(inner.values()) != set(large):
            return None
        return made, {name: large[key] for name, key in inner.items() if key}

    def _check(self, recipe: Recipe, name: str, tensor: Tensor, like: Tensor | None, ordinary: Tensor | None) -> None:
        """transformers takes a quantized weight of any size, and one whose scales are missing."""
        file = self._reader.file_of(next(iter(recipe.patterns)))
        if like is None:
            raise Error(f"{file} does not fit the model, which has no place for {name}")
        has_class = type(like) not in (Tensor, nn.Parameter)
        if type(tensor) is Tensor and (has_class or is_packed(tensor.dtype) != is_packed(like.dtype)):
            raise Error(f"quantized weights mean nothing without their scales, and {file} has none for {name}")
        if has_class and ordinary is not None and tensor.shape != ordinary.shape:
            size = math.ceil(ordinary.numel() * self._quantizer.param_element_size(self._twin, name, tensor))
            if tensor.nbytes != size:
                raise Error(f"{name} takes {size} bytes in the model, but {tensor.nbytes} in {file}")
        elif tensor.shape != like.shape:
            raise Error(f"{name} has the shape {list(like.shape)} in the model, but {list(tensor.shape)} in {file}")

    def _set(self, name: str, tensor: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        layer = self._twin.get_submodule(path)
        if attribute in members_of(vars(layer))[0] and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, tensor.is_floating_point() and not is_wrapper(tensor))
        setattr(layer, attribute, tensor)


class _RefusingReads(TorchDispatchMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._storages = {each.untyped_storage() for each in tensors}

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operands = flattened(("", each) for each in tensors_in((args, kwargs)))
        if not op.is_view and any(each.untyped_storage() in self._storages for _, each in operands):
            raise NotLazy(f"{op} needs values that have not been read")
        return op(*args, **kwargs or {})


def _deserializes(entry: Any) -> bool:
    """Saving must not undo such an entry of the table: the layers take their weights apart themselves."""
    return any(hasattr(each, "hf_quantizer") for each in getattr(entry, "operations", ()))


def _sums_of_codes(model: nn.Module) -> dict[str, int]:
    state = model.state_dict(keep_vars=True).items()
    return {name: int(x.sum()) for name, x in state if type(x) is Tensor and not (x.is_meta or x.is_floating_point())}


def _cannot_be_saved() -> bool:
    return False


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _on_meta(tensor: Tensor) -> Tensor:
    """Of the same class, and with the same attributes."""
    new = nn.Parameter(blank(tensor), False) if isinstance(tensor, nn.Parameter) else blank(tensor)
    new.__class__ = type(tensor)
    vars(new).update(vars(tensor))
    return new


def _paths_above(name: str) -> list[str]:
    """The outermost first."""
    return [name[:end] for end, letter in enumerate(name) if letter == "."]


def _changed(before: dict[str, Any], owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in before or before[name] is not value}
