"""Settings files, in JSON or YAML."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from apir.errors import Error

MAX_BYTES = 2**20


def read_document(path: Path) -> dict[str, Any]:
    yaml = _yaml_for(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise Error(f"{path} is larger than the limit of {MAX_BYTES} bytes")
    unreadable = (ValueError, RecursionError, yaml.YAMLError) if yaml else (ValueError, RecursionError)
    table = partial(without_repeats, str(path))
    try:
        # Both readers tell the encoding from the bytes.
        document = _load_yaml(yaml, data, str(path)) if yaml else json.loads(data, object_pairs_hook=table)
    except unreadable as error:
        raise Error(f"cannot read {path}: {error}") from None
    if not isinstance(document, dict):
        raise Error(
            f"{path} must hold names with values, not {'nothing' if document is None else 'a list or one value'}"
        )
    return document


def write_document(path: Path, document: dict[str, Any]) -> None:
    yaml = _yaml_for(path)
    text = yaml.safe_dump(document, sort_keys=False) if yaml else json.dumps(document, indent=2) + "\n"
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def without_repeats(what: str, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """The readers of JSON and YAML would keep the last of two equal keys in silence."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise Error(f"{what} names {key!r} twice")
        table[key] = value
    return table


def _load_yaml(yaml: ModuleType, data: bytes, what: str) -> Any:
    def mapping(loader: Any, node: Any, deep: bool = False) -> dict[Any, Any]:
        without_repeats(what, [(str(key.value), None) for key, _ in node.value])
        return yaml.SafeLoader.construct_mapping(loader, node, deep)

    return yaml.load(data, type("Loader", (yaml.SafeLoader,), {"construct_mapping": mapping}))


def _yaml_for(path: Path) -> ModuleType | None:
    if path.suffix.lower() == ".json":
        return None
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise Error(f"{path}: the name must end in .json, .yaml or .yml")
    try:
        import yaml
    except ImportError:
        raise Error(f"{path}: YAML needs the package pyyaml; install it, or use JSON") from None
    return yaml
