"""The whole weights that ZeRO stages 1 and 2 keep from one call to the next."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from apir.comm import World
from apir.comm.rank import Kept
from apir.tensor import ShardedTensor
from apir.tensor.torch_internals import write_count


def kept_copies(world: World, parameters: Mapping[int, Tensor], what: str) -> dict[int, dict[int, Kept]]:
    """For each rank and parameter, what is left from earlier calls. What this call gathers is added to it."""
    copies, stale = {}, []
    for number, parameter in parameters.items():
        if isinstance(parameter, ShardedTensor) and (base := parameter._shards.base) is parameter._shards:
            # The pieces count the writes through `apir.local`.
            version = base.version + sum(map(write_count, base.distinct))
            if base.kept is None or base.kept[0] != version or base.source is not None:
                base.kept = version, {rank: {} for rank in world.ranks}
                stale.append(number)
            copies[number] = base.kept[1]
    if parameters:
        # A rank that alone had changed a weight would wait for a gather that the others skip.
        world.meet(f"gathering the weights for {what}", f"changed: {stale}")
    return {rank: {number: each[rank] for number, each in copies.items()} for rank in world.ranks}
