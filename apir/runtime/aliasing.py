"""Values of the IR have no identity, so generated code may return one memory twice. Callers write to what they get."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from apir.comm.resharding import LocalShards


def made_private(results: Mapping[int, LocalShards], given: Iterable[LocalShards]) -> dict[int, LocalShards]:
    """The results, contiguous, and copied where they overlap each other or what the caller gave."""
    foreign = {piece.untyped_storage().data_ptr() for pieces in given for piece in pieces.values()}
    taken: dict[int, list[range]] = {}

    def private(piece: Tensor) -> Tensor:
        storage = piece.untyped_storage().data_ptr()
        span = range(piece.data_ptr(), piece.data_ptr() + piece.nbytes)
        overlaps = any(span.start < other.stop and other.start < span.stop for other in taken.get(storage, ()))
        if overlaps or storage in foreign or not piece.is_contiguous():
            return piece.detach().clone(memory_format=torch.contiguous_format)
        taken.setdefault(storage, []).append(span)
        return piece

    copies = {}
    for index, pieces in results.items():
        distinct = {key: private(piece) for key, piece in {id(piece): piece for piece in pieces.values()}.items()}
        copies[index] = {rank: distinct[id(piece)] for rank, piece in pieces.items()}
    return copies


def apart(values: Sequence[Any], others: Iterable[Any]) -> list[Any]:
    """Copies of those that share memory with each other or with the others: no pass can see that they do."""
    seen = {each.untyped_storage().data_ptr() for each in others if isinstance(each, Tensor)}

    def own(tensor: Tensor) -> Tensor:
        if (address := tensor.untyped_storage().data_ptr()) in seen:
            return tensor.clone()
        seen.add(address)
        return tensor

    return [own(each) if isinstance(each, Tensor) else each for each in values]
