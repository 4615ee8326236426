"""Finding the tensors behind a path: a file, an index of shards, or a Hugging Face folder with either."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath

from apir.errors import Error
from apir.weights.header import MAX_JSON_BYTES, File, Stored, parse_object, read_header

_IN_ORDER_OF_PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
)


def stored_tensors(path: Path) -> dict[str, Stored]:
    if path.is_dir():
        path = _main_file(path)
    return _read_index(path) if path.suffix == ".json" else read_header(path)


def is_declared_quantized(path: Path) -> bool:
    """One shard may hold weights whose scales are in another."""
    try:
        file = File.at((path if path.is_dir() else path.parent) / "config.json")
        with file.open() as stream:
            return bool(parse_object(stream.read(min(file.size, MAX_JSON_BYTES)), "it").get("quantization_config"))
    except Error:
        return False


def _main_file(folder: Path) -> Path:
    for pattern in _IN_ORDER_OF_PREFERENCE:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            raise Error(
                f"{folder} has both {found[0].name} and {found[1].name}; name one file, or add the "
                "model.safetensors.index.json that lists the shards"
            )
        if found:
            return found[0]
    raise Error(f"{folder} has no .safetensors file; weights in other formats must be converted first")


def _read_index(path: Path) -> dict[str, Stored]:
    file = File.at(path)
    if file.size > MAX_JSON_BYTES:
        raise Error(f"the index {path} has {file.size} bytes, and the limit is {MAX_JSON_BYTES}")
    with file.open() as stream:
        shard_of = parse_object(stream.read(), f"the index {path}").get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise Error(f'{path} is not an index of shards: it needs a "weight_map" from tensor names to file names')
    shards = dict.fromkeys(shard_of.values())
    for shard in shards:
        # By name alone, because Hugging Face's cache is made of links that lead out of the folder.
        # Windows's rules know both kinds of slash.
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
            raise Error(f"the index {path} points outside its folder, to {shard!r}")
    headers = {shard: read_header(path.parent / shard) for shard in shards}
    for name, shard in shard_of.items():
        if name not in headers[shard]:
            raise Error(f"the index {path} says that {name!r} is in {shard}, but it is not")
    return {name: headers[shard][name] for name, shard in shard_of.items()}
