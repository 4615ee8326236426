"""What one run of a function does to a rank's clock and to its memory."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from apir.cost.step.records import Exchange, Levels

COMPUTE, BLOCK, MEET, START, WAIT, SEND, RECEIVE = range(7)


class Event(NamedTuple):
    kind: int
    seconds: float = 0.0
    """Of the computing that comes before it."""
    exchange: Exchange | None = None
    key: Hashable = None
    """What matches a receive with its send, or the stages that meet."""


@dataclass
class Tape:
    events: list[Event] = field(default_factory=list)
    seconds: float = 0.0
    """Of all its computing."""
    flops: float = 0.0
    rise: int = 0
    """The most memory that it holds, above what was held before it."""
    change: Levels = (0, 0, 0)
    sending: Levels = (0, 0, 0)
    """The part of `change` that goes when its sends are over."""
    curve: list[tuple[float, Levels]] = field(default_factory=list)
    """The change so far, by seconds of computing."""
    _recorded: float = 0.0

    def add(self, kind: int, exchange: Exchange | None = None, key: Hashable = None) -> None:
        self.events.append(Event(kind, self.seconds - self._recorded, exchange, key))
        self._recorded = self.seconds
