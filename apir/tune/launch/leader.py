"""Node 0: the search itself, its state on disk, and the final run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from apir.errors import Error, warn
from apir.tune.job import protocol
from apir.tune.launch.config import Config
from apir.tune.launch.launches import settings_of
from apir.tune.launch.nodes import Nodes, free_port
from apir.tune.launch.state import State
from apir.tune.launch.worker import BEST, FINAL, PREDICT, TRIAL, Task, Worker
from apir.tune.search import CRASHED, INTERRUPTED, OK, TIMED_OUT, Candidate, Outcome, Prediction, Record, Search
from apir.tune.search.candidate import BUILT_IN
from apir.tune.search.ordering import ordered
from apir.tune.search.outputs import HISTORY, REPORT
from apir.tune.search.result import outcome_text

MOST_PREDICTIONS = 2000
CRASHES_ALIKE = 3
PREDICTION_TRIALS = 5
"""Predicting may take as long as so many trials."""

Predict = Callable[[list[Candidate]], Sequence[Prediction] | None]


def search_from(
    config: Config,
    state: State,
    predict: Predict | None = None,
    output: Path | None = None,
    show: Callable[[str], None] | None = None,
) -> Search:
    """As far as the state has come. Without `predict`, it has only the predictions that are stored."""

    def recall(candidates: list[Candidate]) -> Sequence[Prediction] | None:
        if [each for each, _ in state.predicted] == candidates:
            return [prediction for _, prediction in state.predicted]
        return predict(candidates) if predict else None

    recalls = recall if config.predicts else None
    search = Search(config.space, config.objective, config.limits, config.prune, recalls, output, show)
    search.spent = state.other_seconds
    for number, candidate, outcome in state.trials:
        search.record(number, candidate, outcome)
    return search


class Leader:
    def __init__(
        self, config: Config, state: State, nodes: Nodes, worker: Worker, output: Path, show: Callable[[str], None]
    ) -> None:
        self._config, self._state, self._nodes, self._worker = config, state, nodes, worker
        self._output, self._show = output, show
        self._places = {candidate: index for index, candidate in enumerate(config.space.candidates())}
        self._search = search_from(config, state, self._predict, output, show)
        self._earlier_trials = len(state.trials)

    def run(self, insists_on_final: bool) -> None:
        result = self._search.run(self._trial)
        self._show(f"\n{result}\nwritten: {self._output / HISTORY}, {self._output / REPORT}")
        if result.best is None:
            raise Error(f"no trial succeeded; {self._output / (HISTORY if result.pruned else 'trials')} has the causes")
        if self._config.objective.goal == "memory" and not result.best.peak_memory:
            warn("no trial's memory is known, so the best is the fastest; give metric.memory_pattern")
        best = result.best.candidate
        self._perform(Task(BEST, self._places[best]))
        if insists_on_final or (self._config.runs_final and self._state.finished != best):
            self._show(f"final run: {best}")
            if (outcome := self._perform(Task(FINAL, self._places[best]))).status != OK:
                raise Error(f"the final run failed: {outcome_text(outcome, self._config.objective)}")
            self._state.finished = best
            self._state.save(self._output)
        elif self._config.runs_final:
            self._show("its final run has been done; --run-best repeats it")
        self._nodes.next_task(None)

    def _perform(self, task: Task) -> Outcome:
        return self._worker.perform(Task(*self._nodes.next_task(task._replace(port=free_port()))))

    def _trial(self, number: int, candidate: Candidate) -> Outcome:
        self._give_up_on_a_broken_job()
        allowed = self._config.limits.trial_seconds or math.inf
        task = Task(TRIAL, self._places[candidate], number=number, seconds=min(allowed, self._search.seconds_left))
        outcome = self._perform(task)
        if outcome.status == TIMED_OUT and task.seconds < allowed:
            seconds = max(outcome.seconds, task.seconds)
            outcome = dataclasses.replace(outcome, status=INTERRUPTED, seconds=seconds, detail="the total time is over")
        if outcome.status == OK and self._config.limits.memory and not outcome.peak_memory:
            warn("the job's memory is not known, so limits.memory does not hold; give metric.memory_pattern")
        self._state.trials.append((number, candidate, outcome))
        self._state.save(self._output)
        return outcome

    def _give_up_on_a_broken_job(self) -> None:
        outcomes = [outcome for _, _, outcome in self._state.trials]
        causes = {each.detail.rpartition(": ")[2] if each.status == CRASHED else None for each in outcomes}
        if self._earlier_trials < len(outcomes) == CRASHES_ALIKE and len(causes) == 1 and None not in causes:
            raise Error(
                f"the first {CRASHES_ALIKE} trials crashed alike ({outcomes[0].detail}); their logs are in "
                f"{self._output / 'trials'}. Run again to go on, with --retry to repeat them"
            )

    def _predict(self, candidates: list[Candidate]) -> list[Prediction] | None:
        """One launch, with the first candidate's flags, which ends at the first training call."""
        config, search = self._config, self._search
        if len(candidates) == 1 or search.seconds_left <= 0:
            return None
        promising = [
            each.candidate for each in ordered(list(map(Record, candidates)), [], config.objective, config.limits)
        ]
        keys = {each: repr(settings_of(config, each)) for each in candidates}
        firsts: dict[str, Candidate] = {}
        for each in promising:
            firsts.setdefault(keys[each], each)
        asked = list(firsts.values())[:MOST_PREDICTIONS]
        self._show(f"predicting {len(candidates)} candidates")
        seconds = min(PREDICTION_TRIALS * (config.limits.trial_seconds or math.inf), search.seconds_left)
        task = Task(PREDICT, self._places[asked[0]], seconds=seconds, predict=[self._places[each] for each in asked])
        outcome, folder = self._perform(task), self._worker.folder_of(task)
        search.spent += outcome.seconds
        self._state.other_seconds += outcome.seconds
        survey = protocol.read_survey(folder)
        found = survey.predictions if survey else None
        if survey and config.space.batch_size not in (None, survey.rows):
            warn(f"batch_size is {config.space.batch_size}, but the model's first call has {survey.rows} rows")
            found = None if {"micro_batch_size", "microbatches"} & config.delivery.wired else found
        predictions = self._spread(candidates, keys, asked, found) if found else None
        if not found:
            self._show(f"  none could be predicted, so rules of thumb give the order; see {folder.with_suffix('.log')}")
        # A job that crashed may have been fixed by the next run. One that is too slow would only take as long again.
        if survey or (outcome.status == TIMED_OUT and search.seconds_left > 0):
            self._state.predicted = list(zip(candidates, predictions or [Prediction()] * len(candidates)))
        self._state.save(self._output)
        return predictions

    def _spread(
        self, candidates: list[Candidate], keys: dict[Candidate, str], asked: list[Candidate], found: list[Prediction]
    ) -> list[Prediction]:
        """Over the values of the job's own settings. Those may change the model, so only the speed is carried over."""
        theirs = self._config.delivery.wired - set(BUILT_IN)
        owns = {each: repr([value for name, value in each.settings.items() if name in theirs]) for each in candidates}
        places = {(keys[each], owns[each]): index for index, each in enumerate(candidates)}
        by_key, predictions = {keys[each]: prediction for each, prediction in zip(asked, found)}, []
        for each in candidates:
            said = by_key.get(keys[each], Prediction(capacity=found[0].capacity))
            if owns[each] != owns[asked[0]]:
                said = Prediction(said.step_time, capacity=said.capacity)
            elif said.same_as is not None:
                twin = places.get((keys[asked[said.same_as]], owns[each]))
                said = dataclasses.replace(said, invalid=None, same_as=twin)
            predictions.append(said)
        return predictions
