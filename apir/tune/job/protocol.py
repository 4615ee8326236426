"""Between a launcher and its job: an order goes in by an environment variable, and files come back in a folder."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from apir.errors import Error
from apir.ir.mesh import SETTINGS_VARIABLE as VARIABLE
from apir.runtime.settings import VERSION, Order, Settings

__all__ = ["VARIABLE", "Order", "Settings"]

OK, OUT_OF_MEMORY, INVALID, SHORT = "ok", "out_of_memory", "invalid", "short"
_PRECEDENCE = (OUT_OF_MEMORY, INVALID, SHORT, OK)
_SURVEY = "survey.json"
Folder = str | os.PathLike[str]


class Result(NamedTuple):
    status: str
    """`invalid`: apir refused the settings. `short`: no step has been timed."""
    step_time: float | None = None
    """The median, in seconds."""
    rows: int | None = None
    """Of one step's whole batch."""
    peak_memory: int | None = None
    steps: int = 0
    message: str = ""


class Prediction(NamedTuple):
    step_time: float | None = None
    peak_memory: int | None = None
    microbatches: int | None = None
    invalid: str | None = None
    """Why it cannot run, or need not."""
    same_as: int | None = None
    """The number of another candidate that compiles to the same program."""


class Facts(NamedTuple):
    rows: int
    """Of the first call's whole batch."""
    layers: int | None
    """The most stages that the model can be cut into; None if it cannot be captured."""
    memory: int
    """Bytes for each rank."""


def write_result(folder: Folder, rank: int, result: Result) -> None:
    _write(Path(folder, f"rank-{rank}.json"), result._asdict())


def read_result(folder: Folder) -> Result | None:
    """The worst of the ranks that have written there, or None if none has."""
    results = [Result(**_read(path)) for path in sorted(Path(folder).glob("rank-*.json"))]
    if not results:
        return None
    worst = min(results, key=lambda each: _PRECEDENCE.index(each.status))
    return worst._replace(
        step_time=_largest(each.step_time for each in results),
        peak_memory=_largest(each.peak_memory for each in results),
    )


def write_survey(folder: Folder, facts: Facts, predictions: Sequence[Prediction] | None) -> None:
    listed = None if predictions is None else [each._asdict() for each in predictions]
    _write(Path(folder, _SURVEY), {"facts": facts._asdict(), "predictions": listed})


def read_predictions(folder: Folder) -> list[Prediction] | None:
    listed = _read(path)["predictions"] if (path := Path(folder, _SURVEY)).exists() else None
    return None if listed is None else [Prediction(**each) for each in listed]


def read_facts(folder: Folder) -> Facts | None:
    return Facts(**_read(path)["facts"]) if (path := Path(folder, _SURVEY)).exists() else None


def _largest(values: Iterable[Any]) -> Any:
    return max((value for value in values if value is not None), default=None)


def _write(path: Path, document: dict[str, Any]) -> None:
    """A job may be killed at any moment, and must leave no half of a file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"version": VERSION, **document}), encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _read(path: Path) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(path.read_bytes())
    if (version := document.pop("version")) != VERSION:
        raise Error(f"{path} has version {version!r}; the job runs another release of apir than its launcher")
    return document
