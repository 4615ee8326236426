"""The search: predict, then try the most promising candidate, prune, and repeat.

It reads no clock and draws no random number. Processes that give it the same figures make the same choices.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from apir.cost.units import bytes_text
from apir.errors import Error
from apir.tune.search import pruning
from apir.tune.search.ordering import ordered
from apir.tune.search.outputs import write_outputs
from apir.tune.search.records import (
    CRASHED,
    INTERRUPTED,
    OK,
    OUT_OF_MEMORY,
    Limits,
    Objective,
    Outcome,
    Prediction,
    Record,
    SearchResult,
    outcome_text,
)
from apir.tune.search.space import Candidate, SearchSpace


class TrialSearch:
    def __init__(
        self,
        space: SearchSpace,
        objective: Objective | None = None,
        limits: Limits | None = None,
        prune: Collection[str] = pruning.RULES,
        predict: Callable[[list[Candidate]], Sequence[Prediction] | None] | None = None,
        output: str | os.PathLike[str] | None = None,
        show: Callable[[str], None] | None = None,
    ) -> None:
        self.space, self.objective, self.limits = space, objective or Objective(), limits or Limits()
        self._enabled, self._predict, self._show = prune, predict, show or (lambda text: None)
        self._output = None if output is None else Path(output)
        self._records = {record.candidate: record for record in pruning.by_settings(space, prune)}
        if all(record.rule for record in self._records.values()):
            first = next(iter(self._records.values()))
            raise Error(f"none of the {len(self._records)} candidates can run; for {first.candidate}: {first.reason}")
        self.spent = 0.0
        """The seconds that count towards the total limit."""

    @property
    def seconds_left(self) -> float:
        return (self.limits.total_seconds or math.inf) - self.spent

    def record(self, number: int, candidate: Candidate, outcome: Outcome) -> Outcome:
        """Take in a trial, of this run or of one before it, and return the outcome as it counts."""
        self.spent += outcome.seconds
        if outcome.status == OK and (outcome.peak_memory or 0) > (self.limits.memory or math.inf):
            used, limit = bytes_text(outcome.peak_memory or 0), bytes_text(self.limits.memory or 0)
            outcome = dataclasses.replace(outcome, status=OUT_OF_MEMORY, detail=f"used {used} of {limit}")
        elif outcome.status == OK and (outcome.metric is None or not math.isfinite(outcome.metric)):
            outcome = dataclasses.replace(outcome, status=CRASHED, detail=f"the metric is {outcome.metric}")
        if outcome.status != INTERRUPTED:
            self._records[candidate] = Record(candidate, self._records[candidate].prediction, outcome, number)
        return outcome

    def run(self, trial: Callable[[int, Candidate], Outcome]) -> SearchResult:
        while True:
            result = self.result()
            if self._output is not None:
                write_outputs(result, self._output)
            if result.ending:
                return result
            number = max((each.number or 0 for each in result.tried), default=0) + 1
            candidate = result.waiting[0].candidate
            most = min(len(result.tried) + len(result.waiting), self.limits.trials or math.inf)
            self._show(f"trial {number} (at most {most - len(result.tried) - 1} more): {candidate}")
            outcome = self.record(number, candidate, trial(number, candidate))
            is_best = (best := self.objective.best(self._records.values())) and best.candidate == candidate
            self._show(f"  {outcome_text(outcome, self.objective)}" + (", the best so far" if is_best else ""))

    def result(self) -> SearchResult:
        """Where the search stands. It predicts if that is still to be done."""
        self._take_predictions()
        tried = sorted((each for each in self._records.values() if each.outcome), key=lambda each: each.number or 0)
        evidence = pruning.Evidence(tried, self.space, self.objective, self.limits, self._enabled)
        rest = [each if each.rule else evidence.judge(each) for each in self._records.values() if not each.outcome]
        waiting = ordered([each for each in rest if not each.rule], tried, self.objective, self.limits)
        ending = ""
        if not waiting:
            ending = "every candidate is tried or pruned"
        elif len(tried) >= (self.limits.trials or math.inf):
            ending = "the limit on trials is reached"
        elif self.seconds_left <= 0:
            ending = "the limit on total time is reached"
        return SearchResult(tried, waiting, [each for each in rest if each.rule], self.objective, self.limits, ending)

    def _take_predictions(self) -> None:
        predict, self._predict = self._predict, None
        asked = [each for each in pruning.by_settings(self.space, self._enabled) if not each.rule] if predict else []
        if not predict or (predictions := predict([each.candidate for each in asked])) is None:
            return
        predicted = [
            dataclasses.replace(self._records[each.candidate], prediction=prediction)
            for each, prediction in zip(asked, predictions, strict=True)
        ]
        for before, after in zip(predicted, pruning.by_prediction(predicted, self._enabled)):
            self._records[before.candidate] = before if before.outcome else after
