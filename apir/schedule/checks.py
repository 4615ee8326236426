"""The check that a schedule does all the work, once, in an order that can run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

from apir.errors import Error
from apir.ir.mesh import MAX_MICROBATCHES
from apir.schedule.simulator import names_stages, play

if TYPE_CHECKING:
    from apir.schedule.simulator import Rows
    from apir.schedule.work import Work

MAX_VIRTUAL_STAGES = 64  # on one rank


def check_rows(rows: Rows) -> None:
    _check_sizes(rows)
    _check_placement(rows)
    with_stage = names_stages(rows)
    microbatches = 1 + max(work.microbatch for row in rows for work in row)
    kinds = "FBW" if any(work.kind == "W" for row in rows for work in row) else "FB"
    for rank, row in enumerate(rows):
        if len(set(row)) < len(row):
            work, count = Counter(row).most_common(1)[0]
            raise Error(f"the schedule repeats {work.text(with_stage)} on rank {rank}: it is there {count} times")
        if missing := _first_missing(row, kinds, microbatches):
            why = "; once a stage has a W, each of its B needs one" if missing.kind == "W" else ""
            raise Error(f"the schedule is missing {missing.text(with_stage)} on rank {rank}{why}")
    play(rows)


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


def _first_missing(row: Sequence[Work], kinds: str, microbatches: int) -> Work | None:
    present, stages = set(row), sorted({work.stage for work in row})
    for kind, microbatch, stage in product(kinds, range(microbatches), stages):
        if (kind, microbatch, stage) not in present:
            return row[0]._replace(kind=kind, microbatch=microbatch, stage=stage)
    return None
