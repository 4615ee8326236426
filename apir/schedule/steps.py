"""The steps that each pipeline rank takes in one run, and when it waits for what it has sent."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from apir.ir.definition import Attrs
from apir.schedule.simulator import play
from apir.schedule.work import Schedule

FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "backward_weights"
# In the order in which they run.
PHASES = ("forward_setup", FORWARD, "forward_finish", "backward_setup", BACKWARD, WEIGHTS, "backward_finish")
REPEATED = {FORWARD: "F", BACKWARD: "B", WEIGHTS: "W"}
"""The phases that run for each micro-batch and virtual stage, with their letters in a schedule."""


class Part(NamedTuple):
    """What one function does."""

    rank: int
    phase: str
    stage: int
    """The virtual stage; in a phase that runs once, the rank."""


class Step(NamedTuple):
    part: Part
    microbatch: int = 0

    def __str__(self) -> str:
        _, phase, stage = self.part
        return f"{REPEATED[phase]}{self.microbatch}@{stage}" if phase in REPEATED else phase


class Row(NamedTuple):
    steps: list[Step]
    settles: dict[Step, list[Step]]
    """For a step, the earlier ones whose sends it waits for first, which bounds the memory that they hold."""


def part_of(attrs: Attrs, rank: int) -> Part:
    """From a function's attributes."""
    return Part(rank, attrs["phase"], attrs.get("virtual", rank))


@lru_cache(maxsize=16)
def rows_of(schedule: Schedule, directions: Sequence[str]) -> list[Row]:
    """What each rank runs for `forward`, for `backward`, or for both at once."""
    phases = {letter: phase for phase, letter in REPEATED.items() if phase.startswith(tuple(directions))}
    work = schedule.only("".join(phases))
    times = play(work)
    # By then every stage has had that micro-batch in that direction, so waiting for its sends cannot deadlock.
    over: dict[tuple[str, int], int] = {}
    for (kind, microbatch, _), (_, end) in times.items():
        over[kind, microbatch] = max(end, over.get((kind, microbatch), 0))
    rows = []
    for rank, row in enumerate(work):
        steps = [Step(Part(rank, phases[kind], stage), microbatch) for kind, microbatch, stage in row]
        starts = [times[each][0] for each in row]
        settles: dict[Step, list[Step]] = {}
        for step, (kind, microbatch, _) in zip(steps, row):
            if (later := bisect.bisect_left(starts, over[kind, microbatch])) < len(steps):
                settles.setdefault(steps[later], []).append(step)
        before, after = ([Step(Part(rank, f"{d}_{when}", rank)) for d in directions] for when in ("setup", "finish"))
        rows.append(Row([*before, *steps, *after], settles))
    return rows
