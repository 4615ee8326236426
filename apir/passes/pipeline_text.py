"""Pipelines as mlir-opt writes them: `canonicalize,plan-axes{microbatches=4}`.

Spaces separate options, and commas the items of a list. A value may be quoted; one of any other type is JSON.
"""

from __future__ import annotations

import contextlib
import difflib
import inspect
import json
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any

from apir.errors import Error
from apir.ir.pass_manager import Pass, PassGroup, flatten
from apir.passes.registry import KnownPasses, builtin_names

_QUOTED = r""""[^"]*"|'[^']*'"""
_PASS = re.compile(rf"""\s*([\w.-]+)\s*(?:\{{((?:{_QUOTED}|[^{{}}"'])*+)\}})?\s*(?:,|\Z)""")
_OPTION = re.compile(rf"""[\s,]*([\w-]+)(?:=({_QUOTED}|(?:(?!,[\w-]+=)[^\s"'])*))?(?=[\s,]|\Z)""")
_BOOLS = {"true": True, "1": True, "false": False, "0": False}


def read_pipeline(text: str, known: KnownPasses) -> list[Pass]:
    text = re.sub(r"(?s)^builtin\.module\((.*)\)$", r"\1", text.strip())
    entries = _scan(_PASS, text, "write a pipeline like canonicalize,plan-axes{microbatches=4}")
    return [_instantiate(pass_called(name, known), options or "") for name, options in entries]


def pass_called(name: str, known: KnownPasses) -> type[Pass] | PassGroup:
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
        raise Error(f"there is no pass {name!r}; {advice}")
    return known[name]


def write_pipeline(passes: Iterable[Pass]) -> str:
    """Options that have their defaults are left out. A group that has been edited is written as its members."""
    return ",".join(filter(None, map(_write_pass, passes)))


def _write_pass(a_pass: Pass) -> str:
    if not isinstance(a_pass, PassGroup):
        defaults = options_of(type(a_pass))
        return _with_options(a_pass.name, {name: getattr(a_pass, name, defaults[name]) for name in defaults}, defaults)
    members, builtin = write_pipeline(a_pass.members), builtin_names().get(a_pass.name)
    if not isinstance(builtin, PassGroup) or a_pass.options.keys() != builtin.options.keys():
        return members
    is_edited = members != write_pipeline(builtin.with_options(**a_pass.options).members)
    return members if is_edited else _with_options(a_pass.name, a_pass.options, builtin.options)


def _with_options(name: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    options = [f"{option}={write_value(value)}" for option, value in values.items() if value != defaults[option]]
    return f"{name}{{{' '.join(options)}}}" if options else name


def options_of(kind: type[Pass] | PassGroup) -> dict[str, Any]:
    """The arguments of a pass's constructor with their defaults, `...` where there is none."""
    if isinstance(kind, PassGroup):
        return kind.options
    parameters = inspect.signature(kind).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return {each.name: ... if each.default is each.empty else each.default for each in named}


def write_value(value: Any) -> str:
    if isinstance(value, tuple | list) and all(isinstance(item, str | int | float) for item in value):
        text = ",".join(map(str, value))
    elif isinstance(value, tuple | list | dict):
        text = json.dumps(value)
    else:
        text = str(value).lower() if isinstance(value, bool | None) else str(value)
    return text if re.fullmatch(r"""[^\s{}"'=]+""", text) else f'"{text}"' if "'" in text else f"'{text}'"


def _scan(pattern: re.Pattern[str], text: str, advice: str) -> Iterable[tuple[Any, ...]]:
    position = 0
    while text[position:].strip():
        if not (found := pattern.match(text, position)):
            raise Error(f"cannot read {text[position:].strip()!r}; {advice}")
        position = found.end()
        yield found.groups()


def _instantiate(kind: type[Pass] | PassGroup, text: str) -> Pass:
    defaults, hints, given = options_of(kind), _hints(kind), {}
    for key, written in _scan(_OPTION, text, f"write the options of {kind.name} like name=value other=1,2"):
        if (name := key.replace("-", "_")) not in defaults:
            raise Error(f"{kind.name} has no option {key!r}; it has {', '.join(defaults) or 'none'}")
        value = "true" if written is None else written[1:-1] if re.fullmatch(_QUOTED, written) else written
        hint = hints.get(name, type(defaults[name]))
        try:
            given[name] = _read_value(value, hint)
        except (ValueError, KeyError, RecursionError):
            wanted = hint.__name__ if isinstance(hint, type) else hint
            raise Error(f"the option {key} of {kind.name} takes {wanted}, not {value!r}") from None
    if missing := [name for name, default in defaults.items() if default is ... and name not in given]:
        raise Error(f"{kind.name} needs its option {missing[0]}: write {kind.name}{{{missing[0]}=...}}")
    return kind.with_options(**given) if isinstance(kind, PassGroup) else kind(**given)


def _hints(kind: type[Pass] | PassGroup) -> dict[str, Any]:
    if isinstance(kind, PassGroup):
        return {name: hint for each in flatten([kind]) for name, hint in _hints(type(each)).items()}
    try:
        return typing.get_type_hints(kind if "__dataclass_fields__" in vars(kind) else kind.__init__)
    except NameError:  # The annotations name something local; the defaults' types serve instead.
        return {}


def _read_value(text: str, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        if NoneType in arguments and text.lower() == "none":
            return None
        *others, last = (each for each in arguments if each is not NoneType)
        for each in others:
            with contextlib.suppress(ValueError, KeyError):
                return _read_value(text, each)
        return _read_value(text, last)
    if origin is typing.Literal:
        return {write_value(choice): choice for choice in arguments}[text]
    if origin is bool:
        return _BOOLS[text.lower()]
    if origin in (int, float, str):
        return origin(text)
    if origin in (tuple, list, Sequence) and not text.startswith("["):
        items = [_read_value(item, arguments[0] if arguments else Any) for item in text.split(",") if item]
        return items if origin is list else tuple(items)
    try:
        return _frozen(json.loads(text))
    except ValueError:
        if origin in (tuple, list, Sequence, dict, Mapping):
            raise
        return text


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
