"""Values for a model that is never whole: initialized or loaded straight into its pieces."""

from apir.runtime.weights.filling import awaits_values, fill_at_placement, submit
from apir.runtime.weights.initializing import Initialization
from apir.runtime.weights.loading import Mismatch, plan_load
from apir.runtime.weights.parking import parking_types

__all__ = ["Initialization", "Mismatch", "awaits_values", "fill_at_placement", "parking_types", "plan_load", "submit"]
