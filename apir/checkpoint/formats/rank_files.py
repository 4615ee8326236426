"""The safetensors files in which each rank of a job saved its own shards, by `torch.distributed.checkpoint`.

`save_pretrained(distributed_checkpoint=True)` writes them. Each file's metadata says where its shards start.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from apir.checkpoint.formats.safetensors import SafetensorsReader
from apir.checkpoint.reader import Chunk, Reader, StoredTensor
from apir.errors import Error
from apir.storage.boxes import Box, overlap
from apir.storage.paths import AnyPath

_OFFSETS = "DCP_SHARDING_INFO"


class RankFilesReader(Reader):
    """It shows each tensor as one chunk, as a published file has it."""

    has_published_layout = False

    def __init__(self, folder: AnyPath, files: Sequence[AnyPath]) -> None:
        self._shards: dict[str, dict[tuple[int, ...], Reader]] = {}
        for reader in map(SafetensorsReader, files):
            for key, offsets in _offsets_in(reader).items():
                shards = self._shards.setdefault(key, {})
                if offsets not in shards or all(reader.tensors[key].shape):
                    shards[offsets] = reader
        super().__init__(folder, {key: self._joined(folder, key) for key in self._shards})

    def read(self, key: str, chunk: Chunk, boxes: list[Box]) -> None:
        for offsets, reader in self._shards[key].items():
            stored = reader.tensors[key]
            if parts := [part for box in boxes if (part := overlap(box, offsets, stored.shape))]:
                reader.read(key, stored.chunks[0], parts)

    def check_readable(self, key: str) -> None:
        for reader in self._shards[key].values():
            reader.check_readable(key)

    def _joined(self, folder: AnyPath, key: str) -> StoredTensor:
        shards = {offsets: reader.tensors[key] for offsets, reader in self._shards[key].items()}
        ends = [[start + size for start, size in zip(offsets, each.shape)] for offsets, each in shards.items()]
        shape, kinds = tuple(map(max, zip(*ends))), {(each.dtype, len(each.shape)) for each in shards.values()}
        if len(kinds) > 1 or sum(math.prod(each.shape) for each in shards.values()) != math.prod(shape):
            raise Error(f"the shards of {key} in {folder} do not make one tensor; a rank's file is missing, or stray")
        return StoredTensor(kinds.pop()[0], shape, "cpu", [Chunk((0,) * len(shape), shape, None)])


def _offsets_in(reader: Reader) -> dict[str, tuple[int, ...]]:
    try:
        places = json.loads(reader.metadata[_OFFSETS])
        found = {key: tuple(places[key]["saved_offsets"]) for key in reader.tensors}
        for key, offsets in found.items():
            if len(offsets) != len(reader.tensors[key].shape) or any(type(x) is not int or x < 0 for x in offsets):
                raise ValueError(key)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise Error(f"{reader.path} does not say where its shards start ({error!r})") from None
    return found
