"""The parts of a config that go to a command line or the environment, where a value must stay as typed."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from apir.errors import Error
from apir.runtime.documents import read_document
from apir.tune.search import values

_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$")


def read_twice(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """With text for all numbers, since YAML takes `010` for 8 and `no` for False; and with values of their types."""
    typed = read_document(path)
    if path.suffix.lower() == ".json":
        return json.loads(path.read_bytes(), parse_int=str, parse_float=str, parse_constant=str), typed
    import yaml

    class AsText(yaml.SafeLoader):
        pass

    class Typed(yaml.SafeLoader):
        pass

    for kind in ("int", "float", "bool", "timestamp"):
        AsText.add_constructor(f"tag:yaml.org,2002:{kind}", lambda loader, node: node.value)
    # PyYAML takes 1e3 for text, and JSON for a number.
    Typed.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, None)
    Typed.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
    return yaml.load(path.read_bytes(), AsText), yaml.load(path.read_bytes(), Typed)


def text(key: str, value: Any) -> str:
    if not isinstance(value, str | bool) or "\0" in str(value):
        values.refuse(
            key, value, "text" + (", in quotes if it has braces or brackets" * isinstance(value, dict | list))
        )
    return values.text_of(value)


def arguments(key: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | None):
        values.refuse(key, value, 'a list of arguments, such as [train.py, --steps, "10"]; no shell reads it')
    return tuple(text(f"{key}[{index}]", each) for index, each in enumerate(value or ()))


def variables(key: str, value: Any) -> dict[str, str]:
    table = values.table(key, value)
    for name in (name for name in table if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)):
        raise Error(f"{key} has {name!r:.80}, which is no name of an environment variable")
    return {name: text(f"{key}.{name}", each) for name, each in table.items()}
