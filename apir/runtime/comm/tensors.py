"""Tensors as messages: made dense, packed together, and reduced."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from apir.errors import Error

Shape = Sequence[int]

# Below this, one more message costs more than a copy.
SMALL_BYTES = 128 * 1024

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def dense(x: Tensor) -> Tensor:
    """The values of `x`, lying in memory in order. It copies only if it must."""
    return x.detach().resolve_conj().resolve_neg().contiguous()


def copy_of(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.detach().reshape(-1) for x in tensors])


def unflatten(flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Views of `flat`."""
    parts = flat.split_with_sizes([torch.Size(shape).numel() for shape in shapes])
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes)]


def check_reduction(reduction: str, what: str) -> None:
    if reduction not in _REDUCTIONS:
        raise Error(f"{what}: the reduction {reduction!r} is not one of {', '.join(_REDUCTIONS)}")


def fold(terms: Sequence[Tensor], reduction: str, out: Tensor) -> Tensor:
    """Reduce two or more terms in order, so that every rank gets the same bits. `out` may be one of the first two."""
    total = terms[0]
    for term in terms[1:]:
        total = _REDUCTIONS[reduction](total, term, out=out)
    return total


class Bucket:
    """Tensors of one dtype as few messages: each large one as it is, and the small ones in one."""

    def __init__(self, tensors: Sequence[Tensor], what: str) -> None:
        if len(kinds := {f"{x.dtype} on {x.device}" for x in tensors}) > 1:
            raise Error(f"{what}: a bucket has one dtype and device, but this one has {' and '.join(sorted(kinds))}")
        self._is_small = [x.nbytes < SMALL_BYTES for x in tensors]
        self._small_shapes = [x.shape for x, is_small in zip(tensors, self._is_small) if is_small]

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        small = [x for x, is_small in zip(tensors, self._is_small) if is_small]
        large = [dense(x) for x, is_small in zip(tensors, self._is_small) if not is_small]
        return [*large, flatten(small)] if small else large

    def unpack(self, messages: Sequence[Tensor]) -> list[Tensor]:
        """Tensors that share no memory with each other."""
        large = iter(messages)
        small = iter(unflatten(messages[-1], self._small_shapes) if self._small_shapes else ())
        return [next(small).clone() if is_small else next(large) for is_small in self._is_small]
