"""The one writer of shards: it decides which rank writes which chunk, so that replicas are stored once."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.accelerators import record_event
from apir.checkpoint.formats.native import MAX_CHUNK_BYTES, Entry, Index, dtype_name, write_data_file
from apir.checkpoint.parts import MODEL, OPTIMIZER, RESERVED, StatePart, named_state, parameters_of
from apir.checkpoint.ranks import Ranks
from apir.checkpoint.reader import StoredTensor
from apir.checkpoint.serialization import (
    KeyPath,
    Node,
    dotted,
    flatten,
    is_dense,
    serialize,
    serialize_checked,
    tensors_by_path,
)
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.ir.types import TensorType
from apir.materialize.slots import local_shards
from apir.storage.boxes import Box, boxes_of, split
from apir.storage.paths import AnyPath, durable
from apir.storage.progress import Progress, showing_progress
from apir.tensor import ShardedTensor, type_of

SMALL_BYTES = 2**20
"""The ranks take turns to write replicated tensors that are larger."""


class RankOutline(NamedTuple):
    """What ranks compare before they write."""

    contents: bytes
    """A digest of `Writer.contents`."""
    digests: dict[str, bytes]
    """Of each part that may differ between them."""


class Writer:
    def __init__(self, parts: Sequence[StatePart], ranks: Ranks, folder: AnyPath) -> None:
        self._folder = folder
        self._parts, self._ranks, self.index = parts, ranks, Index(ranks.launch)
        self._own: dict[str, Any] = {}
        """State that may differ between ranks, but for its sharded tensors."""
        self._sharded: dict[int, str] = {}
        self._tensors: dict[str, Tensor] = {}
        self._values: dict[str, bytes] = {}
        self._boxes: list[tuple[str, Box]] = []
        self._copies: list[Any] = []
        """The ends of the copies from devices that are under way."""
        self.contents: list[str] = []
        """The tensors that the ranks write together, and the other parts."""

    def outline(self) -> RankOutline:
        digests = {}
        for part in self._parts:
            entry = self.index.entries[part.name] = Entry(part.kind, type(part.thing).__name__, [])
            state = part.state()
            if part.kind == OPTIMIZER:
                named = parameters_of(part.thing, self._parts)
                entry.parameters = {name: (dtype_name(p.dtype), list(p.shape)) for name, p in named.items()}
                state = named_state(state, list(named))
            if part.kind in (MODEL, OPTIMIZER):
                entry.tree = self._add(state, part.path, with_values=self._ranks.rank == 0)
            else:
                self._own[part.name] = state
                digests[part.name] = _digest(state, part.path) if self._ranks.size > 1 else b""
                for path, tensor in tensors_by_path(state, part.path):
                    if isinstance(tensor, ShardedTensor):
                        self._sharded.setdefault(id(tensor), dotted(path))
                        self._tensors[dotted(path)] = tensor
        self.contents = [*(f"{key}: {type_of(tensor)}" for key, tensor in self._tensors.items()), *digests]
        return RankOutline(hashlib.blake2b(ascii(self.contents).encode(), digest_size=16).digest(), digests)

    def take_share(self, outlines: Sequence[RankOutline], copy: bool) -> None:
        """With `copy`, later changes to the tensors do not reach the checkpoint."""
        rank, shared = self._ranks.rank, set(self._tensors)
        for part in (part for part in self._parts if part.name in self._own):
            entry, state = self.index.entries[part.name], self._own.pop(part.name)
            digests, before = [each.digests[part.name] for each in outlines], set(self._tensors)
            is_common = len(set(digests)) == 1
            if rank == 0 or is_common:
                entry.tree = self._add(state, part.path, with_values=rank == 0)
                shared |= self._tensors.keys() - before if is_common else set()
            elif digests[rank] != digests[0]:
                entry.by_rank[str(rank)] = self._add(state, (RESERVED, "ranks", str(rank), part.name))
        loads = [0] * self._ranks.size
        stored: dict[int | str, StoredTensor] = {}
        for key, tensor in self._tensors.items():
            # Tied names share one list of chunks, but not with a rank's own state, which each writes in full.
            if (identity := id(tensor) if key in shared else key) not in stored:
                stored[identity] = StoredTensor(tensor.dtype, tuple(tensor.shape), tensor.device.type, [])
                shards = local_shards(tensor)
                if key not in shared or rank in _writers(tensor, loads):
                    boxes = (box for at, shard in shards for box in boxes_of(type_of(tensor), at, shard))
                    chunks = (chunk for box in boxes for chunk in _chunks_of(box))
                    self._boxes += [(key, Box(at, _snapshot(each) if copy else each)) for at, each in chunks]
            self.index.tensors[key] = stored[identity]
        devices = {each.device for each in self._tensors.values() if each.is_cuda and copy}
        self._copies = list(map(record_event, devices))
        self._tensors.clear()

    def write(self, path: AnyPath) -> Index:
        path.parent.mkdir(parents=True, exist_ok=True)
        for event in self._copies:
            event.synchronize()
        total = sum(box.values.nbytes for _, box in self._boxes)
        with showing_progress(f"saving {self._folder}", total) as progress, durable(path) as stream:
            write_data_file(stream, path.name, self._ranks.rank, self.index, self._values, self._chunks(progress))
        return self.index

    def _chunks(self, progress: Progress) -> Iterator[tuple[str, Box]]:
        """Each is let go once it has been written."""
        boxes, self._boxes = self._boxes[::-1], []
        while boxes:
            key, box = boxes.pop()
            yield key, box if _owns_storage(box.values) else Box(box.offsets, _copied(box.values))
            progress.advance(box.values.nbytes)

    def _add(self, state: Any, path: KeyPath, with_values: bool = True) -> Node:
        def name_leaf(path: KeyPath, leaf: Any) -> str:
            if path[:2] == (RESERVED, "ranks") and id(leaf) in self._sharded:
                return self._sharded[id(leaf)]
            key = dotted(path)
            if key in self.index.paths:
                raise Error(f"two things in it have the name {key}")
            if is_dense(leaf):
                if leaf.is_meta:
                    raise Error(f"{key} is on the meta device, and has no values; compile its model and give it values")
                self._tensors[key] = leaf
            elif with_values:
                self._values[key] = serialize_checked(leaf, key)
            else:
                return key
            self.index.paths[key] = path
            return key

        return flatten(state, path, name_leaf)


def check_contents(contents: Sequence[list[str]], path: AnyPath) -> None:
    first = contents[0]
    for rank, own in enumerate(contents):
        if own != first:
            ours, theirs = next(pair for pair in zip([*first, "no more"], [*own, "no more"]) if pair[0] != pair[1])
            raise Error(
                f"cannot save the checkpoint {path}: where rank 0 has {ours}, rank {rank} has {theirs}. "
                "Every rank must save the same things"
            )


def _digest(state: Any, path: KeyPath) -> bytes:
    hasher = hashlib.blake2b(digest_size=16)

    def note(path: KeyPath, leaf: Any) -> str:
        if not is_dense(leaf):
            hasher.update(serialize_checked(leaf, dotted(path)))
        else:
            hasher.update(str(type_of(leaf)).encode())
            is_local = not (isinstance(leaf, ShardedTensor) or leaf.is_meta)
            for _, chunk in _chunks_of(Box((0,) * leaf.dim(), leaf.detach())) if is_local else ():
                hasher.update(serialize(_copied(chunk)))
        return ""

    hasher.update(repr(flatten(state, path, note)).encode())
    return hasher.digest()


def _writers(tensor: Tensor, loads: list[int]) -> Container[int]:
    """Of the processes that hold the same shard, the one that has written least writes it."""
    held = type_of(tensor)
    if isinstance(tensor, ShardedTensor) and not tensor.world.is_embedded:
        groups = _holders(tensor.world.mesh, held)
    else:
        groups = [list(range(len(loads))) if held.nbytes > SMALL_BYTES else [0]]
    if len(groups) == len(loads):
        return range(len(loads))
    writers = {min(group, key=loads.__getitem__) for group in groups}
    for rank in writers:
        loads[rank] += held.nbytes // len(groups)
    return writers


@lru_cache(maxsize=256)
def _holders(mesh: Mesh, held: TensorType) -> list[list[int]]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in range(mesh.size):
        if held.is_held_at(at := mesh.coordinates(rank)):
            groups.setdefault(tuple(at[axis.name] for axis in sorted(held.axes)), []).append(rank)
    return list(groups.values())


def _chunks_of(box: Box) -> Iterator[Box]:
    return split(box, MAX_CHUNK_BYTES // box.values.itemsize)


def _copied(values: Tensor) -> Tensor:
    return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)


def _snapshot(values: Tensor) -> Tensor:
    """From a GPU it is only queued, ahead of any later write. The host does not wait."""
    if not values.is_cuda:
        return _copied(values)
    return torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True).copy_(values, non_blocking=True)


def _owns_storage(values: Tensor) -> bool:
    """`torch.save` writes all the memory behind a view."""
    return values.is_cpu and values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
