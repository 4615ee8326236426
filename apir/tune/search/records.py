"""What a search aims at, what it knows of each candidate, and its result as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from apir.cost.units import bytes_text, seconds_text
from apir.formats import values
from apir.tune.search.space import Candidate

OK, OUT_OF_MEMORY, CRASHED, TIMED_OUT = "ok", "out_of_memory", "crashed", "timed_out"
INTERRUPTED = "interrupted"
"""Of a trial that the search's total time cut short. It says nothing about the candidate."""
PRUNED, NOT_TRIED = "pruned", "not_tried"
COMPILED_MARGIN, ESTIMATED_MARGIN = 1.1, 1.4
"""Predicted memory may be too high by these factors. Estimates are furthest off where micro-batches are small."""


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
    """Whether the figures are estimates, made without compiling this candidate."""

    @property
    def margin(self) -> float:
        return ESTIMATED_MARGIN if self.is_rough else COMPILED_MARGIN


@dataclass(frozen=True)
class Outcome:
    status: str
    metric: float | None = None
    peak_memory: float | None = None
    seconds: float = 0.0
    """How long the trial took, from launch to end."""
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
        """Multiplied by it, a lower metric is better."""
        return 1 if self.direction == "min" else -1

    def ranked(self, records: Iterable[Record]) -> list[Record]:
        """Those that ran, from the fastest."""
        return sorted((each for each in records if each.metric is not None), key=lambda r: self.sign * (r.metric or 0))

    def best(self, records: Iterable[Record]) -> Record | None:
        leaders = self.ranked(records)[: self.places]
        return min(leaders, key=lambda each: each.peak_memory or float("inf"), default=None)


@dataclass(frozen=True, repr=False)
class SearchResult:
    tried: Sequence[Record]
    waiting: Sequence[Record]
    """The most promising first."""
    pruned: Sequence[Record]
    objective: Objective
    limits: Limits
    ending: str
    """Why no more trials are run; empty while they are."""

    @property
    def records(self) -> list[Record]:
        return [*self.tried, *self.waiting, *self.pruned]

    @property
    def best(self) -> Record | None:
        return self.objective.best(self.tried)

    @property
    def standings(self) -> list[Record]:
        """The trials from the fastest, and then those that failed."""
        return [*self.objective.ranked(self.tried), *(each for each in self.tried if each.metric is None)]

    def counts(self) -> str:
        counts = Counter(record.status.replace("_", " ") for record in self.records)
        total = f"{counts.total()} candidate{'s' * (counts.total() > 1)}: "
        return total + ", ".join(f"{count} {name}" for name, count in counts.items())

    def listing(self) -> str:
        """Every candidate, with what is known of it."""
        width = max(len(str(each.candidate)) for each in self.records)
        lines = [f"{each.candidate!s:{width}}  {self._known(each)}".rstrip() for each in self.records]
        return "\n".join([*lines, self.counts()])

    def __repr__(self) -> str:
        best, rows = self.best, [("trial", self.objective.name, "memory", "settings")]
        for each in self.standings:
            figure = each.status.replace("_", " ") if each.metric is None else metric_text(each.metric, self.objective)
            memory = bytes_text(each.peak_memory) if each.peak_memory else ""
            rows.append((f"{'* ' * (each is best)}{each.number}", figure, memory, str(each.candidate)))
        lines = [f"{number:>5}  {figure:>13}  {memory:>9}  {settings}" for number, figure, memory, settings in rows]
        verdict = f"best: {best.candidate}" if best else "no trial succeeded"
        return "\n".join([*lines, self.counts() + (f"; {self.ending}" if self.ending else ""), verdict])

    def _known(self, record: Record) -> str:
        if record.outcome:
            return f"trial {record.number}: {outcome_text(record.outcome, self.objective)}"
        if record.rule:
            return f"pruned ({record.rule}): {record.reason}"
        return f"predicted {text}" if (text := prediction_text(record)) else ""


def metric_text(metric: float, objective: Objective) -> str:
    if objective.name == Objective.name and metric > 0:
        return seconds_text(metric)
    return f"{metric:,.0f}" if 1e4 <= abs(metric) < 1e12 else f"{metric:.4g}"


def prediction_text(record: Record) -> str:
    time, memory = record.prediction.step_time, record.prediction.peak_memory
    return ", ".join(filter(None, [seconds_text(time) if time else "", bytes_text(memory) if memory else ""]))


def outcome_text(outcome: Outcome, objective: Objective) -> str:
    if outcome.status != OK or outcome.metric is None:
        return outcome.status.replace("_", " ") + (f": {outcome.detail}" if outcome.detail else "")
    memory = f", {bytes_text(outcome.peak_memory)}" if outcome.peak_memory else ""
    return f"{objective.name} {metric_text(outcome.metric, objective)}{memory}"
