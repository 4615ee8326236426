"""Where an op on a weight runs. Sizes alone would move the batch to a weight's pieces, and a weight off its stage."""

from __future__ import annotations

from collections.abc import Sequence

from apir.ir.definition import Types
from apir.ir.dims import Dim
from apir.ir.types import Stages, common_stages


def with_weights_gathered(types: Types, are_weights: Sequence[bool], needed: Types) -> Types | None:
    """The types with the weights whole over `fsdp`, if their split would otherwise displace that of another operand."""
    axis = next((a for held, w in zip(types, are_weights) if w for a in held.split_axes if a.name == "fsdp"), None)
    if axis is None or all(
        is_weight or held.dim_of(axis) in (None, new.dim_of(axis))
        for held, is_weight, new in zip(types, are_weights, needed)
    ):
        return None
    others = {each for held in types for each in held.split_axes} - {axis}
    return tuple(
        held.with_dims([dim.only(others) or Dim.unsharded(dim.size) for dim in held.dims]) if is_weight else held
        for held, is_weight in zip(types, are_weights)
    )


def stages_for(types: Types, are_weights: Sequence[bool], is_forward: bool) -> Stages:
    """Weights stay on their stages. Of two other operands of one size, the one that is behind catches up."""
    staged = [held for held in types if held.stages is not None]
    if len(staged) < 2 or set.intersection(*(set(held.stages or ()) for held in staged)):
        return common_stages(staged)
    weights = [held for held, is_weight in zip(types, are_weights) if is_weight and held.stages is not None]
    return common_stages(weights or sorted(staged, key=lambda held: held.stages or (), reverse=is_forward))
