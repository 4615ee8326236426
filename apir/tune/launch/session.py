"""One run of the command on one node, from taking the output folder to leaving the others."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from apir.errors import Error
from apir.tune.launch.config import Config
from apir.tune.launch.leader import Leader, search_from
from apir.tune.launch.nodes import Nodes
from apir.tune.launch.state import State, differences, locked, move_aside
from apir.tune.launch.worker import BEST, TRIAL, Task, Worker
from apir.tune.search import INTERRUPTED
from apir.tune.search.result import outcome_text


def listing(config: Config, output: Path | None) -> str:
    """The candidates in the order in which they stand now, with what a search in `output` has found."""
    state = State(config.identity(), config.policy())
    note = ""
    try:
        state = state.resumed(output, config.space.candidates()) if output else state
    except Error as error:
        note = f"\nnote: {error}"
    if config.predicts and not state.predicted:
        note += "\nThe search begins with the planner's predictions, which change the order and may prune more."
    return search_from(config, state).result().listing() + note


def run(
    config: Config, output: Path, node: int, show: Callable[[str], None], *, restart: bool, retry: bool, final: bool
) -> None:
    state = State(config.identity(), config.policy())
    # A space in which nothing can run is refused before anything is written.
    search_from(config, state)
    with locked(output, node) as lock:
        if node == 0:
            state = _resumed(state, config, output, show, restart, retry)
        if config.nodes > 1:
            show(f"node {node} of {config.nodes}: waiting for the others")
        nodes, reason = Nodes(config.nodes, node, config.master, config.node_timeout), "it was interrupted"
        try:
            # Nodes may need variables of their own, such as the name of a network interface.
            nodes.join({key: value for key, value in state.identity.items() if key != "env"})
            worker = Worker(config, nodes, output, lock, show)
            if node == 0:
                Leader(config, state, nodes, worker, output, show).run(final)
            else:
                _follow(config, nodes, worker, show)
            reason = ""
        except Exception as error:
            reason = str(error) or type(error).__name__
            raise
        finally:
            nodes.leave(reason)


def _resumed(
    new: State, config: Config, output: Path, show: Callable[[str], None], restart: bool, retry: bool
) -> State:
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


def _follow(config: Config, nodes: Nodes, worker: Worker, show: Callable[[str], None]) -> None:
    candidates = config.space.candidates()
    while (given := nodes.next_task()) is not None:
        task = Task(*given)
        show(f"{task.kind}{f' {task.number}' * (task.kind == TRIAL)}: {candidates[task.candidate]}")
        outcome = worker.perform(task)
        if task.kind != BEST:
            show(f"  {outcome_text(outcome, config.objective)}")
