"""A folder that `torch.distributed.checkpoint` wrote, presented as one of apir's.

Its index is a pickle, of which nothing is run. It has only keys and the paths in one nested dict that they came from,
so what is a model and what an optimizer follows from the things that it is loaded into.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

import torch

from apir.checkpoint.formats.chunk_table import Blob, ChunkTable
from apir.checkpoint.formats.native import (
    DATA_FILE,
    METADATA,
    Entry,
    Index,
    NativeReader,
    check_index,
    damaged,
    dtype_name,
    read_metadata,
    serial_in,
)
from apir.checkpoint.formats.pickles import name_of, unpickled
from apir.checkpoint.parts import MODEL, OBJECT, OPTIMIZER, UNNAMED, StatePart, parameters_of
from apir.checkpoint.reader import Chunk, StoredTensor
from apir.checkpoint.serialization import Node, children
from apir.errors import Error
from apir.storage.paths import AnyPath, names_in

Tree = dict[Any, Any] | str
"""A leaf is a key. A dict with integers as keys was a list."""
_MAX_GAPS = 1024
"""The empty dicts in a list, which are not saved."""
_ADDED = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def is_dcp(folder: AnyPath) -> bool:
    """apir's own checkpoints are such folders too, but their files have other names."""
    names = names_in(folder)
    is_foreign = any(name.endswith(".distcp") for name in names) and not any(map(DATA_FILE.fullmatch, names))
    return is_foreign and serial_in(folder / METADATA) is None


class DcpReader(NativeReader):
    def __init__(self, folder: AnyPath, device: torch.device, parts: Sequence[StatePart]) -> None:
        data = read_metadata(folder, METADATA)
        try:
            index, root = _decode(unpickled(io.BytesIO(data)).state, folder)
        except Error:
            raise
        except Exception as error:
            raise damaged(folder, f"{METADATA} is cut short, or holds no valid index ({error!r})") from None
        check_index(index, folder)
        super().__init__(folder, device, index)
        self._made: dict[str, Any] = {}
        """Values that the files hold in another form."""
        index.entries = {name: Entry(OBJECT, "", self._node(tree)) for name, tree in root.items()}
        for part in parts:
            if (tree := _tree_of(part, root, parts)) is not None:
                index.entries[part.name] = self._entry(part, tree, parts)

    def value(self, key: str) -> Any:
        return self._made[key] if key in self._made else super().value(key)

    def _is_intact(self, blob: Blob, data: bytes, following: bytes) -> bool:
        """Each item is a zip archive, which has checksums unless PyTorch was told to leave them out."""
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if any(each.compress_type != zipfile.ZIP_STORED for each in archive.infolist()):
                    return False
                return not any(each.CRC for each in archive.infolist()) or archive.testzip() is None
        except Exception:
            return False

    def _entry(self, part: StatePart, tree: Tree, parts: Sequence[StatePart]) -> Entry:
        class_name = type(part.thing).__name__
        if part.kind != OPTIMIZER or isinstance(tree, str):
            return Entry(OBJECT if part.kind == OPTIMIZER else part.kind, class_name, self._node(tree, part.state()))
        own = parameters_of(part.thing, parts)
        tree = tree if "param_groups" in tree else self._unflattened(tree, part.thing.param_groups, own)
        groups = list(tree["param_groups"].values())
        if not groups:
            return Entry(OBJECT, "another kind", self._node(tree))
        names: list[str] = []
        for group in groups:
            listed = self.value(key := group["params"])
            self._made[key] = [each if isinstance(each, str) else f"{UNNAMED}{each}" for each in listed]
            names += self._made[key]
        state = {(f"{UNNAMED}{key}" if key.isdigit() else key): each for key, each in tree.get("state", {}).items()}
        # Versions add options, and schedulers add keys. Another class has some of its own and lacks some of these.
        if part.thing.defaults.keys() - groups[0] and groups[0].keys() - part.thing.param_groups[0].keys() - _ADDED:
            class_name = "another optimizer"
        by_position = list(own.values()) if names and names[0] not in own else []
        own = dict(zip(names, by_position)) or own
        parameters = {name: self._parameter(state.get(name, {}), own.get(name)) for name in names}
        return Entry(OPTIMIZER, class_name, self._node(tree | {"state": state}), parameters)

    def _parameter(self, state: Tree, own: torch.Tensor | None) -> tuple[str, list[int]]:
        """Its dtype and shape were not saved. They are the optimizer's own, unless the state speaks against that."""
        if own is None:
            return "", []
        shapes = [self.tensors[key].shape for _, key in children(state) if isinstance(key, str) and key in self.tensors]
        alike = [shape for shape in shapes if len(shape) == own.dim()]
        other = next((shape for shape in alike if any(a not in (1, b) for a, b in zip(shape, own.shape))), own.shape)
        return dtype_name(own.dtype), list(other)

    def _unflattened(self, tree: dict[Any, Any], groups: list[Any], own: Mapping[str, Any]) -> dict[Any, Any]:
        """With `flatten_optimizer_state_dict`, the keys are `state.NAME.KEY` and `param_groups.NAME.KEY`."""
        found: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
        for key, leaf in tree.items():
            section, _, rest = str(key).partition(".")
            name, _, last = rest.rpartition(".")
            found.setdefault(section, {}).setdefault(name, {})[last] = leaf
        names, saved, made = {id(each): name for name, each in own.items()}, found["param_groups"], []
        for number, group in enumerate(groups):
            members = [names[id(each)] for each in group["params"] if names[id(each)] in saved]
            members += [name for name in saved if name not in own and not number]
            if members:
                self._made[key := f"{id(tree)}.params.{number}"] = members
                made.append(saved[members[0]] | {"params": key})
        return {"state": found["state"], "param_groups": dict(enumerate(made))}

    def _node(self, tree: Tree, like: Any = None) -> Node:
        """Keys were made strings, and empty dicts left out. `like` is the state that it replaces, which tells both."""
        if isinstance(tree, str):
            return ["tensor" if tree in self.tensors else "value", tree]
        others = dict(children(like))
        if tree and all(type(key) is int for key in tree):
            if max(tree) >= len(tree) + _MAX_GAPS:
                raise damaged(self.path, f"{METADATA} has a list with only {len(tree)} of {max(tree) + 1} items")
            return ["list", [self._node(tree.get(place, {}), others.get(place)) for place in range(max(tree) + 1)]]
        numbers = {str(key): key for key in others if type(key) is int and isinstance(like, Mapping)}
        items: dict[Any, Tree] = {key: {} for key, each in others.items() if isinstance(each, Mapping) and not each}
        items |= {numbers.get(key, key): each for key, each in tree.items()}
        return ["dict", [[key, self._node(each, others.get(key))] for key, each in items.items()]]


def _tree_of(part: StatePart, root: dict[Any, Any], parts: Sequence[StatePart]) -> Tree | None:
    tree: Any = root
    for key in part.path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    if tree is None and [each.name for each in parts if each.kind == MODEL] == [part.name]:
        # A model's state dict may have been saved as the top level itself.
        names = part.state().keys()
        tree = {key: each for key, each in root.items() if key in names or "." in key} or None
    return tree


def _decode(metadata: dict[str, Any], folder: AnyPath) -> tuple[Index, dict[Any, Any]]:
    index, blobs = Index("torch.distributed.checkpoint"), {}
    for item, place in metadata["storage_data"].items():
        blob = Blob(place.state["relative_path"], place.state["offset"], place.state["length"])
        if place.state.get("transform_descriptors"):
            raise Error(f"the checkpoint {folder} is compressed or otherwise transformed, which apir cannot undo")
        if PureWindowsPath(blob.file).name != blob.file or "::" in blob.file or not blob.file.endswith(".distcp"):
            raise damaged(folder, f"{METADATA} names {blob.file!r}, which is none of its data files")
        index.files[blob.file] = max(index.files.get(blob.file, 0), blob.start + blob.length)
        offsets = item.state.get("offset")
        blobs[item.state["fqn"], offsets and _sizes(offsets)] = blob
    files, root = {name: number for number, name in enumerate(index.files)}, dict[Any, Any]()
    for key, item in metadata["state_dict_metadata"].items():
        if name_of(item).endswith(".BytesStorageMetadata"):
            index.values[key] = blobs[key, None]
        else:
            index.tensors[key] = _tensor(key, item.state, blobs, files)
        *path, last = (metadata.get("planner_data") or {}).get(key, (key,))
        tree = root
        for step in path:
            tree = tree.setdefault(step, {})
        tree[last] = key
    return index, root


def _tensor(key: str, item: dict[str, Any], blobs: dict[Any, Blob], files: dict[str, int]) -> StoredTensor:
    properties, shape = item["properties"].state, _sizes(item["size"])
    name = name_of(properties["dtype"] if isinstance(properties, dict) else properties[0]).removeprefix("torch.")
    if not isinstance(dtype := vars(torch)[name], torch.dtype):
        raise ValueError(f"{name} is not a dtype")
    boxes = dict.fromkeys((_sizes(each.state["offsets"]), _sizes(each.state["sizes"])) for each in item["chunks"])
    chunks = [Chunk(offsets, sizes, blobs[key, offsets]) for offsets, sizes in boxes if all(sizes)]
    rows = ChunkTable.of(chunks, len(shape), files).rows
    return StoredTensor(dtype, shape, "cpu", ChunkTable(rows, len(shape), list(files)))


def _sizes(size: Any) -> tuple[int, ...]:
    return tuple(map(int, size.args[0] if name_of(size) == "torch.Size" else size))
