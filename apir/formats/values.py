"""Settings as people type them. Each reader takes the key that an error should name."""

from __future__ import annotations

import difflib
import math
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from apir.errors import Error

MAX_COUNT = 2**31
NUMBER = r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_RATE = re.compile(rf"({NUMBER}) *(?:([kmgtp])(i?) *)?(b|flops?)?(?:/s)?", re.IGNORECASE)
TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
NOTHING = ("none", "null", "off", "no", "false")
_SECONDS = {"": 1, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def refuse(key: str, value: Any, advice: str) -> NoReturn:
    raise Error(f"{key} is {'empty' if value is None else reprlib.repr(value)}; give {advice}")


def word(value: Any) -> str:
    """For comparing with a keyword, whatever its case."""
    return str(value).strip().lower() if isinstance(value, str | int | float | None) else ""


def number(value: Any) -> float | None:
    if isinstance(value, bool) or not re.fullmatch(NUMBER, word(value)):
        return None
    return found if math.isfinite(found := float(word(value))) else None


def exact_number(text: str) -> int | float | None:
    """Long whole numbers keep every digit."""
    if re.fullmatch(r"[-+]?[0-9_]{1,100}", found := word(text)) and number(found) is not None:
        return int(found)
    if re.fullmatch(r"0x[0-9a-f]{1,100}", found):
        return int(found, 16)
    if re.fullmatch(r"[-+]?(\.?inf|infinity|\.?nan)", found):
        return float(found.replace(".", ""))
    return number(found)


def loose(value: Any) -> Any:
    """What a text stands for, if that is a number, a truth or None. Whoever takes the value checks it."""
    if isinstance(value, Mapping):
        return {name: loose(each) for name, each in value.items()}
    if not isinstance(value, str):
        return value
    if (found := exact_number(value)) is not None:
        return int(found) if abs(found) < 2**53 and found == int(found) else found
    return None if word(value) in ("none", "null") else TRUTHS.get(word(value), value)


def check_version(given: Any, wanted: int, what: str = "it") -> None:
    """Refuse a stored format of another version. `given` is a number or its text, and `what` names what holds it."""
    if number(given) != wanted:
        raise Error(f"{what} has version {loose(given)!r:.40}, and this release of apir reads version {wanted}")


def count(key: str, value: Any, least: int = 1, most: int = MAX_COUNT) -> int:
    found = number(value)
    if found is None or not found.is_integer() or not least <= found <= most:
        refuse(key, value, "a whole number " + (f"from {least} to {most}" if most < MAX_COUNT else f"from {least} up"))
    return int(found)


def truth(key: str, value: Any) -> bool:
    if word(value) not in TRUTHS:
        refuse(key, value, "true or false")
    return TRUTHS[word(value)]


def seconds(key: str, value: Any) -> float:
    plurals = {f"{name}s": size for name, size in _SECONDS.items() if len(name) > 1}
    units = {**_SECONDS, **plurals, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
    return _quantity(key, value, units, "seconds, or a time such as 90s, 10min or 2h")


def size(key: str, value: Any) -> int:
    return round(_quantity(key, value, BYTES | {"": 1}, "bytes, or a size such as 500MiB or 80GB"))


def amount(key: str, value: Any) -> float:
    """Of bytes or FLOP, as such or per second."""
    found = _RATE.fullmatch(str(value).strip())
    if found is None:
        refuse(key, value, "a figure such as 80GB, 80GiB, 300GB/s, 400T or 3e11")
    if found[4] == "b" and (found[2] or "k").isupper():
        refuse(key, value, "bytes, as in 50GB/s; that looks like bits")
    return float(found[1]) * (1024 if found[3] else 1000) ** " kmgtp".index((found[2] or " ").lower())


def choice(key: str, value: Any, choices: Collection[str]) -> str:
    if (found := word(value).replace("-", "_")) not in choices:
        close = difflib.get_close_matches(found, choices, 1)
        refuse(key, value, f"one of {', '.join(choices)}" + (f" (did you mean {close[0]}?)" if close else ""))
    return found


def table(key: str, value: Any, known: Collection[str] | None = None, advice: str = "") -> dict[str, Any]:
    """Names with values. A section that was left empty has none."""
    if not isinstance(value, Mapping | None):
        refuse(key, value, "names with values")
    for name in value or ():
        full = f"{key}.{name}" if key else str(name)
        if known is not None and name not in known:
            close = difflib.get_close_matches(word(name), known, 1) or [
                each for each in known if each in re.split("[-_]", word(name))
            ]
            hint = f"did you mean {close[0]}?" if close else advice or f"choose from {', '.join(known)}"
            raise Error(f"there is no key {full[:80]!r}; {hint}")
        if not isinstance(name, str):
            raise Error(f"the key {full[:80]} is not text; put it in quotes")
    return dict(value or {})


def plain_values(key: str, values: Collection[Any]) -> list[Any]:
    """Values of the user's own. Numbers are whole if all are, so that `1e3` is 1000."""
    for value in (found := list(values)):
        if not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
            refuse(key, value, "text, a number, true, false or null")
    if not any(isinstance(each, float) for each in found):
        return found
    kind = int if all(each.is_integer() and abs(each) < 2**53 for each in found if isinstance(each, float)) else float
    return [kind(each) if type(each) in (int, float) else each for each in found]


def text_of(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _quantity(key: str, value: Any, units: Mapping[str, float], advice: str) -> float:
    found = re.fullmatch(rf"({NUMBER})\s*([a-zµ]*)", word(value))
    if not found or found[2] not in units or not 0 < float(found[1]) * units[found[2]] < math.inf:
        refuse(key, value, advice)
    return float(found[1]) * units[found[2]]
