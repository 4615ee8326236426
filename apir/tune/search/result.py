"""Where a search stands, and that as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from apir.cost.units import bytes_text, seconds_text
from apir.tune.search.records import OK, Limits, Objective, Outcome, Record


@dataclass(frozen=True, repr=False)
class Result:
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
        ranked, best = self.objective.ranked(self.tried), self.best
        rows = [("trial", self.objective.name, "memory", "settings")]
        for each in (*ranked, *(each for each in self.tried if each.status != OK)):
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
