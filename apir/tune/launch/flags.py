"""Settings as arguments of the job's command."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from apir.errors import Error
from apir.formats import values
from apir.tune.launch.text import arguments, text

Flag = str | Sequence[str] | Mapping[str, Sequence[str]]
"""A flag, arguments with `{}` for the value, or the arguments for each value."""
_Entry = TypeVar("_Entry")


def read_flag(key: str, given: Any, choices: Sequence[Any]) -> Flag:
    """`choices` are the values that the setting takes."""
    if isinstance(given, dict):
        return by_value(key, given, choices, arguments, "arguments", "[]")
    if isinstance(given, list):
        if not any("{}" in each for each in arguments(key, given)):
            values.refuse(key, given, 'an argument with "{}" where the value goes')
        return arguments(key, given)
    if not (flag := text(key, given)) or len(flag.split()) > 1:
        values.refuse(key, given, 'one flag, such as --tp or "--tp={}", or a list of arguments')
    return (flag,) if "{}" in flag else flag


def by_value(
    key: str, given: Mapping[Any, Any], choices: Sequence[Any], read: Callable[[str, Any], _Entry], what: str, none: str
) -> dict[str, _Entry]:
    """The entry for each of a setting's values, by its text."""
    table = {}
    for value in choices:
        if not (found := [name for name in given if name == value] or [name for name in given if _names(name, value)]):
            raise Error(f"{key} has no {what} for the value {values.text_of(value)}; give {none} for none")
        table[values.text_of(value)] = read(f"{key}.{found[0]}", given[found[0]])
    return table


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
