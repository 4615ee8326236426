"""Counting the memory of tensors as Python does: a block goes with the last reference to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from apir.cost.step.strides import Strides


@dataclass(eq=False, slots=True)
class Block:
    size: int
    kind: int
    references: int = 0


@dataclass(eq=False, slots=True)
class Held:
    """A tensor."""

    block: Block
    strides: Strides = None
    started: Any = None
    """The background collective that is to fill it."""


class Heap:
    def __init__(self) -> None:
        self.levels = [0, 0, 0]
        self.total = self.peak = 0

    def allocate(self, size: int, kind: int) -> Block:
        self.levels[kind] += size
        self.total += size
        self.peak = max(self.peak, self.total)
        return Block(size, kind)

    def keep(self, held: Held) -> Held:
        held.block.references += 1
        return held

    def drop(self, held: Held) -> None:
        block = held.block
        block.references -= 1
        if not block.references:
            self.free(block)

    def hand_on(self, held: Held) -> Held:
        """Give up a reference without freeing, to a caller that takes one of its own."""
        held.block.references -= 1
        return held

    def free(self, block: Block) -> None:
        self.levels[block.kind] -= block.size
        self.total -= block.size


def foreign() -> Held:
    """A tensor that the caller holds, and that is counted elsewhere."""
    return Held(Block(0, 0, 1))
