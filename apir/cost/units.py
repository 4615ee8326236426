"""Quantities as people read them."""

from collections.abc import Sequence


def seconds_text(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s")) if seconds else "0"


def bytes_text(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def rate_text(rate: float, unit: str) -> str:
    return _scaled(rate, 1000, [prefix + unit for prefix in ("", "k", "M", "G", "T", "P")])


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    place = 0
    while value >= 999.5 and place + 1 < len(units):
        value, place = value / step, place + 1
    return f"{value:.3g} {units[place]}" if value < 999.5 else f"{value:,.0f} {units[place]}"
