"""`ShardedTensor`: a tensor in pieces that behaves as the whole tensor does."""

from apir.runtime.tensor.convert import from_local, full, local
from apir.runtime.tensor.parameters import gather_model, place_parameters
from apir.runtime.tensor.sharded import ShardedTensor, pieces_in, type_of, version_of, wrap

__all__ = [
    "ShardedTensor",
    "from_local",
    "full",
    "gather_model",
    "local",
    "pieces_in",
    "place_parameters",
    "type_of",
    "version_of",
    "wrap",
]
