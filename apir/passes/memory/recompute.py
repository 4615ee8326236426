"""Make backward compute activations again instead of keeping them.

%h = aten.tanh %x                                     %h = aten.tanh %x
%y = aten.mm %h, %w                          =>       %y = aten.mm %h, %w
%g = aten.tanh_backward %dh, %h backward              %0 = aten.tanh %x backward
                                                      %g = aten.tanh_backward %dh, %0 backward

Random ops are pure, so a copy draws the same numbers. Beside the option `recompute`, it serves the model's own
checkpoints, which the function's attribute `checkpoints` gives as pairs of a first and an end `Location.origin`.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from apir.analysis.layers import attention_regions, layer_regions
from apir.analysis.routes import shard_bytes
from apir.dialect.aten import AtenOp
from apir.errors import Error
from apir.ir import facts
from apir.ir.graph import Function, Op
from apir.ir.module import Module
from apir.ir.pipeline import Pass
from apir.passes.memory.cheap_replay import cheap_ops
from apir.passes.memory.replay import replay_in_backward
from apir.passes.options import option
from apir.passes.sharding.resharding_cache import stays_in_its_step, varies
from apir.schedule.virtual_stages import DEFAULT_SCHEDULE

LEVELS = ("core_attn", "full_attn", "full")


@dataclass
class Recompute(Pass):
    """Make backward compute activations again: attention, whole layers, or the model's own checkpoints."""

    name = "recompute"
    needs = (facts.LAYOUTS_MATCH,)
    precedes = (facts.COLLECTIVES_EXPLICIT,)

    recompute: str | None = None

    def run(self, module: Module) -> None:
        function, level = module.entry, option(self, module, "recompute")
        if level not in (None, *LEVELS):
            raise Error(f"recompute={level!r}: choose from {', '.join(LEVELS)}")
        if not any(op.is_backward for op in function.ops):
            return
        # What all micro-batches share is held once, so computing it again saves nothing.
        ops = [
            op
            for op in function.ops
            if not op.is_backward
            and stays_in_its_step(op)
            and (module.microbatches == 1 or all(varies(result.type) for result in op.results))
        ]
        found = []
        if module.options.get("sequence_parallel"):
            found += _gathers(ops)
        if level is not None:
            found += layer_regions(function) if level == "full" else attention_regions(function, level == "full_attn")
        found += _checkpoints(function, ops)
        # Of regions that overlap, the later one takes the op.
        numbers = {op: number for number, region in enumerate(found) for op in region}
        replay_in_backward(function, {op: numbers[op] for op in ops if op in numbers})
        if _first_stage_holds_most(module):
            first = [op for op in ops if op.stages == (0,)]
            replay_in_backward(function, dict.fromkeys(cheap_ops(function, first, only_if_fused=False), 0))
        if module.options.get("backend") == "inductor":
            replay_in_backward(function, dict.fromkeys(cheap_ops(function, ops, only_if_fused=True), 0))


def _first_stage_holds_most(module: Module) -> bool:
    """Under 1F1B it keeps a micro-batch for each stage, and so sets the peak of the whole job."""
    is_1f1b = module.options.get("schedule", DEFAULT_SCHEDULE) == "1f1b"
    return is_1f1b and module.stage_count > 1 and module.microbatches > 1


def _checkpoints(function: Function, ops: list[Op]) -> list[list[Op]]:
    bounds = function.attrs.get("checkpoints", ())
    regions: dict[int, list[Op]] = {}
    for op in ops:
        if op.location.origin is not None and (index := bisect.bisect_right(bounds, op.location.origin)) % 2:
            regions.setdefault(index, []).append(op)
    return list(regions.values())


def _gathers(ops: list[Op]) -> list[list[Op]]:
    """A gathered activation is gathered again, so that only its piece is kept."""
    regions: dict[Op | None, list[Op]] = {}
    for op in ops:
        if op.name == "dist.reshard" and shard_bytes(op.result.type) > shard_bytes(op.operands[0].type):
            regions[op] = [op]
        elif isinstance(op.definition, AtenOp) and op.definition.may_alias and op.operands[0].producer in regions:
            regions[op] = regions[op.operands[0].producer]
            regions[op].append(op)
    return list({id(region): region for region in regions.values()}.values())
