"""Which settings to try next: a spread of sizes, then Optuna's choices, then the neighbours of the best."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Mapping, Sequence

from apir.errors import Error
from apir.tune.online.settings import Setting

SPREAD = 4
PROPOSED = 10
MAX_TRIED = 20


def require(what: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise Error(f"{what} needs {' and '.join(missing)}: pip install 'apir[tune]'")


def propose(candidates: Sequence[Setting], gains: Mapping[Setting, float], count: int) -> list[Setting]:
    """Up to so many that have no gain yet, and none when the search is over. The first of `gains` is the default."""
    untried, tried = [each for each in candidates if each not in gains], len(gains) - 1
    sizes = sorted({each.bucket_size for each in candidates})
    if tried >= PROPOSED:
        return _neighbours(max(gains, key=gains.__getitem__), sizes, untried)[: min(count, MAX_TRIED - tried)]
    if len(untried) <= count:
        return untried
    if tried < SPREAD:
        way = next(iter(gains)).is_hierarchical_reduce
        places = (round(number * (len(sizes) - 1) / (SPREAD - 1)) for number in range(tried, SPREAD))
        wishes = [Setting(sizes[place], way) for place in places][:count]
    else:
        wishes = _ask_optuna([*sizes, *(each.bucket_size for each in gains)], gains, count)
    chosen = []
    for wish in wishes:
        chosen.append(_nearest(wish, untried))
        untried.remove(chosen[-1])
    return chosen


def _nearest(wish: Setting, untried: Sequence[Setting]) -> Setting:
    def distance(each: Setting) -> float:
        is_other_way = each.is_hierarchical_reduce != wish.is_hierarchical_reduce
        return abs(math.log2(each.bucket_size / wish.bucket_size)) + 2 * is_other_way

    return min(untried, key=distance)


def _neighbours(best: Setting, sizes: Sequence[int], untried: Sequence[Setting]) -> list[Setting]:
    size, way = best
    beside = [*[each for each in sizes if each < size][-1:], *[each for each in sizes if each > size][:1]]
    return [each for each in (Setting(size, not way), *(Setting(other, way) for other in beside)) if each in untried]


def _ask_optuna(sizes: Sequence[int], gains: Mapping[Setting, float], count: int) -> list[Setting]:
    """The study is made anew from the gains, so that there is no state of Optuna's to store."""
    import optuna

    space: dict[str, optuna.distributions.BaseDistribution] = {
        "power": optuna.distributions.FloatDistribution(math.log2(min(sizes)), math.log2(max(sizes))),
        "way": optuna.distributions.CategoricalDistribution([False, True]),
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=len(gains))
        )
    finally:
        optuna.logging.set_verbosity(verbosity)
    for (size, way), gain in gains.items():
        params = {"power": math.log2(size), "way": way}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=gain))
    asked = [study.ask(space).params for _ in range(count)]
    return [Setting(round(2 ** each["power"]), each["way"]) for each in asked]
