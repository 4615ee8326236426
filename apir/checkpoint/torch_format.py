"""An index in the form that `torch.distributed.checkpoint` reads.

Its own `save` and `load` are not used: they have no checksums, overwrite files in place, unpickle whatever they find,
and talk over the user's process group, which a background thread must leave alone.
"""

from __future__ import annotations

import importlib
import pickle
from types import ModuleType
from typing import Any

from torch import Size

from apir.checkpoint.index import Index
from apir.checkpoint.torch_internals import storage_info

_FORMAT_VERSION = "1.0.0"


def import_format() -> ModuleType:
    """It is slow to import, and a background thread cannot import it once the interpreter has begun to exit."""
    return importlib.import_module("torch.distributed.checkpoint.metadata")


def pickled_metadata(index: Index) -> bytes:
    dcp = import_format()
    items: dict[str, Any] = {}
    places = {}
    for key in index.paths:
        if key in index.values:
            items[key] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(key)] = index.values[key]
            continue
        tensor = index.tensors[key]
        chunks = [dcp.ChunkStorageMetadata(Size(chunk.offsets), Size(chunk.sizes)) for chunk in tensor.chunks]
        items[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), Size(tensor.shape), chunks)
        places |= {dcp.MetadataIndex(key, chunk.offsets): chunk.blob for chunk in tensor.chunks}
    storage = {item: storage_info(blob.file, blob.start, blob.length) for item, blob in places.items()}
    return pickle.dumps(dcp.Metadata(items, index.paths, storage, dcp.StorageMeta(), _FORMAT_VERSION))
