"""The arguments of `Engine.tune`: its batch, its space and its limits."""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from apir.engine.context import Job
from apir.engine.data.batches import leaves_of
from apir.engine.data.exchange import Whole
from apir.engine.data.loader import Loader
from apir.engine.failures import failing_together
from apir.engine.tuning import Trials
from apir.errors import Error
from apir.formats import values
from apir.rng import fork_rng
from apir.tensor import full
from apir.tune.search import EVERYTHING, Limits, Objective, Result, Search, Space
from apir.tune.search.candidate import AXES, STRATEGY_FIELDS
from apir.tune.search.outputs import check_replaceable

BATCHES_SEEN = 8
_ONLY_OPTIONS = "inside a job, only the options of apir.compile can be searched"


def largest_batch(make_loader: Callable[[], Loader], job: Job, epoch: int) -> tuple[Whole, int]:
    """Of the first few. All steps take it, so that none compiles again, and none is faster for being short.

    With it come the rows of one of the batches that it joins.
    """
    with fork_rng(job.device):
        loader = make_loader()
        if isinstance(loader.recipe.data, Iterator):
            raise Error("tune would use up the first batches of an iterator; give it a list of some, or a dataset")
        generators = {each: each.get_state() for each in loader.recipe.generators()}
        try:
            loader.set_epoch(epoch)
            whole = max(itertools.islice(loader.wholes(), BATCHES_SEEN), key=_numbers_in, default=None)
        finally:
            for generator, state in generators.items():
                generator.set_state(state)
    if whole is None:
        raise Error("the data to tune on has no rows")
    return full(whole), max(whole.rows) if len(whole.parts) > 1 else -(-whole.rows[0] // loader.joined)


def space_for(given: Mapping[str, Any] | str, job: Job, rows: int) -> Space:
    """Options of `apir.compile` may stand beside the usual names. Where no axis is named, the mesh stays."""
    mesh, named = job.running_mesh, values.table("search", EVERYTHING if values.word(given) == "auto" else given)
    options = {name: named.pop(name) for name in list(named) if name in STRATEGY_FIELDS - {*EVERYTHING}}
    own = values.table("search.own", named.pop("own", None), sorted(STRATEGY_FIELDS), _ONLY_OPTIONS) | options
    if named.keys().isdisjoint(AXES):
        named |= {"dp": 1} | {name: size for name, size in mesh.items() if name in AXES}
    free = math.prod(size for name, size in mesh.items() if name not in AXES)
    per_node = min(Counter(job.world.nodes()).values())
    return Space(named | {"own": own}, mesh.size // free, rows, max(per_node // free, 1))


def limits_for(trials: Any, trial_time: Any, total_time: Any, memory: Any) -> Limits:
    return Limits(
        None if trials is None else values.count("trials", trials),
        None if trial_time is None else values.seconds("trial_time", trial_time),
        None if total_time is None else values.seconds("total_time", total_time),
        None if memory is None else values.size("memory", memory),
    )


def run_search(
    trials: Trials,
    space: Space,
    objective: Objective,
    limits: Limits,
    prune: frozenset[str],
    output: str | os.PathLike[str] | None,
    quiet: bool,
) -> Result:
    is_first, folder = trials.job.mesh.rank == 0, None
    with failing_together(trials.job.world):
        if output is not None and is_first:
            check_replaceable(folder := _made(Path(output).expanduser()))
    show = partial(print, file=sys.stderr, flush=True) if is_first and not quiet else None
    search = Search(space, objective, limits, prune, trials.predict, folder, show)
    with trials.running():
        result = search.run(lambda number, candidate: trials.run(search, candidate))
        if result.best is None:
            raise Error(f"no candidate could train, so the Engine keeps its settings\n{result.listing()}")
        trials.chosen = result.best.candidate
    with failing_together(trials.job.world):
        if folder is not None:
            trials.settings_of(trials.chosen).save(_made(folder / "best") / "settings.json")
    return result


def _numbers_in(whole: Whole) -> int:
    return sum(leaf.numel() for part in whole.parts for leaf in leaves_of(part) if isinstance(leaf, Tensor))


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}") from None
    return folder
