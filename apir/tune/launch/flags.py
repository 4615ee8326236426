"""Settings as arguments of the job's command."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from apir.errors import Error
from apir.tune.launch.text import arguments, text
from apir.tune.search import values

Flag = str | Sequence[str] | Mapping[str, Sequence[str]]
"""A flag, arguments with `{}` for the value, or the arguments for each value."""


def read_flag(key: str, given: Any, choices: Sequence[Any]) -> Flag:
    """`choices` are the values that the setting takes."""
    if isinstance(given, dict):
        table = {}
        for value in choices:
            if not (found := [name for name in given if _names(name, value)]):
                raise Error(f"{key} has no arguments for the value {values.text_of(value)}; give [] for none")
            listed = given[found[0]]
            table[values.text_of(value)] = arguments(f"{key}.{found[0]}", listed)
        return table
    if isinstance(given, list):
        if not any("{}" in each for each in arguments(key, given)):
            values.refuse(key, given, 'an argument with "{}" where the value goes')
        return arguments(key, given)
    if not (flag := text(key, given)) or len(flag.split()) > 1:
        values.refuse(key, given, 'one flag, such as --tp or "--tp={}", or a list of arguments')
    return (flag,) if "{}" in flag else flag


def arguments_for(flag: Flag, value: Any) -> list[str]:
    if isinstance(flag, Mapping):
        return list(flag[values.text_of(value)])
    if not isinstance(flag, str):
        return [each.replace("{}", values.text_of(value)) for each in flag]
    if isinstance(value, bool):
        return [flag] * value
    return [flag + values.text_of(value)] if flag.endswith("=") else [flag, values.text_of(value)]


def _names(name: Any, value: Any) -> bool:
    if value is None:
        return values.word(name) in values.NOTHING
    if isinstance(value, bool):
        return values.TRUTHS.get(values.word(name)) is value
    if isinstance(value, str):
        return values.word(name) == values.word(value)
    return bool(values.number(name) == value)
