"""The parts of a config that go to a command line or the environment, where a value must stay as typed."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from apir.errors import Error
from apir.tune.search import values


def read_as_typed(path: Path) -> dict[str, Any]:
    """One that `read_document` has accepted, with text for numbers. YAML takes `010` for 8, and `no` for False."""
    if path.suffix.lower() == ".json":
        return dict(json.loads(path.read_bytes(), parse_int=str, parse_float=str, parse_constant=str))
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    for kind in ("int", "float", "bool", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", lambda loader, node: node.value)
    return dict(yaml.load(path.read_bytes(), Loader))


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
