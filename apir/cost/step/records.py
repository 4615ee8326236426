"""What an estimate says. Times are in seconds from the start of the step, and sizes in bytes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from apir.cost.units import bytes_text, seconds_text
from apir.ir.graph import Location

ACTIVATIONS, GRADIENTS, GATHERED = range(3)
LEVEL_NAMES = ("activations", "gradients and backward's values", "gathered weights")
Levels = tuple[int, ...]
"""What forward made, what backward made, and gathered weights."""


class Resting(NamedTuple):
    """The memory that a rank holds between steps."""

    weights: int
    optimizer: int
    inputs: int


@dataclass(eq=False)
class Communication:
    """One collective or send of a stage's program, with its totals for a step."""

    name: str
    over: str
    direction: str
    location: Location
    stage: int
    nbytes: float
    """What a rank sends in one call."""
    duration: float
    crosses_nodes: bool
    calls: int = 0
    exposed: float = 0.0
    """The time that it takes from computing."""


class Span(NamedTuple):
    kind: str
    """A phase, `optimizer`, `blocking`, or in the background `background` inside a node and `network` between nodes."""
    name: str
    start: float
    end: float
    location: Location | None = None


@dataclass
class StageEstimate:
    """For the stage's fullest rank. `compute`, `exposed` and `idle` add up to the step's time."""

    resting: Resting
    peak_memory: int = 0
    compute: float = 0.0
    exposed: float = 0.0
    idle: float = 0.0
    flops: float = 0.0
    traffic: float = 0.0
    spans: list[Span] = field(default_factory=list, repr=False)
    memory: list[tuple[float, Levels]] = field(default_factory=list, repr=False)
    """Above `resting`. Like `spans`, it is filled only for an estimate in detail."""


@dataclass(repr=False)
class Estimate:
    step_time: float
    stages: list[StageEstimate]
    collectives: list[Communication]

    @property
    def peak_memory(self) -> int:
        return max(stage.peak_memory for stage in self.stages)

    @property
    def traffic(self) -> int:
        """What the busiest rank sends."""
        return round(max(stage.traffic for stage in self.stages))

    @property
    def flops(self) -> float:
        """In the matmuls, convolutions and attention of the busiest rank."""
        return max(stage.flops for stage in self.stages)

    def __repr__(self) -> str:
        memory, traffic = bytes_text(self.peak_memory), bytes_text(self.traffic)
        return f"Estimate(step_time={seconds_text(self.step_time)}, peak_memory={memory}, traffic={traffic})"
