"""Values for a model that is never whole: initialized or loaded straight into its pieces."""

from apir.weights.filling import awaits_values, fill_at_placement, submit
from apir.weights.initializing import Initialization
from apir.weights.loading import Mismatch, plan_load
from apir.weights.parking import parking_types

__all__ = ["Initialization", "Mismatch", "awaits_values", "fill_at_placement", "parking_types", "plan_load", "submit"]
