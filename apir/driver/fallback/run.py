"""One call of the model's own `forward`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from apir.comm import World
from apir.driver.fallback.arguments import Arguments
from apir.driver.fallback.disguise import disguised
from apir.driver.fallback.gradients import keep_layouts
from apir.driver.fallback.lockstep import Lockstep, shared_generators
from apir.frontend.annotate import OP_BY_OP
from apir.strategy import Strategy
from apir.tensor import ShardedTensor, full
from apir.tensor.convert import map_tensors


def run_fallback(
    model: nn.Module,
    arguments: Arguments,
    strategy: Strategy,
    world: World,
    device: torch.device,
    what: str,
    swaps: Mapping[int, Tensor] | None = None,
) -> Any:
    """The parameters must have been placed."""
    accumulators = keep_layouts(model.parameters(), world)
    lockstep = Lockstep(model, world, device, swaps or {})
    token = OP_BY_OP.set(world.mesh)
    try:
        with shared_generators(world, device, what), arguments.split(strategy, world, device) as (args, kwargs):
            with disguised(), lockstep:
                returned = arguments.forward(*args, **kwargs)
            lockstep.check(what)
    finally:
        OP_BY_OP.reset(token)
    del accumulators
    return _with_plain_numbers(returned)


def _with_plain_numbers(returned: Any) -> Any:
    """A result with one element is plain, so that one rank alone can print it."""
    tensors: list[Tensor] = []
    map_tensors(lambda tensor: tensors.append(tensor) or tensor, returned)  # type: ignore[func-returns-value]
    small = {id(each): full(each) for each in tensors if isinstance(each, ShardedTensor) and each.numel() == 1}
    return map_tensors(lambda tensor: small.get(id(tensor), tensor), returned) if small else returned
