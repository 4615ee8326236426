"""The time, memory and traffic of a training step, read off the functions of each stage."""

from apir.cost.step.estimation import estimate
from apir.cost.step.records import Estimate

__all__ = ["Estimate", "estimate"]
