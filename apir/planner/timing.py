"""How long a schedule takes for given stages, and how many micro-batches each rank holds."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from apir.schedule.named import named_schedule
from apir.schedule.simulator import play
from apir.schedule.virtual_stages import parse_schedule
from apir.schedule.work import Schedule

Rows = tuple[tuple[str, ...], ...]
ROUNDS_PLAYED = 3
"""After this many micro-batches for each rank, every further round takes as long as the last."""


class Timetable:
    def __init__(self, schedule: Schedule) -> None:
        self.placement, self.splits_backward = np.array(schedule.placement), schedule.splits_backward
        self.ranks, count = len(schedule.rows), len(schedule.placement)
        order = list(play(schedule.rows))
        numbers = {work: number for number, work in enumerate(order)}
        self._steps = []
        for kind, microbatch, stage in order:
            source = stage - 1 if kind == "F" else stage + 1 if kind == "B" else -1
            needed = numbers.get((kind, microbatch, source))  # type: ignore[call-overload]
            self._steps.append(("FBW".index(kind), stage, schedule.placement[stage], needed))
        fullest = []
        for row in schedule.rows:
            held, seen = [0] * count, {}
            for kind, _, stage in row:
                held[stage] += 1 if kind == "F" else -(kind == "W" or not self.splits_backward)
                seen[tuple(held)] = sum(held)
            most = max(seen.values())
            fullest.append(np.array([each for each, total in seen.items() if total == most]))
        self._fullest = np.concatenate(fullest)
        self._starts = np.cumsum([0, *map(len, fullest)])[:-1]

    def most_held(self, by_stage: np.ndarray) -> np.ndarray:
        """For each rank, of what each micro-batch leaves at each stage from its forward until its backward."""
        return np.maximum.reduceat(self._fullest @ by_stage, self._starts)

    def ends(self, durations: np.ndarray, sending: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """When each rank is done. `sending` is the time of a message into each stage, and out of the last."""
        seconds, sends, free = durations.tolist(), sending.tolist(), starts.tolist()
        links, arrivals = [0.0] * self.ranks, list[float]()
        for kind, stage, rank, needed in self._steps:
            end = free[rank] = max(free[rank], 0.0 if needed is None else arrivals[needed]) + seconds[kind][stage]
            if kind == 1 and not self.splits_backward:
                free[rank] += seconds[2][stage]  # What the step does after it has sent.
            if kind < 2 and (send := sends[stage + 1 - kind]):
                end = links[rank] = max(links[rank], end) + send
            arrivals.append(end)
        return np.array(free)


class Timing:
    """A long schedule is stood for by two short ones."""

    def __init__(self, schedule: str | Rows, ranks: int, microbatches: int, virtual: int | None) -> None:
        self.name, played = schedule, microbatches
        if isinstance(schedule, str) and microbatches > ROUNDS_PLAYED * ranks:
            played = (ROUNDS_PLAYED - 1) * ranks + microbatches % ranks
        self._kind, self._played, self._rounds = (schedule, ranks, virtual), played, (microbatches - played) // ranks
        self.table = _timetable(*self._kind, played)
        self._growth = microbatches / played if schedule == "gpipe" else 1

    def most_held(self, by_stage: np.ndarray) -> np.ndarray:
        return self.table.most_held(by_stage) * self._growth

    def ends(self, durations: np.ndarray, sending: np.ndarray, starts: np.ndarray) -> np.ndarray:
        ends = self.table.ends(durations, sending, starts)
        if not self._rounds:
            return ends
        longer = _timetable(*self._kind, self._played + self.table.ranks).ends(durations, sending, starts)
        return ends + self._rounds * (longer - ends).max()


@lru_cache(maxsize=256)
def _timetable(schedule: str | Rows, ranks: int, virtual: int | None, microbatches: int) -> Timetable:
    if isinstance(schedule, str):
        return Timetable(named_schedule(schedule, ranks, microbatches, virtual))
    return Timetable(parse_schedule(schedule))
