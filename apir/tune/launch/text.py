"""The parts of a config that go to a command line or the environment, where a value must stay as typed."""

from __future__ import annotations

import re
from typing import Any

from apir.errors import Error
from apir.formats import values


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
