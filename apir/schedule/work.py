"""A schedule, its steps, and their text.

    rank 0:  F0 F1 B0 F2 B1 B2        rank 0:  F0@0 F0@2 B0@2 B0@0
    rank 1:  F0 B0 F1 B1 F2 B2        rank 1:  F0@1 F0@3 B0@3 B0@1

`F0@2` is the forward of micro-batch 0 at virtual stage 2. Without `@`, the stage has the rank's own number.
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeGuard

from apir.errors import Error
from apir.schedule.checks import check_rows
from apir.schedule.simulator import names_stages

_ENTRY = re.compile(r"([FBW])([0-9]{1,9})(?:@([0-9]{1,9}))?")


class Work(NamedTuple):
    """Forward (`F`), backward (`B`) or weight gradient (`W`) of one micro-batch at one virtual stage."""

    kind: str
    microbatch: int
    stage: int

    def text(self, with_stage: bool = True) -> str:
        return f"{self.kind}{self.microbatch}@{self.stage}" if with_stage else f"{self.kind}{self.microbatch}"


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
        check_rows(parsed)
        return Schedule(parsed)

    def text(self) -> tuple[tuple[str, ...], ...]:
        with_stage = names_stages(self.rows)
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
        """Every forward, then every backward in one piece. Each keeps its order here, and so cannot deadlock."""
        return Schedule(tuple(forward + backward for forward, backward in zip(self.only("F"), self.only("B"))))


def _with_every_w(rows: tuple[tuple[Work, ...], ...]) -> tuple[tuple[Work, ...], ...]:
    """Where only some stages split backward, a B of the others stands for a B and its W."""
    splitting = {work.stage for row in rows for work in row if work.kind == "W"}

    def steps(work: Work) -> tuple[Work, ...]:
        is_whole = splitting and work.kind == "B" and work.stage not in splitting
        return (work, work._replace(kind="W")) if is_whole else (work,)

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
