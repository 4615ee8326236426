"""The schedule that a module's options ask for, and the virtual stage that `assign-stages` meant each op for.

Types and ops name pipeline ranks. Where a rank has several virtual stages, the function's attribute `cuts` lists the
`Location.origin` at which each but the first begins. So an op that a later pass makes goes with the op that caused it.
"""

from __future__ import annotations

import bisect
from functools import lru_cache

from apir.errors import Error
from apir.ir.definition import Attrs
from apir.ir.graph import Function, Op
from apir.ir.module import Module
from apir.schedule.named import named_schedule, placement_of
from apir.schedule.work import Schedule

DEFAULT_SCHEDULE = "1f1b"
parse_schedule = lru_cache(maxsize=16)(Schedule.parse)


def own_schedule(options: Attrs, ranks: int) -> Schedule | None:
    """The schedule, if it is given as data, checked against the other options."""
    if isinstance(rows := options.get("schedule", DEFAULT_SCHEDULE), str):
        return None
    own = parse_schedule(rows)
    if len(own.rows) != ranks:
        raise Error(f"the schedule has {len(own.rows)} rows, but there are {ranks} pipeline ranks; give one for each")
    if (count := options.get("microbatches", own.microbatches)) != own.microbatches:
        raise Error(f"microbatches={count}, but the schedule has {own.microbatches}; leave the option out")
    if "virtual_stages" in options and options["virtual_stages"] * ranks != len(own.placement):
        raise Error(f"the schedule has {len(own.placement)} stages in all; leave virtual_stages out")
    return own


def placement_for(options: Attrs, ranks: int) -> tuple[int, ...]:
    """The pipeline rank of each virtual stage."""
    if (own := own_schedule(options, ranks)) is not None:
        return own.placement
    return placement_of(options.get("schedule", DEFAULT_SCHEDULE), ranks, options.get("virtual_stages"))


def placement(module: Module) -> tuple[int, ...]:
    return placement_for(module.options, module.stage_count)


def schedule_of(module: Module) -> Schedule:
    """A batch that cannot be cut up has one micro-batch, whatever a schedule given as data has."""
    if (own := own_schedule(module.options, module.stage_count)) is not None:
        return Schedule(tuple(tuple(work for work in row if work.microbatch < module.microbatches) for row in own.rows))
    name = module.options.get("schedule", DEFAULT_SCHEDULE)
    return named_schedule(name, module.stage_count, module.microbatches, module.options.get("virtual_stages"))


def planned_stage(function: Function, op: Op) -> int | None:
    cuts, origin = function.attrs.get("cuts"), op.location.origin
    return None if cuts is None or origin is None else bisect.bisect_right(cuts, origin)
