"""The tuner of one model. It reads no clock: each report is one measurement.

A machine's speed drifts, so a speed is compared only with others of its own short round, which has the default in it.
The search tries a spread of sizes, then Optuna's choices, then the neighbours of the best, and picks the finalists.
Since it favours the lucky, only the finals count for the verdict.
"""

from __future__ import annotations

import importlib.util
import itertools
import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from apir.errors import Error
from apir.tune.online.settings import Advice, Gradient, Model, Setting

WARM_UP_REPORTS = 2
REPORTS_TO_TAKE_OVER = 20
_ANSWERS_KEPT = 32
SPREAD = 4
PROPOSED = 10
MAX_TRIED = 20
Round = list[tuple[Setting, float]]
"""Settings with their speeds."""

FINALISTS = 4
MIN_FINALS, MAX_FINALS = 6, 14
MIN_GAIN = 0.02
STANDARD_ERRORS = 4.0
"""Few rounds, several finalists and a look after each round call for more than the usual two."""


@dataclass
class Answer:
    job: str
    train_iter: int
    advice: Advice
    first_rank: int
    is_shared: bool = False


@dataclass
class Tuner:
    """Its fields are the service's stored format."""

    model: Model
    order: list[str] = field(default_factory=list)
    """Of the gradients, as far as it is known."""
    next_order: list[str] = field(default_factory=list)
    searched: list[Round] = field(default_factory=list)
    finals: list[Round] = field(default_factory=list)
    measured: Round = field(default_factory=list)
    """The running round so far."""
    waiting: list[Setting] = field(default_factory=list)
    """The rest of it."""
    chosen: Setting | None = None
    job: str = ""
    """Speeds of different jobs cannot be compared, so one is measured at a time, and the others only follow."""
    last_iter: int = -1
    warming_up: int = WARM_UP_REPORTS
    unheard: int = 0
    """Reports of other jobs since the last of this one."""
    answers: list[Answer] = field(default_factory=list)

    @property
    def advice(self) -> Advice:
        if self.chosen is not None:
            return Advice(self.chosen, is_final=True)
        return Advice(self.waiting[0] if self.waiting else self.model.default)

    @property
    def ordered(self) -> list[Gradient]:
        places = {name: index for index, name in enumerate(self.order)}
        return sorted(self.model.gradients, key=lambda each: places.get(each.name, len(places)))

    def register(self, job: str) -> Advice:
        """A job starts, or is back after a gap. In Bagua each rank registers, maybe after another has its answer."""
        self._listen_to(job)
        last = [each for each in self.answers if each.job == job == "" and each.train_iter >= 0][-1:]
        self.answers = [each for each in self.answers if each.job != job]
        if not last:
            return self.ask(job, 0, -1)
        self.answers += [Answer(job, -1, self.advice, 0), *last]
        return self.advice

    def note_order(self, names: Sequence[str]) -> None:
        """One complete step replaces the order. Of anything else, each gradient's first mention counts."""
        known = {each.name for each in self.model.gradients}
        names = [name for name in names if name in known]
        is_complete = len(names) == len(set(names)) == len(known)
        self.next_order = names if is_complete else list(dict.fromkeys([*self.next_order, *names]))

    def ask(self, job: str, rank: int, train_iter: int) -> Advice:
        """All ranks get one answer for one iteration, whatever is reported between their questions."""
        earlier = next((each for each in self.answers if (each.job, each.train_iter) == (job, train_iter)), None)
        if earlier is not None and (earlier.is_shared or earlier.first_rank != rank):
            earlier.is_shared = True
            return earlier.advice
        others = [each for each in self.answers if each is not earlier]
        self.answers = [*others, Answer(job, train_iter, self.advice, rank)][-_ANSWERS_KEPT:]
        self.order = list(self.next_order)
        return self.advice

    def last_told(self, job: str, train_iter: int) -> Setting:
        """What the job runs in that iteration. Its earlier reports may have made another setting due."""
        told = [each.advice for each in self.answers if each.job == job and each.train_iter <= train_iter]
        return (told[-1] if told else self.advice).setting

    def report(self, job: str, train_iter: int, setting: Setting, speed: float) -> None:
        """The first report for an iteration counts, if it is of the setting that is due."""
        if self.chosen is not None:
            return
        if job != self.job:
            self.unheard += 1
            if self.unheard >= REPORTS_TO_TAKE_OVER:
                self._listen_to(job)
            return
        if train_iter <= self.last_iter:
            return
        self.last_iter, self.unheard = train_iter, 0
        if setting != self.advice.setting:
            return
        if self.warming_up:
            self.warming_up -= 1
        elif self.waiting:
            self.measured.append((self.waiting.pop(0), speed))
        if not self.waiting and not self.warming_up:
            self._begin_round()

    def _listen_to(self, job: str) -> None:
        """The running round starts again, from the setting that is due."""
        self.job, self.last_iter, self.warming_up, self.unheard = job, -1, WARM_UP_REPORTS, 0
        self.waiting, self.measured = self.waiting + [setting for setting, _ in self.measured], []

    def _begin_round(self) -> None:
        default, ended, self.measured = self.model.default, self.measured, []
        if ended:
            # The finals measure nothing for the first time.
            is_final = gains_in(self.searched, default).keys() >= dict(ended).keys()
            (self.finals if is_final else self.searched).append(ended)
        gains = gains_in(self.searched, default)
        if not self.finals and (new := propose(self.model.candidates(self.ordered), gains, 2)):
            self.waiting = [new[0], default, *new[1:]]
            return
        best = finalists(self.searched, default)
        self.chosen = verdict(self.finals, default) if best else default
        if self.chosen is None:
            # No setting keeps its place, or the company of one that another model of the same job is trying.
            self.waiting = random.Random(f"{self.job} {len(self.finals)}").sample([default, *best], len(best) + 1)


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
        targets = [Setting(sizes[place], way) for place in places][:count]
    else:
        targets = _ask_optuna([*sizes, *(each.bucket_size for each in gains)], gains, count)
    chosen = []
    for target in targets:
        chosen.append(_nearest(target, untried))
        untried.remove(chosen[-1])
    return chosen


def _nearest(target: Setting, untried: Sequence[Setting]) -> Setting:
    def distance(each: Setting) -> float:
        is_other_way = each.is_hierarchical_reduce != target.is_hierarchical_reduce
        return abs(math.log2(each.bucket_size / target.bucket_size)) + 2 * is_other_way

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
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=len(gains))
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for (size, way), gain in gains.items():
        params = {"power": math.log2(size), "way": way}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=gain))
    asked = [study.ask(space).params for _ in range(count)]
    return [Setting(round(2 ** each["power"]), each["way"]) for each in asked]


def gain(speed: float, other: float) -> float:
    """Close to the logarithm of the ratio, but no outlier takes it past 2, and a score may be zero or negative."""
    return 0.0 if speed == other else 2 * (speed - other) / (abs(speed) + abs(other))


def gains_in(rounds: Sequence[Round], default: Setting) -> dict[Setting, float]:
    gains = {default: 0.0}
    for speeds in map(dict, rounds):
        gains |= {setting: gain(speed, speeds[default]) for setting, speed in speeds.items()}
    return gains


def finalists(searched: Sequence[Round], default: Setting) -> list[Setting]:
    gains = gains_in(searched, default)
    return [each for each in sorted(gains, key=lambda each: -gains[each]) if gains[each] > 0][:FINALISTS]


def verdict(finals: Sequence[Round], default: Setting) -> Setting | None:
    """None while more rounds may tell."""
    if len(finals) < MIN_FINALS:
        return None
    rounds = [dict(each) for each in finals]

    def standing(setting: Setting) -> float:
        return statistics.median(gain(each[setting], statistics.median(each.values())) for each in rounds)

    def gains(setting: Setting, other: Setting) -> list[float]:
        return [gain(each[setting], each[other]) for each in rounds]

    is_last = len(finals) >= MAX_FINALS
    for setting in itertools.takewhile(lambda each: each != default, sorted(rounds[0], key=standing, reverse=True)):
        own = gains(setting, default)
        if statistics.fmean(own) >= MIN_GAIN and _at_least(own, STANDARD_ERRORS) >= 0:
            is_best = all(_at_least(gains(setting, other), 2) > -MIN_GAIN for other in rounds[0])
            return setting if is_best or is_last else None
        if max(statistics.fmean(own), statistics.median(own)) >= MIN_GAIN and not is_last:
            return None
    return default


def _at_least(gains: Sequence[float], standard_errors: float) -> float:
    return statistics.fmean(gains) - standard_errors * statistics.stdev(gains) / math.sqrt(len(gains))
