"""The tuner of one model. It reads no clock: each report is one measurement."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from apir.tune.online.proposals import propose
from apir.tune.online.rounds import Round, finalists, gains_in, verdict
from apir.tune.online.settings import Advice, Gradient, Model, Setting

WARM_UP_REPORTS = 2
REPORTS_TO_TAKE_OVER = 20
_ANSWERS_KEPT = 32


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
        """One whole step replaces the order. Of anything else, each gradient's first mention counts."""
        known = {each.name for each in self.model.gradients}
        names = [name for name in names if name in known]
        is_whole = len(names) == len(set(names)) == len(known)
        self.next_order = names if is_whole else list(dict.fromkeys([*self.next_order, *names]))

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
