"""The time, memory and traffic of a training step, read off the functions of each stage.

The interpreter goes through each function with sizes in place of tensors, and leaves a log of events. The pipeline
simulator then runs those logs in the schedule's order.
"""

from apir.cost.step.records import Estimate
from apir.cost.step.simulation import estimate_step

__all__ = ["Estimate", "estimate_step"]
