"""The meshes and options among which the planner chooses, less what the user has fixed."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from apir.errors import Error
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.passes.memory.recompute import LEVELS
from apir.schedule.virtual_stages import own_schedule, placement_for

SEARCHED = ("microbatches", "schedule", "virtual_stages", "stages", "zero_stage", "sequence_parallel", "recompute")
MOST_MICROBATCHES = 512
_SCHEDULES = (("1f1b", None), ("zero-bubble", None), ("interleaved", 2), ("interleaved", 4), ("zbv", None))
_ONE_WAY = (("gpipe", None), ("gpipe", 2), ("gpipe", 4))


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def shapes(devices: int, axes: Sequence[str]) -> Iterator[dict[str, int]]:
    """Every way to share the devices among the axes, beginning with all on the first."""
    if len(axes) == 1:
        yield {axes[0]: devices}
        return
    for size in reversed(divisors(devices)):
        yield from ({axes[0]: size, **rest} for rest in shapes(devices // size, axes[1:]))


def mesh_of(sizes: Mapping[str, int], named: Collection[str]) -> Mesh:
    """Without the axes of size 1 that no annotation names."""
    return Mesh(**{name: size for name, size in sizes.items() if size > 1 or name in named} or {"dp": 1})


class Space:
    def __init__(self, fixed: Mapping[str, Any]) -> None:
        self.fixed = fixed

    def values(self, name: str, otherwise: Sequence[Any]) -> Sequence[Any]:
        return (self.fixed[name],) if name in self.fixed else otherwise

    def levels(self, trains: bool) -> Sequence[str | None]:
        """From the fastest to the leanest."""
        return self.values("recompute", (None, *LEVELS) if trains else (None,))

    def microbatch_counts(self, rows: int) -> Sequence[int]:
        """About one for each power of two; one that divides the rows if there is any near."""
        if not isinstance(schedule := self.fixed.get("schedule", ""), str):
            own = own_schedule({"schedule": schedule}, len(schedule))
            return (own.microbatches,) if own else ()
        most, even = min(rows, MOST_MICROBATCHES), divisors(rows)
        powers = [2**exponent for exponent in range(most.bit_length())]
        counts = [next((each for each in even if low <= each < 2 * low and each <= most), low) for low in powers]
        return self.values("microbatches", sorted({*counts, most}))

    def schedules(self, mesh: Mesh, count: int, mixes_directions: bool, segments: int) -> list[dict[str, Any]]:
        """The values of `schedule` and `virtual_stages`. Without a pipeline, only the order of F and B matters."""
        ranks = mesh.get(STAGE_AXIS, 1)
        choices: Sequence[tuple[Any, int | None]] = _SCHEDULES if mixes_directions or count == 1 else _ONE_WAY
        if "schedule" in self.fixed:
            choices = [(self.fixed["schedule"], virtual) for virtual in (None, 2, 4)]
        if "virtual_stages" in self.fixed:
            choices = [(name, self.fixed["virtual_stages"]) for name, _ in choices]
        found: dict[tuple[Any, int], dict[str, Any]] = {}
        for name, virtual in choices:
            options = {"schedule": name} | ({} if virtual is None else {"virtual_stages": virtual})
            try:
                stages = len(placement_for(options, ranks))
            except Error:
                continue
            if (names := self.fixed.get("stages")) is not None and len(names) != stages - 1:
                continue
            if not found or (ranks > 1 and count > 1 and stages <= segments):
                found.setdefault((name, stages), options)
        return list(found.values())
