"""One run of `apir-tune search`. Node 0 chooses the trials and keeps the state, and all nodes run them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from apir.errors import Error, warn
from apir.tune.job import protocol
from apir.tune.launch.config import SearchConfig
from apir.tune.launch.nodes import Nodes, free_port
from apir.tune.launch.runner import BEST, FINAL, PREDICT, TRIAL, NodeRunner, NodeTask, settings_of
from apir.tune.launch.state import SearchState, differences, locked, move_aside
from apir.tune.search.loop import TrialSearch
from apir.tune.search.ordering import ordered
from apir.tune.search.outputs import HISTORY, REPORT
from apir.tune.search.records import CRASHED, INTERRUPTED, OK, TIMED_OUT, Outcome, Prediction, Record, outcome_text
from apir.tune.search.space import BUILT_IN, Candidate

MAX_PREDICTIONS = 2000
CRASHES_ALIKE = 3
PREDICTION_TRIALS = 5
"""Predicting may take as long as so many trials."""

Predict = Callable[[list[Candidate]], Sequence[Prediction] | None]


def list_candidates(config: SearchConfig, output: Path | None) -> str:
    """The candidates in the order in which they stand now, with what a search in `output` has found."""
    state = SearchState(config.identity(), config.policy())
    note = ""
    try:
        state = state.resumed(output, config.space.candidates()) if output else state
    except Error as error:
        note = f"\nnote: {error}"
    if config.predicts and not state.predicted:
        note += "\nThe search begins with the planner's predictions, which change the order and may prune more."
    return _restore_search(config, state).result().listing() + note


def run_search(
    config: SearchConfig,
    output: Path,
    node: int,
    show: Callable[[str], None],
    *,
    restart: bool,
    retry: bool,
    final: bool,
) -> None:
    state = SearchState(config.identity(), config.policy())
    # A space in which nothing can run is refused before anything is written.
    _restore_search(config, state)
    with locked(output, node) as lock:
        if node == 0:
            state = _resumed(state, config, output, show, restart, retry)
        if config.nodes > 1:
            show(f"node {node} of {config.nodes}: waiting for the others")
        nodes, reason = Nodes(config.nodes, node, config.master, config.node_timeout), "it was interrupted"
        try:
            # Nodes may need variables of their own, such as the name of a network interface.
            nodes.join({key: value for key, value in state.identity.items() if key != "env"})
            runner = NodeRunner(config, nodes, output, lock, show)
            if node == 0:
                Coordinator(runner, state).run(final)
            else:
                runner.follow()
            reason = ""
        except Exception as error:
            reason = str(error) or type(error).__name__
            raise
        finally:
            nodes.leave(reason)


def _resumed(
    new: SearchState, config: SearchConfig, output: Path, show: Callable[[str], None], restart: bool, retry: bool
) -> SearchState:
    if restart and (aside := move_aside(output)):
        show(f"the earlier search is now in {aside}")
    state = new.resumed(output, config.space.candidates())
    if retry:
        state.drop_failures()
    if state.trials:
        changed = ", ".join(differences(new.policy, state.policy))
        done = sum(outcome.status != INTERRUPTED for _, _, outcome in state.trials)
        show(f"resuming after {done} trial{'s' * (done != 1)}" + (f", with changes in {changed}" if changed else ""))
    state.policy = new.policy
    state.save(output)
    return state


def _restore_search(
    config: SearchConfig,
    state: SearchState,
    predict: Predict | None = None,
    output: Path | None = None,
    show: Callable[[str], None] | None = None,
) -> TrialSearch:
    """The search, as far as the state has come. Without `predict`, it has only the predictions that are stored."""

    def recall(candidates: list[Candidate]) -> Sequence[Prediction] | None:
        if [each for each, _ in state.predicted] == candidates:
            return [prediction for _, prediction in state.predicted]
        return predict(candidates) if predict else None

    recalls = recall if config.predicts else None
    search = TrialSearch(config.space, config.objective, config.limits, config.prune, recalls, output, show)
    search.spent = state.other_seconds
    for number, candidate, outcome in state.trials:
        search.record(number, candidate, outcome)
    return search


class Coordinator:
    """Node 0: the search itself, its state on disk, and the final run."""

    def __init__(self, runner: NodeRunner, state: SearchState) -> None:
        self._runner, self._state = runner, state
        self._config, self._nodes, self._output, self._show = runner.config, runner.nodes, runner.output, runner.show
        self._indices = {candidate: index for index, candidate in enumerate(self._config.space.candidates())}
        self._search = _restore_search(self._config, state, self._predict, self._output, self._show)
        self._earlier_trials = len(state.trials)

    def run(self, insists_on_final: bool) -> None:
        result = self._search.run(self._trial)
        self._show(f"\n{result}\nwritten: {self._output / HISTORY}, {self._output / REPORT}")
        if result.best is None:
            raise Error(f"no trial succeeded; {self._output / (HISTORY if result.pruned else 'trials')} has the causes")
        if self._config.objective.goal == "memory" and not result.best.peak_memory:
            warn("no trial's memory is known, so the best is the fastest; give metric.memory_pattern")
        best = result.best.candidate
        self._perform(NodeTask(BEST, self._indices[best]))
        if insists_on_final or (self._config.final.run and self._state.finished != best):
            self._show(f"final run: {best}")
            if (outcome := self._perform(NodeTask(FINAL, self._indices[best]))).status != OK:
                raise Error(f"the final run failed: {outcome_text(outcome, self._config.objective)}")
            self._state.finished = best
            self._state.save(self._output)
        elif self._config.final.run:
            self._show("its final run has been done; --run-best repeats it")
        self._nodes.next_task(None)

    def _perform(self, task: NodeTask) -> Outcome:
        return self._runner.perform(NodeTask(*self._nodes.next_task(task._replace(port=free_port()))))

    def _trial(self, number: int, candidate: Candidate) -> Outcome:
        self._give_up_on_a_broken_job()
        allowed = self._config.limits.trial_seconds or math.inf
        task = NodeTask(TRIAL, self._indices[candidate], number=number, seconds=min(allowed, self._search.seconds_left))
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
        keys = {each: repr(settings_of(config, each)) for each in candidates}
        firsts: dict[str, Candidate] = {}
        for record in ordered(list(map(Record, candidates)), [], config.objective, config.limits):
            firsts.setdefault(keys[record.candidate], record.candidate)
        asked = list(firsts.values())[:MAX_PREDICTIONS]
        self._show(f"predicting {len(candidates)} candidates")
        seconds = min(PREDICTION_TRIALS * (config.limits.trial_seconds or math.inf), search.seconds_left)
        indices = [self._indices[each] for each in asked]
        task = NodeTask(PREDICT, indices[0], seconds=seconds, predict=indices)
        outcome, folder = self._perform(task), self._runner.folder_of(task)
        search.spent += outcome.seconds
        self._state.other_seconds += outcome.seconds
        survey = protocol.read_survey(folder)
        found = survey.predictions if survey else None
        if survey and config.space.batch_size not in (None, survey.rows):
            warn(f"batch_size is {config.space.batch_size}, but the model's first call has {survey.rows} samples")
            found = None if {"micro_batch_size", "microbatches"} & config.command.wired else found
        predictions = self._extend_predictions(candidates, keys, asked, found) if found else None
        if not found:
            self._show(f"  none could be predicted, so rules of thumb give the order; see {folder.with_suffix('.log')}")
        # A job that crashed may have been fixed by the next run. One that is too slow would only take as long again.
        if survey or (outcome.status == TIMED_OUT and search.seconds_left > 0):
            self._state.predicted = list(zip(candidates, predictions or [Prediction()] * len(candidates)))
        self._state.save(self._output)
        return predictions

    def _extend_predictions(
        self, candidates: list[Candidate], keys: dict[Candidate, str], asked: list[Candidate], found: list[Prediction]
    ) -> list[Prediction]:
        """Extend the predictions to all values of the job's own settings, which may change the model's memory."""
        theirs = self._config.command.wired - set(BUILT_IN)
        owns = {each: repr([value for name, value in each.settings.items() if name in theirs]) for each in candidates}
        indices = {(keys[each], owns[each]): index for index, each in enumerate(candidates)}
        by_key, predictions = {keys[each]: prediction for each, prediction in zip(asked, found)}, []
        for each in candidates:
            prediction = by_key.get(keys[each], Prediction(capacity=found[0].capacity))
            if owns[each] != owns[asked[0]]:
                prediction = Prediction(prediction.step_time, capacity=prediction.capacity)
            elif prediction.same_as is not None:
                twin = indices.get((keys[asked[prediction.same_as]], owns[each]))
                prediction = dataclasses.replace(prediction, invalid=None, same_as=twin)
            predictions.append(prediction)
        return predictions
