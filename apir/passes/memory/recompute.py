from apir.ir.module import Module  # MOVED
from apir.passes.memory.checkpoint_activations import LEVELS as LEVELS  # MOVED
from apir.passes.memory.checkpoint_activations import CheckpointActivations
from apir.passes.memory.rematerialize_elementwise import RematerializeElementwise


class Recompute(CheckpointActivations):
    """Make backward compute activations again."""

    name = "recompute"

    def run(self, module: Module) -> None:
        super().run(module)
        RematerializeElementwise().run(module)
