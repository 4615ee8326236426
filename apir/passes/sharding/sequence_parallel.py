"""Megatron's sequence parallelism: where `tp` shards no weight, as in norms and dropout, it shards the sequence.

func @step(%ids: i64[2, 8])      =>      func @step(%ids: i64[2, 8] {otherwise = [<2>, <8@tp>]})
"""

from __future__ import annotations

from dataclasses import dataclass

from apir.ir.module import Module
from apir.passes.options import option
from apir.passes.sharding.annotations import PlanningPass, mesh_axis, preferred, preferred_batch_layouts, with_sequence


@dataclass
class PlanSequenceParallel(PlanningPass):
    """With sequence_parallel, shard the sequence over tp in the ops that its ranks would otherwise repeat."""

    name = "plan-sequence-parallel"

    sequence_parallel: bool | None = None

    def run(self, module: Module) -> None:
        if option(self, module, "sequence_parallel"):
            for arg, layout in with_sequence(module, preferred_batch_layouts(module), mesh_axis(module, "tp")).items():
                if layout != preferred(arg):
                    arg.attrs["otherwise"] = layout
