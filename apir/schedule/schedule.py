"""A schedule: its text, and the check that it does all the work once, in an order that can run.

    rank 0:  F0 F1 B0 F2 B1 B2        rank 0:  F0@0 F0@2 B0@2 B0@0
    rank 1:  F0 B0 F1 B1 F2 B2        rank 1:  F0@1 F0@3 B0@3 B0@1

`F0@2` is the forward of micro-batch 0 at virtual stage 2. Without `@`, the stage has the rank's own number.
"""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, product
from typing import NamedTuple, TypeGuard

from apir.errors import Error
from apir.ir.mesh import MAX_MICROBATCHES
from apir.schedule.simulator import Blocked, Deadlock, Simulator, Task

MAX_VIRTUAL_STAGES = 64  # on one rank
# What each kind needs of its own micro-batch: a kind, and the distance to the virtual stage that does it.
_NEEDS = {"F": (("F", -1),), "B": (("F", 0), ("B", 1)), "W": (("B", 0),)}
_ENTRY = re.compile(r"([FBW])([0-9]{1,9})(?:@([0-9]{1,9}))?")


class Work(NamedTuple):
    """Forward (`F`), backward (`B`) or weight gradient (`W`) of one micro-batch at one virtual stage."""

    kind: str
    microbatch: int
    stage: int

    def text(self, with_stage: bool = True) -> str:
        return f"{self.kind}{self.microbatch}@{self.stage}" if with_stage else f"{self.kind}{self.microbatch}"


Rows = Sequence[Sequence[Work]]


@dataclass(frozen=True)
class Schedule:
    """One row of work for each pipeline rank. The constructor trusts its rows; `parse` checks them."""

    rows: tuple[tuple[Work, ...], ...]

    @staticmethod
    def parse(rows: object) -> Schedule:
        """Read rows such as `["F0", "B0"]` or `"F0 B0"`, and refuse those that would skip work or deadlock."""
        if not _is_list(rows) or not rows:
            raise Error(
                "a schedule is a list with one row for each pipeline rank, such as ['F0 F1 B0 B1', 'F0 B0 F1 B1'], "
                f"not {reprlib.repr(rows)}"
            )
        parsed = _with_every_w(tuple(_parse_row(row, rank) for rank, row in enumerate(rows)))
        _check_rows(parsed)
        return Schedule(parsed)

    def text(self) -> tuple[tuple[str, ...], ...]:
        with_stage = _names_stages(self.rows)
        return tuple(tuple(work.text(with_stage) for work in row) for row in self.rows)

    @cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each virtual stage."""
        ranks = {work.stage: rank for rank, row in enumerate(self.rows) for work in row}
        return tuple(ranks[stage] for stage in range(len(ranks)))

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(work.microbatch for work in self.rows[0])

    @cached_property
    def splits_backward(self) -> bool:
        """Whether `B` gives only the gradients of a stage's inputs, and `W` those of its weights."""
        return any(work.kind == "W" for work in self.rows[0])

    def only(self, kinds: str) -> tuple[tuple[Work, ...], ...]:
        return tuple(tuple(work for work in row if work.kind in kinds) for row in self.rows)

    def one_way(self) -> Schedule:
        """Every forward, then every backward with its W. Each keeps its order here, and so cannot deadlock."""
        return Schedule(tuple(forward + backward for forward, backward in zip(self.only("F"), self.only("B"))))


parse_schedule = lru_cache(maxsize=16)(Schedule.parse)


def simulate(rows: Rows, costs: Mapping[str, float] | None = None) -> dict[Work, tuple[float, float]]:
    """The start and end of each step, if messages take no time. By default every kind of step takes 1.

    Needs of a kind that no row has are ignored.
    """
    present = {(work.kind, work.stage) for row in rows for work in row}
    needs = {
        (kind, stage): [(other, stage + offset) for other, offset in _NEEDS[kind] if (other, stage + offset) in present]
        for kind, stage in present
    }

    def task(work: Work) -> Task:
        # A plain tuple finds the equal `Work`, and is several times cheaper to make.
        return Task([(kind, work.microbatch, stage) for kind, stage in needs[work.kind, work.stage]], work)

    simulator = Simulator([list(map(task, row)) for row in rows])
    if simulator.blocked:
        raise Deadlock(f"the schedule would deadlock: {_cycle(rows, simulator.blocked)}")
    seconds = [costs[work.kind] if costs else 1 for work in chain(*rows)]
    ends, _ = simulator.run(seconds)
    return {work: (end - length, end) for work, length, end in zip(chain(*rows), seconds, ends)}


def _with_every_w(rows: tuple[tuple[Work, ...], ...]) -> tuple[tuple[Work, ...], ...]:
    """Where only some stages split backward, a B of the others stands for a B and its W."""
    splitting = {work.stage for row in rows for work in row if work.kind == "W"}

    def steps(work: Work) -> tuple[Work, ...]:
        is_joint = splitting and work.kind == "B" and work.stage not in splitting
        return (work, work._replace(kind="W")) if is_joint else (work,)

    return tuple(tuple(step for work in row for step in steps(work)) for row in rows)


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _parse_row(row: object, rank: int) -> tuple[Work, ...]:
    entries = row.replace(",", " ").split() if isinstance(row, str) else row
    if not _is_list(entries):
        raise Error(
            f"the schedule's row for rank {rank} must be a list such as ['F0', 'B0'] or a string such as 'F0 B0', "
            f"not {reprlib.repr(row)}"
        )
    return tuple(_parse_entry(entry, rank) for entry in entries)


def _parse_entry(entry: object, rank: int) -> Work:
    match = _ENTRY.fullmatch(entry.strip()) if isinstance(entry, str) else None
    if match is None:
        raise Error(
            f"the schedule has {reprlib.repr(entry)} on rank {rank}, which is no step: write F, B or W and a "
            "micro-batch, as in 'F0', or with a virtual stage too, as in 'F0@2'"
        )
    kind, microbatch, stage = match.groups()
    return Work(kind, int(microbatch), rank if stage is None else int(stage))


def _check_rows(rows: Rows) -> None:
    _check_sizes(rows)
    _check_placement(rows)
    with_stage = _names_stages(rows)
    microbatches = 1 + max(work.microbatch for row in rows for work in row)
    kinds = "FBW" if any(work.kind == "W" for row in rows for work in row) else "FB"
    for rank, row in enumerate(rows):
        if len(set(row)) < len(row):
            work, count = Counter(row).most_common(1)[0]
            raise Error(f"the schedule repeats {work.text(with_stage)} on rank {rank}: it is there {count} times")
        present, stages = set(row), sorted({work.stage for work in row})
        if absent := next((each for each in product(kinds, range(microbatches), stages) if each not in present), None):
            missing = Work(*absent)
            why = "; once a stage has a W, each of its B needs one" if missing.kind == "W" else ""
            raise Error(f"the schedule is missing {missing.text(with_stage)} on rank {rank}{why}")
    simulate(rows)


def _check_sizes(rows: Rows) -> None:
    for rank, row in enumerate(rows):
        if not row:
            raise Error(f"the schedule gives rank {rank} no work")
        if (last := max(work.microbatch for work in row)) >= MAX_MICROBATCHES:
            raise Error(
                f"the schedule has micro-batch {last} on rank {rank}; "
                f"the limit is {MAX_MICROBATCHES} micro-batches, counted from 0"
            )
        if (count := len({work.stage for work in row})) > MAX_VIRTUAL_STAGES:
            raise Error(f"the schedule gives rank {rank} {count} virtual stages; the limit is {MAX_VIRTUAL_STAGES}")


def _check_placement(rows: Rows) -> None:
    ranks: dict[int, int] = {}
    for rank, row in enumerate(rows):
        for stage in sorted({work.stage for work in row}):
            if ranks.setdefault(stage, rank) != rank:
                raise Error(f"the schedule puts virtual stage {stage} on two ranks, {ranks[stage]} and {rank}")
    for stage in range(len(ranks)):
        if stage not in ranks:
            raise Error(f"the schedule has virtual stage {max(ranks)}, but virtual stage {stage} is on no rank")


def _names_stages(rows: Rows) -> bool:
    """Whether a step's text needs its `@stage`, because the rank does not tell it."""
    return any(work.stage != rank for rank, row in enumerate(rows) for work in row)


def _cycle(rows: Rows, blocked: Mapping[int, Blocked]) -> str:
    """Who waits for whom, without the ranks that are only held up by the cycle."""
    with_stage = _names_stages(rows)
    owners: dict[object, tuple[int, Work]] = {work: (rank, work) for rank, row in enumerate(rows) for work in row}
    links: dict[int, str] = {}
    rank = min(blocked)
    while rank not in links:
        position, message = blocked[rank]
        waits = f"rank {rank} waits in {rows[rank][position].text(with_stage)}"
        if message not in owners:
            return f"{waits} for a step that no rank has"
        owner, need = owners[message]
        where = "later in its own row" if owner == rank else f"of rank {owner}"
        links[rank] = f"{waits} for {need.text(with_stage)} {where}"
        rank = owner
    return "; ".join(list(links.values())[list(links).index(rank) :])
