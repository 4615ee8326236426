"""What a search aims at, and what it knows of each candidate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from apir.formats import values
from apir.tune.search.candidate import Candidate

OK, OUT_OF_MEMORY, CRASHED, TIMED_OUT = "ok", "out_of_memory", "crashed", "timed_out"
INTERRUPTED = "interrupted"
"""Of a trial that the search's total time cut short. It says nothing about the candidate."""
PRUNED, NOT_TRIED = "pruned", "not_tried"
DOUBT, ROUGH_DOUBT = 1.1, 1.4
"""Predicted memory may be too high by these factors. Rough figures are furthest off where micro-batches are small."""


@dataclass(frozen=True)
class Prediction:
    step_time: float | None = None
    peak_memory: float | None = None
    """Bytes on the fullest device."""
    invalid: str | None = None
    """Why it cannot run, or need not."""
    same_as: int | None = None
    """The index of another candidate, among those predicted together, that runs the same program."""
    capacity: float | None = None
    """The bytes that a device has."""
    microbatches: int | None = None
    is_rough: bool = False
    """Whether the figures were found without compiling this candidate."""

    @property
    def doubt(self) -> float:
        return ROUGH_DOUBT if self.is_rough else DOUBT


@dataclass(frozen=True)
class Outcome:
    status: str
    metric: float | None = None
    peak_memory: float | None = None
    seconds: float = 0.0
    """How long the whole trial took."""
    detail: str = ""


@dataclass(frozen=True)
class Record:
    candidate: Candidate
    prediction: Prediction = Prediction()
    outcome: Outcome | None = None
    number: int | None = None
    """Of its trial, from 1."""
    rule: str = ""
    """The rule that pruned it."""
    reason: str = ""

    @property
    def status(self) -> str:
        return self.outcome.status if self.outcome else PRUNED if self.rule else NOT_TRIED

    @property
    def metric(self) -> float | None:
        return self.outcome.metric if self.outcome and self.outcome.status == OK else None

    @property
    def peak_memory(self) -> float | None:
        return self.outcome.peak_memory if self.outcome else None


@dataclass(frozen=True)
class Limits:
    trials: int | None = None
    trial_seconds: float | None = None
    total_seconds: float | None = None
    memory: float | None = None
    """Bytes on one device."""


@dataclass(frozen=True)
class Objective:
    goal: str = "speed"
    """With "memory", the best is the leanest of the `fastest`."""
    direction: str = "min"
    name: str = "step time"
    fastest: int = 3

    def __post_init__(self) -> None:
        object.__setattr__(self, "goal", values.choice("objective", self.goal, ("speed", "memory")))
        object.__setattr__(self, "direction", values.choice("metric.direction", self.direction, ("min", "max")))
        object.__setattr__(self, "fastest", values.count("fastest", self.fastest))

    @property
    def places(self) -> int:
        """How many of the fastest can be the best."""
        return self.fastest if self.goal == "memory" else 1

    @property
    def sign(self) -> int:
        """Times the metric, less is better."""
        return 1 if self.direction == "min" else -1

    def ranked(self, records: Iterable[Record]) -> list[Record]:
        """Those that ran, from the fastest."""
        return sorted((each for each in records if each.metric is not None), key=lambda r: self.sign * (r.metric or 0))

    def best(self, records: Iterable[Record]) -> Record | None:
        leaders = self.ranked(records)[: self.places]
        return min(leaders, key=lambda each: each.peak_memory or float("inf"), default=None)
