"""`ShardedTensor`: a tensor in shards that behaves as the full tensor does."""

from apir.tensor.convert import full, local
from apir.tensor.parameters import gather_model, place_parameters
from apir.tensor.sharded import ShardedTensor, shards_in, type_of, version_of, wrap

__all__ = [
    "ShardedTensor",
    "full",
    "gather_model",
    "local",
    "place_parameters",
    "shards_in",
    "type_of",
    "version_of",
    "wrap",
]
