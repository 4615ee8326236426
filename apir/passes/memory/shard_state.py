from apir.ir.module import Module  # MOVED
from apir.passes.memory.gather_parameters import GatherParameters
from apir.passes.memory.rematerialize_weights import RematerializeWeights


class ShardState(GatherParameters):
    """Store parameters as shards."""

    name = "shard-state"

    def run(self, module: Module) -> None:
        RematerializeWeights(self.zero_stage).run(module)
        super().run(module)
