"""The check that a schedule cannot deadlock with the messages that a model really sends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from apir.errors import Error
from apir.schedule.steps import Part, Row, Step


class Deadlock(Error):
    pass


class Event(NamedTuple):
    """What a rank does that concerns others: `send`, `recv`, or `meet` in a collective over ranks."""

    kind: str
    number: int
    """The same for both ends of a message, and for all members of a collective."""
    peers: tuple[int, ...]
    what: str


def check_for_deadlock(rows: Sequence[Row], events: Mapping[Part, list[Event]]) -> None:
    """Play the schedule with no buffering: a send is over only when its receive has begun."""
    scripts = [_script(row, events) for row in rows]
    positions = [0] * len(rows)
    in_flight: set[tuple[int, int]] = set()

    def current(rank: int) -> tuple[Step, Event] | None:
        return scripts[rank][positions[rank]] if positions[rank] < len(scripts[rank]) else None

    def advance(rank: int) -> bool:
        if (now := current(rank)) is None:
            return False
        step, event = now
        message = event.number, step.microbatch
        if event.kind == "send":
            in_flight.add(message)
        elif event.kind == "meet":
            if any((other := current(peer)) is None or other[1] != event for peer in event.peers):
                return False
        elif (message in in_flight) != (event.kind == "recv"):
            return False
        if event.kind == "recv":
            in_flight.remove(message)
        for moving in event.peers if event.kind == "meet" else (rank,):
            positions[moving] += 1
        return True

    while any([advance(rank) for rank in range(len(rows))]):  # noqa: C419 (every rank must get its turn)
        pass
    stuck = [f"rank {rank} waits in {now[0]} for {now[1].what}" for rank in range(len(rows)) if (now := current(rank))]
    if stuck:
        raise Deadlock(f"the schedule would deadlock: {'; '.join(stuck)}")


def _script(row: Row, events: Mapping[Part, list[Event]]) -> list[tuple[Step, Event]]:
    def settling(steps: Sequence[Step]) -> list[tuple[Step, Event]]:
        sends = [(step, event) for step in steps for event in events.get(step.part, ()) if event.kind == "send"]
        return [(step, event._replace(kind="settle", what=f"the receipt of {event.what}")) for step, event in sends]

    script = []
    for step in row.steps:
        script += [*settling(row.settles.get(step, ())), *((step, event) for event in events.get(step.part, ()))]
    return script + settling(row.steps)
