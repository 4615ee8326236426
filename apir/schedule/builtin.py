"""The built-in schedules, and the one that a module's options ask for.

A *lane* is one kind of work at one virtual stage. Micro-batches go through a lane in order, so a schedule's function
gives one rank's row by saying whose turn it is.
"""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from apir.errors import Error
from apir.ir.definition import Attrs
from apir.ir.mesh import MAX_MICROBATCHES
from apir.ir.module import Module
from apir.schedule.schedule import MAX_VIRTUAL_STAGES, Schedule, Work, parse_schedule

DEFAULT_SCHEDULE = "1f1b"
MAX_STAGES = 1024
MAX_WORK = 2**16
Lane = tuple[str, int]


def all_forward_all_backward(rank: int, ranks: int, microbatches: int, stages: Sequence[int]) -> list[Lane]:
    forward, backward = _in_rounds(_round_sizes(ranks, microbatches), stages)
    return forward + backward


def one_forward_one_backward(rank: int, ranks: int, microbatches: int, stages: Sequence[int]) -> list[Lane]:
    """Run ahead until the first micro-batch can be back from the last stage, then take turns."""
    sizes = _round_sizes(ranks, microbatches)
    forward, backward = _in_rounds(sizes, stages)
    ahead = (len(stages) - 1) * max(sizes) + ranks - 1 - rank
    steady = [lane for pair in zip(forward[ahead:], backward) for lane in pair]
    return forward[:ahead] + steady + backward[len(steady) // 2 :]


def zero_bubble(rank: int, ranks: int, microbatches: int, stages: Sequence[int]) -> list[Lane]:
    """ZB-H1. Under 1F1B rank r holds r micro-batches fewer than rank 0, so its W can lag by that many."""
    f, b, w = ((kind, rank) for kind in "FBW")
    return [f] * (ranks - 1 - rank) + [f, b] * rank + [f, b, w] * microbatches


def zero_bubble_v(rank: int, ranks: int, microbatches: int, stages: Sequence[int]) -> list[Lane]:
    """ZB-V. A rank has an early stage and a late one, and holds at most `2 * ranks` forwards between them."""
    (f_early, b_early, w_early), (f_late, b_late, w_late) = ([(kind, stage) for kind in "FBW"] for stage in stages)
    to_turn = ranks - rank  # the ranks from this one to the point of the V
    lanes = [f_early] * (2 * to_turn - 1) + [f_late, f_early] * rank + [f_late, b_late, w_late] * to_turn
    lanes += [f_early, b_early, w_early, f_late, b_late, w_late] * max(microbatches - ranks, ranks - 1)
    # With no forward left, other ranks wait only for B, so W goes in the gaps and at the end.
    lanes += [b_early, b_late] * rank + [b_early, w_early] * to_turn + [w_late, w_early] * rank
    return lanes


class Builtin(NamedTuple):
    lanes: Callable[[int, int, int, Sequence[int]], list[Lane]]
    """From the rank, the numbers of ranks and of micro-batches, and the rank's virtual stages."""
    virtual_stages: int = 1
    """On each rank, by default."""
    otherwise: str = ""
    """If it works with no other number of virtual stages: what to use instead."""
    is_v_shaped: bool = False
    """Whether the stages go down the ranks and back up, rather than round them."""


BUILTIN = {
    "gpipe": Builtin(all_forward_all_backward),
    "1f1b": Builtin(one_forward_one_backward, 1, "schedule='interleaved'"),
    "interleaved": Builtin(one_forward_one_backward, 2),
    "zero-bubble": Builtin(zero_bubble, 1, "schedule='zbv' for 2, or schedule='interleaved' for any number"),
    "zbv": Builtin(zero_bubble_v, 2, "schedule='zero-bubble' for 1, or schedule='interleaved' for any number", True),
}


def placement_of(name: str, ranks: int, virtual_stages: int | None = None) -> tuple[int, ...]:
    """The rank of each virtual stage. `virtual_stages` is the number on each rank."""
    if not isinstance(name, str) or name not in BUILTIN:
        raise Error(f"there is no schedule {reprlib.repr(name)}; choose from {', '.join(BUILTIN)}")
    _check_count("the number of pipeline ranks", ranks)
    _, default, otherwise, is_v_shaped = BUILTIN[name]
    per_rank = default if virtual_stages is None else virtual_stages
    _check_count("virtual_stages", per_rank, MAX_VIRTUAL_STAGES)
    if per_rank != default and otherwise:
        raise Error(f"schedule={name!r} works only with virtual_stages={default}, not {per_rank}; use {otherwise}")
    _check_count("the number of stages", ranks * per_rank, MAX_STAGES)
    down = tuple(range(ranks))
    return down + down[::-1] if is_v_shaped else down * per_rank


def named_schedule(name: str, ranks: int, microbatches: int, virtual_stages: int | None = None) -> Schedule:
    placement = placement_of(name, ranks, virtual_stages)
    _check_count("microbatches", microbatches, MAX_MICROBATCHES)
    _check_count("the number of stages times that of micro-batches", len(placement) * microbatches, MAX_WORK)
    stages = [[stage for stage, owner in enumerate(placement) if owner == rank] for rank in range(ranks)]
    lanes = (BUILTIN[name].lanes(rank, ranks, microbatches, stages[rank]) for rank in range(ranks))
    return Schedule(tuple(_numbered(each, microbatches) for each in lanes))


def custom_schedule(options: Attrs, ranks: int) -> Schedule | None:
    """The schedule, if it is given as data, checked against the other options."""
    if isinstance(rows := options.get("schedule", DEFAULT_SCHEDULE), str):
        return None
    custom = parse_schedule(rows)
    if len(custom.rows) != ranks:
        raise Error(
            f"the schedule has {len(custom.rows)} rows, but there are {ranks} pipeline ranks; give one for each"
        )
    if (count := options.get("microbatches", custom.microbatches)) != custom.microbatches:
        raise Error(f"microbatches={count}, but the schedule has {custom.microbatches}; leave the option out")
    if "virtual_stages" in options and options["virtual_stages"] * ranks != len(custom.placement):
        raise Error(f"the schedule has {len(custom.placement)} stages in all; leave virtual_stages out")
    return custom


def placement_for(options: Attrs, ranks: int) -> tuple[int, ...]:
    """The pipeline rank of each virtual stage."""
    if (custom := custom_schedule(options, ranks)) is not None:
        return custom.placement
    return placement_of(options.get("schedule", DEFAULT_SCHEDULE), ranks, options.get("virtual_stages"))


def placement(module: Module) -> tuple[int, ...]:
    return placement_for(module.options, module.stage_count)


def schedule_of(module: Module) -> Schedule:
    """A batch that cannot be cut up has one micro-batch, whatever a schedule given as data has."""
    if (custom := custom_schedule(module.options, module.stage_count)) is not None:
        rows = (tuple(work for work in row if work.microbatch < module.microbatches) for row in custom.rows)
        return Schedule(tuple(rows))
    name = module.options.get("schedule", DEFAULT_SCHEDULE)
    assert isinstance(name, str)
    return named_schedule(name, module.stage_count, module.microbatches, module.options.get("virtual_stages"))


def _round_sizes(ranks: int, microbatches: int) -> list[int]:
    """A round smaller than `ranks` cannot fill the pipeline, so a remainder is spread over the other rounds."""
    rounds = max(1, microbatches // ranks)
    return [microbatches // rounds + (index < microbatches % rounds) for index in range(rounds)]


def _in_rounds(sizes: Sequence[int], stages: Sequence[int]) -> tuple[list[Lane], list[Lane]]:
    """Forward and backward turns, where a round of micro-batches goes through one stage before the next."""
    forward = [("F", stage) for size in sizes for stage in stages for _ in range(size)]
    backward = [("B", stage) for size in sizes for stage in reversed(stages) for _ in range(size)]
    return forward, backward


def _numbered(lanes: Iterable[Lane], microbatches: int) -> tuple[Work, ...]:
    """Give each turn its lane's next micro-batch. A lane that has done them all passes."""
    done, row = Counter[Lane](), []
    for lane in lanes:
        if done[lane] < microbatches:
            row.append(Work(lane[0], done[lane], lane[1]))
            done[lane] += 1
    return tuple(row)


def _check_count(what: str, count: object, limit: int | None = None) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise Error(f"{what} must be a whole number of at least 1, not {reprlib.repr(count)}")
    if limit is not None and count > limit:
        raise Error(f"{what} is {count}; the limit is {limit}")
