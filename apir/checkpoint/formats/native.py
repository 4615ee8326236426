"""apir's own format: a folder with one data file for each rank, and the index `.metadata`.

The index is the pickle which `torch.distributed.checkpoint` reads. After the pickle's end, where that reader stops,
come the same index in JSON and a last line with a checksum of it all. apir reads only those, and so runs no pickle.
Being one file, it changes a checkpoint in one rename.

The index grows with tensors plus ranks, not with their product: each tensor's chunks are a packed table, and since
version 2 a chunk's checksum follows it in its data file.
"""

from __future__ import annotations

import base64
import contextlib
import json
import math
import re
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy
import torch
from torch import Tensor

from apir.checkpoint.formats.chunk_table import CHECKSUM_BYTES, FILE, LENGTH, START, Blob, ChunkTable, width_for
from apir.checkpoint.reader import Chunk, Reader, StoredTensor
from apir.checkpoint.serialization import KeyPath, Node, deserialize, is_dense, serialize
from apir.comm import World
from apir.errors import Error
from apir.formats.values import check_version
from apir.ir.types import TensorType
from apir.storage.boxes import Box
from apir.storage.paths import ABSENT, AnyPath, StoreError, names_in, read_range, size_of
from apir.storage.progress import Progress
from apir.tensor import ShardedTensor
from apir.tensor.parameters import copy_in

VERSION = 2
METADATA = ".metadata"
DATA_FILE = re.compile(r"__\d+_([0-9a-f]{16})\.distcp")
SPARE_INDEX = re.compile(r"\.metadata\.([0-9a-f]{16})\.apir-spare")
"""A copy that stands in while `.metadata` is overwritten, where that cannot be done by a rename."""
MAX_METADATA_BYTES = 2**30
MAX_TABLE_BYTES = 2**33
"""Of all tables, unpacked."""
MAX_CHUNK_BYTES = 16 * 2**20
"""Chunks are written and read one at a time, so this bounds the memory that either takes."""
_LAST_LINE = re.compile(rb"\napir checkpoint (\d{1,9}) (\d{1,12}) ([0-9a-f]{8})\n\Z")
_SERIAL = re.compile(rb'"serial":(\d{1,30})}\napir checkpoint ')
MAX_OPEN_FILES = 128
"""Processes may often open no more than 256 or 1,024."""


class Damaged(Error):
    """The files are not what was written, as opposed to not fitting what they are loaded into."""


def damaged(folder: AnyPath, problem: str) -> Damaged:
    return Damaged(f"the checkpoint {folder} is damaged: {problem}")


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
    """Their chunks are tables."""
    values: dict[str, Blob] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """Their sizes, in the order of the ranks."""
    paths: dict[str, KeyPath] = field(default_factory=dict)
    """Where each tensor and value belongs in one nested dict. Only PyTorch's reader needs that."""
    serial: int = 0
    """It is higher for a later save. An index without one is older than all that have one."""

    def add(self, other: Index) -> None:
        """Take in what the following ranks wrote."""
        for name, entry in other.entries.items():
            self.entries[name].by_rank |= entry.by_rank
        for key, tensor in other.tensors.items():
            both = self.table(key).joined(other.table(key)) if key in self.tensors else tensor.chunks
            self.tensors[key] = tensor._replace(chunks=both)
        self.values |= other.values
        self.files |= other.files
        self.paths |= other.paths

    def table(self, key: str) -> ChunkTable:
        table = self.tensors[key].chunks
        assert isinstance(table, ChunkTable)
        return table


class NativeReader(Reader):
    """No byte is used before it has passed its checksum."""

    def __init__(self, folder: AnyPath, device: torch.device, index: Index | None = None) -> None:
        """Tensors that were saved from the kind of `device` go there, unless they replace another."""
        self.index, self._device = index or read_index(folder), device
        super().__init__(folder, self.index.tensors)
        self._checked: set[Blob] = set()
        self._streams: dict[str, BinaryIO] = {}
        self.progress: Progress | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[NativeReader]:
        """Inside, the files can be read even if another job's save deletes them."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._streams.clear)
            listed = {} if isinstance(self.path, Path) else self.path.sizes()
            for count, (name, size) in enumerate(self.index.files.items()):
                try:
                    if (found := listed.get(name) or (self.path / name).stat().st_size) != size:
                        raise damaged(self.path, f"its file {name} has {found} bytes in place of {size}")
                    if count < MAX_OPEN_FILES and isinstance(self.path, Path):
                        self._streams[name] = stack.enter_context(open(self.path / name, "rb"))
                except FileNotFoundError:
                    raise damaged(self.path, f"its file {name} is missing") from None
            yield self

    def value(self, key: str) -> Any:
        return self._load(self.index.values[key], key)

    def tensor(self, key: str, like: Any = None) -> Tensor:
        stored = self.tensors[key]
        if isinstance(like, ShardedTensor) and like.shape == stored.shape:
            return self.sharded(key, like.world, like.dist_type, like.device)
        device = self._device if stored.device_type == self._device.type else torch.device("cpu")
        device = like.device if is_dense(like) and not like.is_meta else device
        return self.fill(key, torch.empty(stored.shape, dtype=stored.dtype, device=device))

    def sharded(self, key: str, world: World, layout: TensorType, device: torch.device) -> Tensor:
        stored = self.tensors[key]
        blank = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        return self.fill(key, copy_in(world, blank, layout, device))

    def chunks_near(self, key: str, boxes: list[Box]) -> Sequence[Chunk]:
        return self.index.table(key).near(boxes)

    def are_equal(self, key: str, other: str) -> bool:
        """Whether two tensors were saved in the same chunks, with the same checksums."""

        def contents(chunks: Sequence[Chunk]) -> list[Any]:
            return sorted((offsets, sizes, zlib.crc32(self._read(blob, key))) for offsets, sizes, blob in chunks)

        first, second = self.tensors[key].chunks, self.tensors[other].chunks
        return first == second or contents(first) == contents(second)

    def read(self, key: str, chunk: Chunk, boxes: list[Box]) -> None:
        values = self._load(chunk.location, key)
        if not is_dense(values) or values.shape != chunk.sizes:
            raise damaged(self.path, f"a part of {key} does not have the shape {list(chunk.sizes)}")
        for offsets, target in boxes:
            target.copy_(values[tuple(slice(start, start + size) for start, size in zip(offsets, target.shape))])

    def check_for(self, key: str, tensor: Tensor) -> None:
        """Make sure that `fill` will not stop half-way."""
        for chunk, _ in self.overlaps(key, tensor):
            self._check(chunk.location, key)

    def check_share(self, rank: int, size: int, keys: set[str]) -> None:
        """The ranks together check these keys. On the mesh that saved, each gets what it reads anyway."""
        index, place = self.index, 0
        by_file, numbers = len(index.files) >= size, {name: number for number, name in enumerate(index.files)}
        for key in (key for key in index.tensors if key in keys):
            table = index.table(key)
            turns = table.column(FILE) if by_file else numpy.arange(place, place := place + len(table))
            for chunk in table.where(turns % size == rank):
                self._check(chunk.location, key)
        for turn, (key, blob) in enumerate(index.values.items(), place):
            if key in keys and (numbers[blob.file] if by_file else turn) % size == rank:
                self._check(blob, key)

    def _check(self, blob: Blob, key: str) -> None:
        if blob not in self._checked:
            self._read(blob, key)

    def _load(self, blob: Blob, key: str) -> Any:
        data = self._read(blob, key)
        try:
            return deserialize(data)
        except Exception as error:
            raise Error(
                f"the checkpoint {self.path} holds something other than data in {key}. If you trust it, allow its "
                "classes with torch.serialization.add_safe_globals"
            ) from error

    def _read(self, blob: Blob, key: str) -> bytes:
        try:
            if stream := self._streams.get(blob.file):
                stream.seek(blob.start)
                data, following = stream.read(blob.length), stream.read(CHECKSUM_BYTES)
            else:
                data = read_range(self.path / blob.file, blob.start, blob.length + CHECKSUM_BYTES)
                data, following = data[: blob.length], data[blob.length :]
        except FileNotFoundError:
            raise damaged(self.path, f"its file {blob.file} has gone since it was opened") from None
        except OSError as error:
            raise Error(f"cannot read {blob.file} of the checkpoint {self.path}: {error.strerror}") from None
        if not self._is_intact(blob, data, following):
            raise damaged(self.path, f"{key}, in its file {blob.file}, fails its checksum")
        self._checked.add(blob)
        if self.progress is not None:
            self.progress.advance(blob.length)
        return data

    def _is_intact(self, blob: Blob, data: bytes, following: bytes) -> bool:
        return following == _checksum(blob, data) if blob.checksum is None else zlib.crc32(data) == blob.checksum


def _checksum(blob: Blob, data: bytes) -> bytes:
    """It covers the place too, so that intact bytes from elsewhere fail it."""
    return zlib.crc32(data, zlib.crc32(f"{blob.file} {blob.start}".encode())).to_bytes(CHECKSUM_BYTES)


def write_data_file(
    stream: BinaryIO, name: str, rank: int, index: Index, values: dict[str, bytes], boxes: Iterable[tuple[str, Box]]
) -> None:
    """Write one rank's share, and note in the index where each part went."""

    def append(data: bytes) -> Blob:
        blob = Blob(name, stream.tell(), len(data))
        stream.writelines((data, _checksum(blob, data)))
        return blob

    # Tied names share one list.
    written = {id(tensor.chunks): list[Chunk]() for tensor in index.tensors.values()}
    for key, (offsets, tensor) in boxes:
        written[id(index.tensors[key].chunks)].append(Chunk(offsets, tuple(tensor.shape), append(serialize(tensor))))
    index.tensors = {
        key: tensor._replace(chunks=ChunkTable.of(written[id(tensor.chunks)], len(tensor.shape), {name: rank}))
        for key, tensor in index.tensors.items()
    }
    # They come last, so that most ranks have a tensor at the same place in their files.
    index.values = {key: append(data) for key, data in values.items()}
    index.files = {name: stream.tell()}


def encode_index(index: Index, pickled: bytes) -> bytes:
    document = {
        "launch": index.launch,
        "entries": {name: vars(entry) for name, entry in index.entries.items()},
        "tensors": {
            key: [
                dtype_name(dtype),
                shape,
                device_type,
                len(chunks),
                base64.b64encode(index.table(key).packed()).decode(),
            ]
            for key, (dtype, shape, device_type, chunks) in index.tensors.items()
        },
        "values": {key: blob[:3] for key, blob in index.values.items()},
        "files": index.files,
        "serial": index.serial,  # Last, for `read_serial`.
    }
    text = json.dumps(document, separators=(",", ":")).encode()
    if len(pickled) + len(text) > MAX_METADATA_BYTES - 100:
        raise Error(f"its index is larger than the limit of {MAX_METADATA_BYTES} bytes")
    return b"%b%b\napir checkpoint %d %d %08x\n" % (pickled, text, VERSION, len(text), zlib.crc32(pickled + text))


def read_index(folder: AnyPath) -> Index:
    try:
        return _read_index(folder, METADATA)
    except Damaged:
        if spares := _spares_in(folder):
            with contextlib.suppress(Damaged):
                return _read_index(folder, max(spares)[1])
        raise


def read_metadata(folder: AnyPath, name: str) -> bytes:
    try:
        if isinstance(file := folder / name, Path) and not stat.S_ISREG(file.stat().st_mode):
            raise damaged(folder, f"{name} is not an ordinary file")
        if file.stat().st_size > MAX_METADATA_BYTES:
            raise damaged(folder, f"{name} is larger than the limit of {MAX_METADATA_BYTES} bytes")
        return file.read_bytes()
    except FileNotFoundError:
        raise damaged(folder, f"its file {name} is missing") from None
    except OSError as error:
        raise Error(f"cannot read the checkpoint {folder}: {error.strerror}") from None


def _read_index(folder: AnyPath, name: str) -> Index:
    data = read_metadata(folder, name)
    if not (last := _LAST_LINE.search(data[-100:])):
        raise damaged(folder, f"{name} was cut short or changed, or apir did not write it")
    body, version, length = data[: -len(last[0])], int(last[1]), int(last[2])
    check_version(VERSION if version == 1 else version, VERSION, f"the checkpoint {folder}")
    if zlib.crc32(body) != int(last[3], 16):
        raise damaged(folder, f"{name} fails its checksum")
    try:
        index = _decode(json.loads(body[-length:]), version)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError, zlib.error) as error:
        raise damaged(folder, f"{name} holds no valid index ({error!r})") from None
    if strays := [name for name in index.files if not DATA_FILE.fullmatch(name)]:
        raise damaged(folder, f"{name} names {strays[0]!r}, which is none of its data files")
    check_index(index, folder)
    return index


def check_index(index: Index, folder: AnyPath) -> None:
    for key, blob in index.values.items():
        if min(blob.start, blob.length) < 0 or blob.start + blob.length > index.files.get(blob.file, 0):
            raise damaged(folder, f"{key} lies outside its data files")
    sizes, total = numpy.array([*index.files.values(), -1]), sum(index.files.values())
    for key, tensor in index.tensors.items():
        table = index.table(key)
        room = sizes.take(table.column(FILE), mode="clip") - table.column(START)
        if (table.rows < 0).any() or (table.column(LENGTH) > room).any():
            raise damaged(folder, f"{key} lies outside its data files")
        if not table.covers(tensor.shape):
            raise damaged(folder, f"it holds only a part of {key}")
        if math.prod(tensor.shape) * tensor.dtype.itemsize > total:
            raise damaged(folder, f"{key} is larger than its data files")


def read_serial(folder: AnyPath) -> int | None:
    """None if the index is damaged."""
    serial = serial_in(folder / METADATA)
    return max(spares)[0] if serial is None and (spares := _spares_in(folder)) else serial


def serial_in(file: AnyPath) -> int | None:
    """From the end of an index, which may be large. None if that is damaged or missing."""
    try:
        start = max(0, (size := size_of(file)) - 200)
        end = read_range(file, start, size - start)
    except ABSENT:
        return None
    except OSError as error:
        raise StoreError(f"cannot read {file}: {error.strerror}") from error
    if not _LAST_LINE.search(end):
        return None
    return int(found[1]) if (found := _SERIAL.search(end)) else 0


def _spares_in(folder: AnyPath) -> list[tuple[int, str]]:
    """Those that are complete, each after its serial number."""
    names = filter(SPARE_INDEX.fullmatch, names_in(folder))
    return [(serial, name) for name in names if (serial := serial_in(folder / name)) is not None]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _decode(document: dict[str, Any], version: int) -> Index:
    index = Index(document["launch"], files=dict(document["files"]), serial=document.get("serial", 0))
    index.entries = {name: Entry(**entry) for name, entry in document["entries"].items()}
    index.values = {key: Blob(*blob) for key, blob in document["values"].items()}
    files, total = {name: number for number, name in enumerate(index.files)}, 0
    names = list(files)
    for key, (name, shape, device_type, *chunks) in document["tensors"].items():
        if not isinstance(dtype := vars(torch)[name], torch.dtype):
            raise ValueError(f"{name} is not a dtype")
        if version == 1:
            rows = ChunkTable.of((Chunk(*each) for each in chunks[0]), len(shape), files).rows
        elif chunks[0] < 0 or (total := total + 8 * chunks[0] * width_for(len(shape))) > MAX_TABLE_BYTES:
            raise ValueError(f"{key} has {chunks[0]} chunks")
        else:
            rows = ChunkTable.unpacked(base64.b64decode(chunks[1]), chunks[0], len(shape)).rows
        index.tensors[key] = StoredTensor(dtype, tuple(shape), device_type, ChunkTable(rows, len(shape), names))
    return index
