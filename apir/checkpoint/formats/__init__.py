"""The formats on disk, one to a file. Each has a subclass of `Reader`.

`apir.save` and `apir.load` use `native`. For a new format of weights, add its reader here and to `open_weights`.
"""

from pathlib import Path

from apir.checkpoint.formats.huggingface import HuggingFaceReader, main_file
from apir.checkpoint.formats.safetensors import SafetensorsReader
from apir.checkpoint.reader import Reader


def open_weights(path: Path) -> Reader:
    """The reader for a path that `apir.load_weights` was given."""
    if path.is_dir():
        path = main_file(path)
    return HuggingFaceReader(path) if path.suffix == ".json" else SafetensorsReader(path)
