"""Pipeline schedules, as data, and the check that one cannot deadlock."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from apir.errors import Error

# In the order in which they run. Only `forward` and `backward` run for each micro-batch.
PHASES = ("forward_setup", "forward", "forward_finish", "backward_setup", "backward", "backward_finish")
_LETTERS = {"F": "forward", "B": "backward"}

Row = tuple[str, ...]
"""One stage's work, such as `("F0", "F1", "B0", "B1")`."""


class Step(NamedTuple):
    phase: str
    microbatch: int = 0

    def __str__(self) -> str:
        return f"{self.phase} of micro-batch {self.microbatch}" if self.phase in _LETTERS.values() else self.phase


def gpipe(stage: int, stages: int, microbatches: int) -> Row:
    return tuple(f"{letter}{index}" for letter in "FB" for index in range(microbatches))


def one_forward_one_backward(stage: int, stages: int, microbatches: int) -> Row:
    ahead = min(stages - stage - 1, microbatches)
    row = [f"F{index}" for index in range(ahead)]
    for index in range(microbatches):
        row += [f"F{index + ahead}", f"B{index}"] if index + ahead < microbatches else [f"B{index}"]
    return tuple(row)


SCHEDULES: dict[str, Callable[[int, int, int], Row]] = {"1f1b": one_forward_one_backward, "gpipe": gpipe}
DEFAULT_SCHEDULE = "1f1b"


def check_schedule_name(name: object) -> None:
    if not isinstance(name, str) or name not in SCHEDULES:
        raise Error(f"there is no schedule {name!r}; choose from {', '.join(SCHEDULES)}")


def steps_of(row: Row, directions: Sequence[str]) -> list[Step]:
    """What a stage runs for `forward`, for `backward`, or for both at once."""
    middle = [Step(_LETTERS[entry[0]], int(entry[1:])) for entry in row if _LETTERS[entry[0]] in directions]
    return [*(Step(f"{d}_setup") for d in directions), *middle, *(Step(f"{d}_finish") for d in directions)]


def settled_before(step: Step, stages: int) -> Step:
    """The step whose sends a stage waits for before it begins this one, which bounds the memory that they hold."""
    return Step(step.phase, step.microbatch - stages)


class Event(NamedTuple):
    """What a stage does that concerns others: `send`, `recv`, or `meet` in a collective over stages."""

    kind: str
    peers: tuple[int, ...]
    what: str


def check_for_deadlock(
    rows: Sequence[Row], directions: Sequence[str], events: Mapping[tuple[int, str], list[Event]]
) -> None:
    """Play the schedule with no buffering: a send is over only when its receive has begun."""
    scripts = [_script(stage, row, directions, len(rows), events) for stage, row in enumerate(rows)]
    positions = [0] * len(rows)
    in_flight: dict[tuple[int, int], list[tuple[Step, str]]] = {}

    def current(stage: int) -> tuple[Step, Event] | None:
        return scripts[stage][positions[stage]] if positions[stage] < len(scripts[stage]) else None

    def advance(stage: int) -> bool:
        if (now := current(stage)) is None:
            return False
        step, (kind, peers, what) = now
        if kind == "send":
            in_flight.setdefault((stage, peers[0]), []).append((step, what))
        elif kind == "recv":
            if not (queue := in_flight.get((peers[0], stage))):
                return False
            if (sent := queue.pop(0)) != (step, what):
                raise Error(
                    f"the schedule mixes up messages: stage {stage} expects {what} in {step}, but gets {sent[1]} from {sent[0]}"
                )
        elif kind == "settle":
            if any(sent == step for (source, _), queue in in_flight.items() if source == stage for sent, _ in queue):
                return False
        elif any(current(peer) != now for peer in peers):
            return False
        for moving in peers if kind == "meet" else (stage,):
            positions[moving] += 1
        return True

    while any([advance(stage) for stage in range(len(rows))]):  # noqa: C419 (every stage must get its turn)
        pass
    stuck = [
        f"stage {stage} waits in {now[0]} for {now[1].what}" for stage in range(len(rows)) if (now := current(stage))
    ]
    if stuck:
        raise Error(f"the schedule would deadlock: {'; '.join(stuck)}")


def _script(
    stage: int, row: Row, directions: Sequence[str], stages: int, events: Mapping[tuple[int, str], list[Event]]
) -> list[tuple[Step, Event]]:
    settle = Event("settle", (), "its sends to be received")
    steps, script = steps_of(row, directions), []
    for step in steps:
        script += [(settled_before(step, stages), settle), *((step, e) for e in events.get((stage, step.phase), ()))]
    return script + [(step, settle) for step in steps]
