from apir.passes.memory.checkpoint_activations import LEVELS as LEVELS  # MOVED
