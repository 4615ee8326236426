"""When each step of a schedule runs, if messages take no time and a sender never waits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from apir.errors import Error

if TYPE_CHECKING:
    from apir.schedule.work import Schedule, Work

    Rows = Sequence[Sequence[Work]]

EQUAL_COSTS: Mapping[str, int] = MappingProxyType({"F": 1, "B": 1, "W": 1})

# What each kind needs of its own micro-batch: a kind, and the distance to the virtual stage that does it.
_NEEDS = {"F": (("F", -1),), "B": (("F", 0), ("B", 1)), "W": (("B", 0),)}


def play(rows: Rows, costs: Mapping[str, int] = EQUAL_COSTS) -> dict[Work, tuple[int, int]]:
    """The start and end of each step, when each rank follows its row as early as it can.

    Needs of a kind that no row has are ignored. Each step comes in the result after those that it needs.
    """
    present = {(work.kind, work.stage) for row in rows for work in row}
    needs = {
        (kind, stage): [(other, stage + offset) for other, offset in _NEEDS[kind] if (other, stage + offset) in present]
        for kind, stage in present
    }
    # A plain tuple finds the equal `Work`, and is several times cheaper to make.
    times: dict[Any, tuple[int, int]] = {}
    waiting: dict[tuple[str, int, int], list[int]] = {}
    positions, free_at = [0] * len(rows), [0] * len(rows)
    ready = list(range(len(rows)))

    def advance(rank: int) -> None:
        row = rows[rank]
        while positions[rank] < len(row):
            kind, microbatch, stage = work = row[positions[rank]]
            start = free_at[rank]
            for other, where in needs[kind, stage]:
                if (span := times.get((other, microbatch, where))) is None:
                    waiting.setdefault((other, microbatch, where), []).append(rank)
                    return
                start = max(start, span[1])
            free_at[rank] = start + costs[kind]
            times[work] = start, free_at[rank]
            positions[rank] += 1
            ready.extend(waiting.pop(work, ()))

    while ready:
        advance(ready.pop())
    if waiting:
        awaited = {rank: need for need, ranks in waiting.items() for rank in ranks}
        raise Error(f"the schedule would deadlock: {_cycle(rows, positions, awaited)}")
    return times


def idle_share(schedule: Schedule, costs: Mapping[str, int] = EQUAL_COSTS) -> Fraction:
    """The part of all ranks' time, from the first step's start to the last one's end, that goes on waiting."""
    spans = play(schedule.rows, costs).values()
    available = len(schedule.rows) * max(end for _, end in spans)
    return 1 - Fraction(sum(end - start for start, end in spans), available)


def names_stages(rows: Rows) -> bool:
    """Whether a step's text needs its `@stage`, because the rank does not tell it."""
    return any(work.stage != rank for rank, row in enumerate(rows) for work in row)


def _cycle(rows: Rows, positions: Sequence[int], awaited: Mapping[int, tuple[str, int, int]]) -> str:
    """Who waits for whom, without the ranks that are only held up by the cycle."""
    wanted, with_stage = set(awaited.values()), names_stages(rows)
    owners: dict[tuple[str, int, int], tuple[int, Work]] = {
        work: (rank, work) for rank, row in enumerate(rows) for work in row if work in wanted
    }
    links: dict[int, str] = {}
    rank = min(awaited)
    while rank not in links:
        waits = f"rank {rank} waits in {rows[rank][positions[rank]].text(with_stage)}"
        if awaited[rank] not in owners:
            return f"{waits} for a step that no rank has"
        owner, need = owners[awaited[rank]]
        where = "later in its own row" if owner == rank else f"of rank {owner}"
        links[rank] = f"{waits} for {need.text(with_stage)} {where}"
        rank = owner
    return "; ".join(list(links.values())[list(links).index(rank) :])
