"""Reading from a checkpoint's data files. No byte is used before it has passed its checksum."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from apir.checkpoint.boxes import boxes_of, overlap
from apir.checkpoint.index import Blob, Chunk, damaged, read_index
from apir.checkpoint.trees import is_dense
from apir.checkpoint.values import deserialize
from apir.comm import World
from apir.errors import Error
from apir.ir.types import TensorType
from apir.tensor import ShardedTensor, type_of
from apir.tensor.parameters import copy_in
from apir.weights.slots import own_shards, written

MAX_OPEN_FILES = 128
"""Processes may often open no more than 256 or 1,024."""


class Reader:
    def __init__(self, folder: Path, device: torch.device) -> None:
        """Tensors that were saved from the kind of `device` go there, unless they replace another."""
        self.folder, self.index, self._device = folder, read_index(folder), device
        self._checked: set[Blob] = set()
        self._streams: dict[str, BinaryIO] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[Reader]:
        """Inside, the files can be read even if another job's save deletes them."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._streams.clear)
            for count, (name, size) in enumerate(self.index.files.items()):
                try:
                    if (found := (self.folder / name).stat().st_size) != size:
                        raise damaged(self.folder, f"its file {name} has {found} bytes in place of {size}")
                    if count < MAX_OPEN_FILES:
                        self._streams[name] = stack.enter_context(open(self.folder / name, "rb"))
                except FileNotFoundError:
                    raise damaged(self.folder, f"its file {name} is missing") from None
            yield self

    def value(self, key: str) -> Any:
        return self._load(self.index.values[key], key)

    def tensor(self, key: str, like: Any = None) -> Tensor:
        stored = self.index.tensors[key]
        if isinstance(like, ShardedTensor) and like.shape == stored.shape:
            return self.sharded(key, like.world, like.dist_type, like.device)
        device = self._device if stored.device_type == self._device.type else torch.device("cpu")
        device = like.device if is_dense(like) and not like.is_meta else device
        return self.fill(key, torch.empty(stored.shape, dtype=stored.dtype, device=device))

    def sharded(self, key: str, world: World, layout: TensorType, device: torch.device) -> Tensor:
        stored = self.index.tensors[key]
        return self.fill(
            key, copy_in(world, torch.empty(stored.shape, dtype=stored.dtype, device="meta"), layout, device)
        )

    def fill(self, key: str, tensor: Tensor) -> Tensor:
        """Overwrite this process's pieces."""
        for chunk, targets in self._sources(key, tensor):
            values = self._load(chunk.blob, key)
            if not is_dense(values) or values.shape != chunk.sizes:
                raise damaged(self.folder, f"a part of {key} does not have the shape {list(chunk.sizes)}")
            for target, source in targets:
                target.copy_(values[source])
        written(tensor)
        return tensor

    def check_for(self, key: str, tensor: Tensor) -> None:
        """Make sure that `fill` will not stop half-way."""
        for chunk, _ in self._sources(key, tensor):
            self._check(chunk.blob, key)

    def check_share(self, rank: int, size: int, keys: set[str] | None) -> None:
        """The ranks together check these keys, or all. On the mesh that saved, each gets what it reads anyway."""
        turns = {name: place % size for place, name in enumerate(self.index.files)}
        for place, (blob, key) in enumerate(self.index.blobs().items()):
            if (keys is None or key in keys) and rank == (turns[blob.file] if len(turns) >= size else place % size):
                self._check(blob, key)

    def _sources(self, key: str, tensor: Tensor) -> Iterator[tuple[Chunk, list[tuple[Tensor, tuple[slice, ...]]]]]:
        boxes = [box for at, piece in own_shards(tensor) for box in boxes_of(type_of(tensor), at, piece)]
        for chunk in self.index.tensors[key].chunks:
            if targets := [found for box in boxes if (found := overlap(box, chunk.offsets, chunk.sizes))]:
                yield chunk, targets

    def _check(self, blob: Blob, key: str) -> None:
        if blob not in self._checked:
            self._read(blob, key)

    def _load(self, blob: Blob, key: str) -> Any:
        data = self._read(blob, key)
        try:
            return deserialize(data)
        except Exception as error:
            raise Error(
                f"the checkpoint {self.folder} holds something other than data in {key}. If you trust it, allow its "
                "classes with torch.serialization.add_safe_globals"
            ) from error

    def _read(self, blob: Blob, key: str) -> bytes:
        held = self._streams.get(blob.file)
        try:
            with contextlib.nullcontext(held) if held else open(self.folder / blob.file, "rb") as stream:
                stream.seek(blob.start)
                data = stream.read(blob.length)
        except FileNotFoundError:
            raise damaged(self.folder, f"its file {blob.file} has gone since it was opened") from None
        except OSError as error:
            raise Error(f"cannot read {blob.file} of the checkpoint {self.folder}: {error.strerror}") from None
        if zlib.crc32(data) != blob.checksum:
            raise damaged(self.folder, f"{key}, in its file {blob.file}, fails its checksum")
        self._checked.add(blob)
        return data
