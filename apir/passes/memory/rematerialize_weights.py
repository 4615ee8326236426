"""Make backward derive values from the weights again, so that no gathered or dequantized weight outlives forward.

func @step(%w: f32[64, 16] {rests_over = fsdp}, ...) {
  %t = aten.t %w                                      %t = aten.t %w
  %y = aten.mm %x, %t                        =>       %y = aten.mm %x, %t
  %u = aten.t %t backward                             %0 = aten.t %w backward
                                                      %u = aten.t %0 backward

It applies to the weights that ZeRO stage 3 gathers, and on any mesh to quantized ones.
"""

from __future__ import annotations

from dataclasses import dataclass

from apir.analysis.dependence import computed_from, from_quantized_weights, from_weights_alone
from apir.analysis.microbatches import is_local_to_microbatch
from apir.ir import facts
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.passes.memory.gather_parameters import stored_types, zero_stage_of
from apir.passes.memory.rematerialization import rematerialize


@dataclass
class RematerializeWeights(Pass):
    """Make backward derive views and casts again, of quantized weights and at ZeRO stage 3."""

    name = "rematerialize-weights"
    needs = (facts.LAYOUTS_MATCH,)
    precedes = (facts.COLLECTIVES_EXPLICIT,)

    zero_stage: int | None = None

    def run(self, module: Module) -> None:
        function = module.entry
        derived = from_quantized_weights(function)
        if zero_stage_of(self, module) == 3 and (sharded := stored_types(function)):
            derived |= from_weights_alone(function) & computed_from(function, sharded)
        if not derived:
            return
        ops = [op for op in function.ops if not op.is_backward and derived.issuperset(op.results)]
        large = [op for op in ops if is_local_to_microbatch(op) and any(each.type.numel > 1 for each in op.results)]
        rematerialize(function, dict.fromkeys(large, 0))
