"""Activation checkpointing: make backward compute activations again instead of keeping them.

%h = aten.tanh %x                                     %h = aten.tanh %x
%y = aten.mm %h, %w                          =>       %y = aten.mm %h, %w
%g = aten.tanh_backward %dh, %h backward              %0 = aten.tanh %x backward
                                                      %g = aten.tanh_backward %dh, %0 backward

Random ops are pure, so a copy draws the same numbers. Beside the option `recompute`, it serves the model's own
checkpoints, which the function's attribute `checkpoints` gives as pairs of a first and an end `Op.origin`.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from apir.analysis.layers import attention_regions, layer_regions
from apir.analysis.routes import shard_bytes
from apir.cost.recomputation import cheapest_to_recompute
from apir.errors import Error
from apir.ir import facts
from apir.ir.graph import Function, Op
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait
from apir.passes.memory.rematerialization import rematerializable_ops, rematerialize
from apir.passes.options import option

LEVELS = ("core_attn", "full_attn", "full")
CHOICES = f"a share from 0 to 1, or one of {', '.join(LEVELS)}"


def is_level(recompute: object) -> bool:
    return recompute in LEVELS or (type(recompute) in (int, float) and 0 <= recompute <= 1)  # type: ignore[operator]


@dataclass
class CheckpointActivations(Pass):
    """Make backward compute activations again: a share, attention, layers, or the model's own checkpoints."""

    name = "checkpoint-activations"
    needs = (facts.LAYOUTS_MATCH,)
    precedes = (facts.COLLECTIVES_EXPLICIT,)

    recompute: float | str | None = None

    def run(self, module: Module) -> None:
        function, level = module.entry, option(self, module, "recompute")
        if level is not None and not is_level(level):
            raise Error(f"recompute={level!r}: give {CHOICES}")
        if not (ops := rematerializable_ops(module)):
            return
        regions = _gathered_activations(ops) if module.options.get("sequence_parallel") else []
        parts = module.options.get("parts", 1)
        if level == "full":
            regions += layer_regions(function, parts)
        elif level in LEVELS:
            regions += attention_regions(function, level == "full_attn")
        elif level:
            allowed = set(ops)
            layers = [[op for op in region if op in allowed] for region in layer_regions(function, parts)]
            regions += cheapest_to_recompute(layers, level)
        regions += _models_own_checkpoints(function, ops)
        # Of regions that overlap, the later one takes the op.
        numbers = {op: number for number, region in enumerate(regions) for op in region}
        rematerialize(function, {op: numbers[op] for op in ops if op in numbers})


def _models_own_checkpoints(function: Function, ops: list[Op]) -> list[list[Op]]:
    bounds = function.attrs.get("checkpoints", ())
    regions: dict[int, list[Op]] = {}
    for op in ops:
        if op.origin is not None and (index := bisect.bisect_right(bounds, op.origin)) % 2:
            regions.setdefault(index, []).append(op)
    return list(regions.values())


def _gathered_activations(ops: list[Op]) -> list[list[Op]]:
    """Each gather with its views. Backward gathers again, so that only the shard is kept."""
    regions: dict[Op | None, list[Op]] = {}
    for op in ops:
        if op.has_trait(Trait.RESHARD) and shard_bytes(op.result.type) > shard_bytes(op.operands[0].type):
            regions[op] = [op]
        elif op.has_trait(Trait.VIEW) and op.operands[0].producer in regions:
            regions[op] = regions[op.operands[0].producer]
            regions[op].append(op)
    return list({id(region): region for region in regions.values()}.values())
