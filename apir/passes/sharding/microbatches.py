"""Add the micro-batch axis `mb`. It goes innermost on the batch, so that each rank divides its own samples.

mesh pp=2, dp=2                                        mesh pp=2, dp=2, mb=2
func @step(%x: f32[8] {prefer = [<8@dp>]})      =>     func @step(%x: f32[8] {prefer = [<8@(dp,mb)>]})
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from apir.analysis.dependence import computed_from
from apir.dialect.placement import Layout
from apir.errors import Error
from apir.ir.dims import Dim
from apir.ir.graph import Function, Value
from apir.ir.mesh import DATA_AXES, MAX_MICROBATCHES
from apir.ir.module import Module
from apir.ir.sizes import Size, hint
from apir.ir.traits import Trait
from apir.passes.options import option
from apir.passes.sharding.annotations import (
    PlanningPass,
    batch_layouts,
    dim_named,
    preferred_batch_layouts,
    set_preferred,
    split_further,
)
from apir.schedule.builtin import custom_schedule

MICROBATCHES_PER_STAGE = 4
MOST_SEARCHED = 512


@dataclass
class PlanMicrobatches(PlanningPass):
    """Divide the batch into micro-batches. Without a count, only a pipeline gets several."""

    name = "plan-microbatches"

    microbatches: int | None = None

    def run(self, module: Module) -> None:
        if (schedule := custom_schedule(module.options, module.stage_count)) is not None:
            module.options["microbatches"] = schedule.microbatches
        count = option(self, module, "microbatches")
        if count is not None and (type(count) is not int or not 1 <= count <= MAX_MICROBATCHES):
            raise Error(f"microbatches={count!r}: give a whole number from 1 to {MAX_MICROBATCHES}")
        if count is None and module.stage_count == 1:
            return
        layouts = preferred_batch_layouts(module)
        if not (batch_dims := _batch_dims(module, layouts)):
            return
        batches = {arg: layouts[arg][index] for arg, index in batch_dims.items()}
        main = next(iter(batches.values()))
        module.microbatches = count or min(_local_samples(module, main), MICROBATCHES_PER_STAGE * module.stage_count)
        divided = [arg for arg, batch in batches.items() if batch.size == main.size]
        divided = [arg for arg in divided if len(divided) == 1 or not _is_looked_up(module.entry, arg, divided)]
        set_preferred({arg: split_further(layouts[arg], batch_dims[arg], module.microbatch_axis) for arg in divided})


def samples_per_rank(module: Module) -> int:
    """Before any axis is planned: the most micro-batches that are of use."""
    layouts = batch_layouts(module)
    return next((_local_samples(module, layouts[arg][dim]) for arg, dim in _batch_dims(module, layouts).items()), 1)


def microbatch_counts(samples: int) -> list[int]:
    """Those that a search tries: about one for each power of two, and one that divides the samples if any is near."""
    most = min(samples, MOST_SEARCHED)
    powers = [2**exponent for exponent in range(most.bit_length())]
    even = [next((each for each in range(low, min(2 * low, most + 1)) if samples % each == 0), low) for low in powers]
    return sorted({*even, most})


def _is_looked_up(function: Function, arg: Value, batches: list[Value]) -> bool:
    """Whether its rows go into the other inputs' samples by an index, as pictures do. Any micro-batch may need any."""
    lookups = [op for op in function.ops if op.has_trait(Trait.GATHER) and not op.is_backward]
    if not lookups:
        return False
    own, others = computed_from(function, [arg]), computed_from(function, [x for x in batches if x is not arg])
    for op in lookups:
        table, *indices = op.operands
        if table in own and table not in others and others.issuperset(indices) and own.isdisjoint(indices):
            beside = (each for user in op.result.uses if not user.is_backward for each in user.operands)
            if any(x in others and x not in own and x.type.dtype == table.type.dtype for x in beside):
                return True
    return False


def _batch_dims(module: Module, layouts: Mapping[Value, Layout]) -> dict[Value, int]:
    found = {arg: dim_named(module, arg, DATA_AXES) or 0 for arg, layout in layouts.items() if layout}
    return {arg: index for arg, index in found.items() if layouts[arg][index].size > 1}


def _local_samples(module: Module, batch: Dim) -> int:
    """Those of the fullest rank or, with dynamic shapes, of the emptiest: there no shard may be empty."""
    samples = hint(batch.local_size(dict.fromkeys(module.mesh, 0)))
    if isinstance(batch.size, Size):
        return max(batch.size.hint // math.prod(axis.size for axis in batch.axes), 1)
    return samples
