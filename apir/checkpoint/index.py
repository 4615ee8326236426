"""What a checkpoint holds and where, as its file `.metadata` says.

That file is the pickle which `torch.distributed.checkpoint` reads. After the pickle's end, where that reader stops,
come the same index in JSON and a last line with a checksum of it all. apir reads only those, and so runs no pickle.
Being one file, it changes a checkpoint in one rename.
"""

from __future__ import annotations

import json
import math
import os
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from apir.checkpoint.trees import KeyPath, Node
from apir.errors import Error
from apir.formats.values import check_version

VERSION = 1
METADATA = ".metadata"
DATA_FILE = re.compile(r"__\d+_([0-9a-f]{16})\.distcp")
MAX_METADATA_BYTES = 2**30
_LAST_LINE = re.compile(rb"\napir checkpoint (\d{1,9}) (\d{1,12}) ([0-9a-f]{8})\n\Z")
_SERIAL = re.compile(rb'"serial":(\d{1,30})}\napir checkpoint ')


class Damaged(Error):
    """The files are not what was written, as opposed to not fitting what they are loaded into."""


def damaged(folder: Path, problem: str) -> Damaged:
    return Damaged(f"the checkpoint {folder} is damaged: {problem}")


class Blob(NamedTuple):
    """The bytes of one `torch.save`, inside a data file."""

    file: str
    start: int
    length: int
    checksum: int


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    blob: Blob


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    device_type: str
    chunks: list[Chunk]

    @property
    def is_covered(self) -> bool:
        return sum(math.prod(chunk.sizes) for chunk in self.chunks) == math.prod(self.shape)


@dataclass
class Entry:
    """One of the things that were saved."""

    kind: str
    class_name: str
    tree: Node
    parameters: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    """For an optimizer, the dtype and shape of each of its parameters."""
    by_rank: dict[str, Node] = field(default_factory=dict)
    """The trees of the ranks whose state was not that of rank 0."""


@dataclass
class Index:
    launch: str
    """The mesh and the number of processes."""
    entries: dict[str, Entry] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    values: dict[str, Blob] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """Their sizes."""
    paths: dict[str, KeyPath] = field(default_factory=dict)
    """Where each tensor and value belongs in one nested dict. Only PyTorch's reader needs that."""
    serial: int = 0
    """It is higher for a later save. An index without one is older than all that have one."""

    def add(self, other: Index) -> None:
        """Take in what another rank wrote."""
        for name, entry in other.entries.items():
            self.entries[name].by_rank |= entry.by_rank
        for key, tensor in other.tensors.items():
            chunks = self.tensors[key].chunks if key in self.tensors else []
            self.tensors[key] = tensor._replace(chunks=chunks + tensor.chunks)
        self.values |= other.values
        self.files |= other.files
        self.paths |= other.paths

    def blobs(self) -> dict[Blob, str]:
        """Each with the key of what it holds."""
        chunks = {chunk.blob: key for key, tensor in self.tensors.items() for chunk in tensor.chunks}
        return chunks | {blob: key for key, blob in self.values.items()}


def encode(index: Index, pickled: bytes) -> bytes:
    document = {
        "launch": index.launch,
        "entries": {name: vars(entry) for name, entry in index.entries.items()},
        "tensors": {key: [dtype_name(each.dtype), *each[1:]] for key, each in index.tensors.items()},
        "values": index.values,
        "files": index.files,
        "serial": index.serial,  # Last, for `read_serial`.
    }
    text = json.dumps(document, separators=(",", ":")).encode()
    if len(pickled) + len(text) > MAX_METADATA_BYTES - 100:
        raise Error(f"its index is larger than the limit of {MAX_METADATA_BYTES} bytes")
    return b"%b%b\napir checkpoint %d %d %08x\n" % (pickled, text, VERSION, len(text), zlib.crc32(pickled + text))


def read_index(folder: Path) -> Index:
    try:
        if (folder / METADATA).stat().st_size > MAX_METADATA_BYTES:
            raise damaged(folder, f"{METADATA} is larger than the limit of {MAX_METADATA_BYTES} bytes")
        data = (folder / METADATA).read_bytes()
    except FileNotFoundError:
        raise damaged(folder, f"its file {METADATA} is missing") from None
    except OSError as error:
        raise Error(f"cannot read the checkpoint {folder}: {error.strerror}") from None
    if not (last := _LAST_LINE.search(data[-100:])):
        raise damaged(folder, f"{METADATA} was cut short or changed, or apir did not write it")
    body, version, length = data[: -len(last[0])], int(last[1]), int(last[2])
    check_version(version, VERSION, f"the checkpoint {folder}")
    if zlib.crc32(body) != int(last[3], 16):
        raise damaged(folder, f"{METADATA} fails its checksum")
    try:
        index = _decode(json.loads(body[-length:]))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{METADATA} holds no valid index ({error!r})") from None
    if strays := [name for name in index.files if not DATA_FILE.fullmatch(name)]:
        raise damaged(folder, f"{METADATA} names {strays[0]!r}, which is none of its data files")
    if strays := [
        key for blob, key in index.blobs().items() if blob.start + blob.length > index.files.get(blob.file, 0)
    ]:
        raise damaged(folder, f"{strays[0]} lies outside its data files")
    if partial := [key for key, tensor in index.tensors.items() if not tensor.is_covered]:
        raise damaged(folder, f"it holds only a part of {partial[0]}")
    return index


def read_serial(folder: Path) -> int | None:
    """From the end of the index, which may be large. None if that is damaged."""
    try:
        with open(folder / METADATA, "rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - 200))
            end = stream.read()
    except OSError:
        return None
    if not _LAST_LINE.search(end):
        return None
    return int(found[1]) if (found := _SERIAL.search(end)) else 0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _decode(document: dict[str, Any]) -> Index:
    index = Index(document["launch"], files=dict(document["files"]), serial=document.get("serial", 0))
    index.entries = {name: Entry(**entry) for name, entry in document["entries"].items()}
    index.values = {key: Blob(*blob) for key, blob in document["values"].items()}
    for key, (name, shape, device_type, boxes) in document["tensors"].items():
        if not isinstance(dtype := vars(torch)[name], torch.dtype):
            raise ValueError(f"{name} is not a dtype")
        chunks = [Chunk(tuple(offsets), tuple(sizes), Blob(*blob)) for offsets, sizes, blob in boxes]
        index.tensors[key] = StoredTensor(dtype, tuple(shape), device_type, chunks)
    return index
