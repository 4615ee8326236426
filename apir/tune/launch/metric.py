"""The section `metric` of a config: what a trial measures."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from apir.errors import Error
from apir.formats import values
from apir.tune.launch.text import text

KEYS = ("pattern", "direction", "name", "warmup", "steps", "memory_pattern", "memory_unit")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")


@dataclass(frozen=True)
class Metric:
    pattern: str | None
    """Without one, apir times the steps inside the job."""
    warmup: int
    steps: int | None
    """After so many measured steps the trial is stopped."""
    memory_pattern: str | None
    memory_unit: int

    def of(self, found: Sequence[str]) -> float:
        """From what the pattern found in each step."""
        if len(found) <= self.warmup:
            matches = f"matched {len(found)} times, and warmup is {self.warmup}" if found else "matched nothing"
            raise Error(f"metric.pattern {matches}")
        return statistics.median([read_number(each, "metric.pattern") for each in found[self.warmup :][: self.steps]])


def read_number(found: str, key: str) -> float:
    """A full stop or comma at the end belongs to the sentence."""
    found = found.strip().rstrip(".,")
    if (number := values.number(found.replace(",", "") if _GROUPED.fullmatch(found) else found)) is None:
        raise Error(f"{key} found {found[:40]!r}, which is no finite number")
    return number


def read_metric(section: dict[str, Any]) -> Metric:
    pattern, memory_pattern = (_pattern(name, section.get(name)) for name in ("pattern", "memory_pattern"))
    if pattern and "direction" not in section:
        raise Error("metric.pattern needs metric.direction: max for a rate, or min for a time")
    if memory_pattern and "memory_unit" not in section:
        raise Error("metric.memory_pattern needs metric.memory_unit, such as MiB or GB")
    steps = values.count("metric.steps", section["steps"]) if "steps" in section else None if pattern else 5
    unit = values.BYTES[values.choice("metric.memory_unit", section.get("memory_unit", "b"), values.BYTES)]
    return Metric(pattern, values.count("metric.warmup", section.get("warmup", 2), 0), steps, memory_pattern, unit)


def _pattern(name: str, given: Any) -> str | None:
    if given is None:
        return None
    try:
        groups = re.compile(pattern := text(f"metric.{name}", given)).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise Error(f"metric.{name} is no regular expression: {error}") from None
    if groups != 1:
        values.refuse(f"metric.{name}", given, "one group around the number, as in 'speed: ([0-9.]+)'; (?:...) is none")
    return pattern
