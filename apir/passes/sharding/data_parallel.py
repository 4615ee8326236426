"""Data parallelism: shard the batch over `dp`, `fsdp` and `ep`.

func @step(%x: f32[8, 16])      =>      func @step(%x: f32[8, 16] {prefer = [<8@dp>, <16>]})
"""

from apir.ir.module import Module
from apir.passes.sharding.annotations import PlanningPass, batch_layouts, set_preferred


class PlanDataParallel(PlanningPass):
    """Shard the batch over dp, fsdp and ep, or as inputs= says."""

    name = "plan-data-parallel"

    def run(self, module: Module) -> None:
        set_preferred(batch_layouts(module))
