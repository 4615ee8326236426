"""The schedules that have a name, and where each puts its virtual stages."""

from __future__ import annotations

import reprlib

from apir.errors import Error
from apir.schedule import orders
from apir.schedule.checks import MAX_MICROBATCHES, MAX_VIRTUAL_STAGES
from apir.schedule.work import Schedule

_ORDERS = {
    "gpipe": orders.all_forward_all_backward,
    "1f1b": orders.one_forward_one_backward,
    "interleaved": orders.one_forward_one_backward,
    "zero-bubble": orders.zero_bubble,
    "zbv": orders.zero_bubble_v,
}
NAMES = tuple(_ORDERS)
MAX_STAGES = 1024
MAX_WORK = 2**16

_DEFAULT_STAGES = {"interleaved": 2, "zbv": 2}
# The schedules that work only with their default number of stages on a rank, and what to use for another number.
_INSTEAD = {
    "1f1b": "schedule='interleaved'",
    "zero-bubble": "schedule='zbv' for 2, or schedule='interleaved' for any number",
    "zbv": "schedule='zero-bubble' for 1, or schedule='interleaved' for any number",
}


def placement_of(name: str, ranks: int, virtual_stages: int | None = None) -> tuple[int, ...]:
    """The rank of each virtual stage. `virtual_stages` is the number on each rank."""
    if name not in NAMES:
        raise Error(f"there is no schedule {reprlib.repr(name)}; choose from {', '.join(NAMES)}")
    _check_count("the number of pipeline ranks", ranks)
    default = _DEFAULT_STAGES.get(name, 1)
    per_rank = default if virtual_stages is None else virtual_stages
    _check_count("virtual_stages", per_rank, MAX_VIRTUAL_STAGES)
    if per_rank != default and name in _INSTEAD:
        raise Error(f"schedule={name!r} works only with virtual_stages={default}, not {per_rank}; use {_INSTEAD[name]}")
    _check_count("the number of stages", ranks * per_rank, MAX_STAGES)
    down = tuple(range(ranks))
    return down + down[::-1] if name == "zbv" else down * per_rank


def named_schedule(name: str, ranks: int, microbatches: int, virtual_stages: int | None = None) -> Schedule:
    placement = placement_of(name, ranks, virtual_stages)
    _check_count("microbatches", microbatches, MAX_MICROBATCHES)
    _check_count("the number of stages times that of micro-batches", len(placement) * microbatches, MAX_WORK)
    stages = [[stage for stage, owner in enumerate(placement) if owner == rank] for rank in range(ranks)]
    return Schedule(tuple(_ORDERS[name](rank, ranks, microbatches, stages[rank]) for rank in range(ranks)))


def _check_count(what: str, count: object, limit: int | None = None) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise Error(f"{what} must be a whole number of at least 1, not {reprlib.repr(count)}")
    if limit is not None and count > limit:
        raise Error(f"{what} is {count}; the limit is {limit}")
