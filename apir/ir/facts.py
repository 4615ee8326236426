"""What the built-in passes guarantee, in the order in which they do."""

from apir.ir.verifier import LAYOUTS_MATCH

CANONICAL = "canonical"
AXES_PLANNED = "axes-planned"
STAGES_ASSIGNED = "stages-assigned"
COLLECTIVES_EXPLICIT = "collectives-explicit"
GRADIENTS_SYNCED = "gradients-synced"
PIPELINE_SPLIT = "pipeline-split"
LOWERED = "lowered"

__all__ = [
    "AXES_PLANNED", "CANONICAL", "COLLECTIVES_EXPLICIT", "GRADIENTS_SYNCED", "LAYOUTS_MATCH", "LOWERED",
    "PIPELINE_SPLIT", "STAGES_ASSIGNED",
]  # fmt: skip
