"""Giving a model its values shard by shard: initialization, and the deferred filling of models on the meta device."""

from apir.materialize.filling import awaits_values, fill_at_placement, parking_types, submit
from apir.materialize.initialization import Initialization

__all__ = ["Initialization", "awaits_values", "fill_at_placement", "parking_types", "submit"]
