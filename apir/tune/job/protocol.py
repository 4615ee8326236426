"""Between a launcher and its job: an order goes in by an environment variable, and files come back in a folder."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from apir.errors import Error
from apir.formats.documents import write_atomically
from apir.tune.job.settings import VERSION
from apir.tune.search.outputs import make_folder
from apir.tune.search.records import OK, OUT_OF_MEMORY, Prediction

INVALID, SHORT = "invalid", "short"
_PRECEDENCE = (OUT_OF_MEMORY, INVALID, SHORT, OK)
_SURVEY = "survey.json"
_Path = str | os.PathLike[str]


class Result(NamedTuple):
    status: str
    """`invalid`: apir refused the settings. `short`: no step has been timed."""
    step_time: float | None = None
    """The median, in seconds."""
    rows: int | None = None
    """One step's global batch size."""
    peak_memory: int | None = None
    steps: int = 0
    message: str = ""


class Survey(NamedTuple):
    rows: int
    """The first call's global batch size."""
    predictions: list[Prediction] | None
    """There are none for a call that runs in eager fallback."""


def write_result(folder: _Path, rank: int, result: Result) -> None:
    _write(Path(folder, f"rank-{rank}.json"), result._asdict())


def read_result(folder: _Path) -> Result | None:
    """The worst of the ranks that have written there, or None if none has."""
    results = [Result(**_read(path)) for path in sorted(Path(folder).glob("rank-*.json"))]
    if not results:
        return None
    worst = min(results, key=lambda each: _PRECEDENCE.index(each.status))
    return worst._replace(
        step_time=_largest(each.step_time for each in results),
        peak_memory=_largest(each.peak_memory for each in results),
        steps=min(each.steps for each in results),
    )


def write_survey(folder: _Path, survey: Survey) -> None:
    listed = None if survey.predictions is None else [dataclasses.asdict(each) for each in survey.predictions]
    _write(Path(folder, _SURVEY), {"rows": survey.rows, "predictions": listed})


def read_survey(folder: _Path) -> Survey | None:
    if not (path := Path(folder, _SURVEY)).exists():
        return None
    found = _read(path)
    return Survey(found["rows"], found["predictions"] and [Prediction(**each) for each in found["predictions"]])


def _largest(values: Iterable[Any]) -> Any:
    return max((value for value in values if value is not None), default=None)


def _write(path: Path, document: dict[str, Any]) -> None:
    make_folder(path.parent)
    write_atomically(path, json.dumps({"version": VERSION, **document}))


def _read(path: Path) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(path.read_bytes())
    if (version := document.pop("version")) != VERSION:
        raise Error(f"{path} has version {version!r}; the job runs another release of apir than its launcher")
    return document
