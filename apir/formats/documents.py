"""The one reader of the files that people type, in JSON or YAML.

YAML's own types mislead: `1e3` is text, `010` is 8, `1.10` is 1.1 and `no` is False. So numbers come back as the text
that was typed, and whoever knows what a key means reads its value, with `apir.formats.values`.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from apir.errors import Error
from apir.formats import values

MAX_BYTES = 2**20
_TAG = "tag:yaml.org,2002:"


def read_document(path: Path, typed: bool = False) -> dict[str, Any]:
    """With `typed`, numbers and truths have their types: for values that are only handed on."""
    yaml, data = yaml_for(path), read_bytes(path)
    unreadable = (ValueError, RecursionError, yaml.YAMLError) if yaml else (ValueError, RecursionError)
    number: Any = None if typed else str
    try:
        # Both readers tell the encoding from the bytes.
        if yaml:
            root = compose(data, str(path), _loader(typed))
            document = root and _loader(typed)("").construct_document(root)
        else:
            table = partial(without_repeats, str(path))
            document = json.loads(
                data, object_pairs_hook=table, parse_int=number, parse_float=number, parse_constant=number
            )
    except unreadable as error:
        advice = "\nA name that starts with * needs quotes." * ("alias" in str(error))
        raise Error(f"cannot read {path}: {error}{advice}") from None
    if not isinstance(document, dict):
        raise Error(
            f"{path} must hold names with values, not {'nothing' if document is None else 'a list or one value'}"
        )
    return document


def write_document(path: Path, document: dict[str, Any]) -> None:
    yaml = yaml_for(path)
    write_atomically(path, yaml.safe_dump(document, sort_keys=False) if yaml else json.dumps(document, indent=2) + "\n")


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """A file keeps its old contents until all of the new ones are written."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}") if target.name else target
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_text(text, "utf-8", "backslashreplace")
            return
        try:
            draft.write_text(text, "utf-8", "backslashreplace")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise Error(f"{path} is larger than the limit of {MAX_BYTES} bytes")
    return data


def without_repeats(what: str, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """The readers of JSON and YAML would keep the last of two equal keys in silence."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise Error(f"{what} names {key!r} twice")
        table[key] = value
    return table


def compose(data: bytes, what: str, loader: Any, allows_repeats: bool = False) -> Any:
    """YAML's tree of nodes. A few nested aliases can stand for gigabytes, so the limit is on what they spell out."""
    import yaml

    sizes: dict[Any, int] = {}

    def size(node: Any) -> int:
        if node not in sizes:
            sizes[node] = MAX_BYTES + 1  # For an alias inside its own anchor.
            if node.id == "mapping":
                if not allows_repeats:
                    without_repeats(what, [(key.value, None) for key, _ in node.value if key.id == "scalar"])
                sizes[node] = sum(size(key) + size(value) for key, value in node.value) + 1
            else:
                sizes[node] = (len(node.value) if node.id == "scalar" else sum(map(size, node.value))) + 1
        if sizes[node] > MAX_BYTES:
            where = f"{what}, line {node.start_mark.line + 1}"
            raise Error(f"{where}: with its aliases spelled out, it is larger than the limit of {MAX_BYTES} bytes")
        return sizes[node]

    if (root := yaml.compose(data, loader)) is not None:
        size(root)
    return root


def yaml_for(path: Path) -> ModuleType | None:
    if path.suffix.lower() == ".json":
        return None
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise Error(f"{path}: the name must end in .json, .yaml or .yml")
    try:
        import yaml
    except ImportError:
        raise Error(f"{path}: YAML needs the package pyyaml; install it, or use JSON") from None
    return yaml


@cache
def _loader(typed: bool) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def scalar(loader: Loader, node: Any) -> Any:
        text = loader.construct_scalar(node)
        if typed and node.tag == _TAG + "bool":
            return values.loose(text)
        return found if typed and (found := values.exact_number(text)) is not None else text

    Loader.add_implicit_resolver(_TAG + "float", re.compile(f"(?i){values.NUMBER}$"), None)
    for kind in ("int", "float", "bool", "timestamp"):
        Loader.add_constructor(_TAG + kind, scalar)
    return Loader
