"""The files that a search rewrites after each trial."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Any

from apir.errors import Error
from apir.formats.values import text_of
from apir.report.files import write_whole
from apir.tune.search.page import page_of
from apir.tune.search.result import Result

VERSION = 1
HISTORY, REPORT, BEST, STATE = "history.csv", "report.html", "best.json", "state.json"
_BEFORE = ("trial", "status", "metric", "peak_memory")
_AFTER = ("rule", "reason", "seconds", "predicted_step_time", "predicted_memory", "best", "version")


def check_replaceable(folder: Path) -> None:
    """For a search that keeps no state. It may replace the files of another like it, and no others."""
    if not (taken := [path for name in (STATE, HISTORY, REPORT, BEST, "best") if (path := folder / name).exists()]):
        return
    header = ",".join(_BEFORE).encode()
    if taken[0].name == HISTORY and taken[0].is_file():
        with taken[0].open("rb") as file:
            if file.read(len(header)) == header:
                return
    raise Error(f"{taken[0]} is not from engine.tune; give another output")


def write_outputs(result: Result, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if result.best is None:
            (folder / BEST).unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
    write_whole(folder / HISTORY, history_of(result))
    write_whole(folder / REPORT, page_of(result))
    if best := result.best:
        figures = {"trial": best.number, "metric": best.metric, "peak_memory": best.peak_memory}
        document = {"version": VERSION, "settings": best.candidate.settings, **figures}
        write_whole(folder / BEST, json.dumps(document, indent=2) + "\n")


def history_of(result: Result) -> str:
    """A row for each candidate: those tried in their order, then those not tried, then those pruned."""
    names = list(dict.fromkeys(name for record in result.records for name in record.candidate.settings))
    columns = [f"own.{name}" if name in (*_BEFORE, *_AFTER) else name for name in names]
    rows: list[list[Any]] = [[*_BEFORE, *columns, *_AFTER]]
    best = result.best
    for record in result.records:
        outcome, prediction, settings = record.outcome, record.prediction, record.candidate.settings
        chosen = [settings.get(name, "") for name in names]
        rows.append([
            record.number, record.status, record.metric, _whole(record.peak_memory),
            *(text_of(value) if isinstance(value, bool | None) else value for value in chosen),
            record.rule, outcome.detail if outcome else record.reason, outcome and round(outcome.seconds, 3),
            prediction.step_time, _whole(prediction.peak_memory), text_of(record is best), VERSION,
        ])  # fmt: skip
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def _whole(size: float | None) -> int | None:
    return None if size is None else round(size)


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if is_formula else cell
