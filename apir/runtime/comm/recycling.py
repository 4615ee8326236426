"""Memory for reduced gradients, used again once no tensor refers to it.

The C allocator gives its largest blocks back to the system as soon as they are freed, and faulting them in again
costs about as much as sending them.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from apir.runtime.heap import LARGEST_KEPT


@dataclass(eq=False)
class _Block:
    memory: Tensor
    lease: weakref.ref[object] | None = None

    def is_free(self) -> bool:
        return self.lease is None or self.lease() is None


class Recycler:
    """It grows only when no block is free, so it never holds more than the most that was in use at one time."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[_Block]] = defaultdict(list)

    def empty_like(self, x: Tensor) -> Tensor:
        """A contiguous CPU tensor."""
        if x.nbytes < LARGEST_KEPT:
            return x.new_empty(x.shape)
        block = next(filter(_Block.is_free, self._blocks[x.nbytes]), None) or self._new_block(x.nbytes)
        # The new storage keeps this array alive, so the array ends with the last tensor, view or storage object.
        lease = block.memory.numpy()
        block.lease = weakref.ref(lease)
        storage = torch.from_numpy(lease).untyped_storage()
        return x.new_empty(0).set_(storage, 0, x.shape)  # type: ignore[call-overload]

    def _new_block(self, size: int) -> _Block:
        """Free blocks of other sizes make room for it."""
        released = 0
        for other_size, blocks in self._blocks.items():
            for block in list(filter(_Block.is_free, blocks)):
                if released < size:
                    blocks.remove(block)
                    released += other_size
        with torch.inference_mode(False):
            self._blocks[size].append(_Block(torch.empty(size, dtype=torch.uint8, device="cpu")))
        return self._blocks[size][-1]
