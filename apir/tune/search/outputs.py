"""The files that a search rewrites after each trial: history.csv, best.json, and report.html, which has no script."""

from __future__ import annotations

import csv
import io
import json
from collections import Counter
from pathlib import Path
from typing import Any

from apir.cost.units import bytes_text
from apir.errors import Error
from apir.formats.documents import write_atomically
from apir.formats.values import text_of
from apir.report.charts import level_line, round_ticks
from apir.report.markup import Markup, card, document, joined, legend, section, table, tag
from apir.tune.search.records import Record, SearchResult, metric_text, outcome_text, prediction_text

VERSION = 1
HISTORY, REPORT, BEST, STATE = "history.csv", "report.html", "best.json", "state.json"
_BEFORE = ("trial", "status", "metric", "peak_memory")
_AFTER = ("rule", "reason", "seconds", "predicted_step_time", "predicted_memory", "best", "version")
MAX_ROWS = 500
_KINDS = {
    "best": "the best",
    "ok": "ran",
    "out_of_memory": "out of memory",
    "crashed": "crashed",
    "timed_out": "timed out",
}
_STYLE = """
.best { --colour: #14866d; } .ok { --colour: #2f6fd0; } .out_of_memory { --colour: #cf5420; }
.crashed { --colour: #bb3b82; } .timed_out { --colour: #e5a92e; }
.dot { position: absolute; width: 12px; height: 12px; margin: -6px; border-radius: 50%; background: var(--colour); }
.dot.best { z-index: 1; outline: 2px solid var(--colour); outline-offset: 2px; }
.edge { position: absolute; top: 0; bottom: 0; padding-left: 4px; border-left: 1px dashed; color: var(--bad); }
.memory { margin: 20px 0 0 72px; } td:last-child { white-space: normal; overflow-wrap: anywhere; }
"""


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


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror or error}") from None
    return folder


def write_outputs(result: SearchResult, folder: Path) -> None:
    try:
        if result.best is None:
            (folder / BEST).unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
    write_atomically(make_folder(folder) / HISTORY, _history_csv(result))
    write_atomically(folder / REPORT, _report_html(result))
    if best := result.best:
        figures = {"trial": best.number, "metric": best.metric, "peak_memory": best.peak_memory}
        document = {"version": VERSION, "settings": best.candidate.settings, **figures}
        write_atomically(folder / BEST, json.dumps(document, indent=2) + "\n")


def _history_csv(result: SearchResult) -> str:
    """A row for each candidate: those tried in their order, then those not tried, then those pruned."""
    names = list(dict.fromkeys(name for record in result.records for name in record.candidate.settings))
    columns = [f"own.{name}" if name in (*_BEFORE, *_AFTER) else name for name in names]
    rows: list[list[Any]] = [[*_BEFORE, *columns, *_AFTER]]
    best = result.best
    for record in result.records:
        outcome, prediction, settings = record.outcome, record.prediction, record.candidate.settings
        chosen = [settings.get(name, "") for name in names]
        rows.append([
            record.number, record.status, record.metric, _rounded(record.peak_memory),
            *(text_of(value) if isinstance(value, bool | None) else value for value in chosen),
            record.rule, outcome.detail if outcome else record.reason, outcome and round(outcome.seconds, 3),
            prediction.step_time, _rounded(prediction.peak_memory), text_of(record is best), VERSION,
        ])  # fmt: skip
    text = io.StringIO()
    csv.writer(text).writerows([_escape_formula(cell) for cell in row] for row in rows)
    return text.getvalue()


def _rounded(size: float | None) -> int | None:
    return None if size is None else round(size)


def _escape_formula(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def _report_html(result: SearchResult) -> str:
    best, objective = result.best, result.objective
    counts = Counter(record.status for record in result.records)
    goal = "the fastest" if objective.goal == "speed" else f"the leanest of the {objective.fastest} fastest"
    better = f"{'lower' if objective.direction == 'min' else 'higher'} is better"
    limit = f"of {bytes_text(result.limits.memory)}" if result.limits.memory else "on the fullest device"
    cards = [
        card(objective.name, metric_text(best.metric or 0, objective) if best else "none", better, best is None),
        card("peak memory", bytes_text(best.peak_memory) if best and best.peak_memory else "unknown", limit),
        card("trials", str(len(result.tried)), f"{len(result.tried) - counts['ok']} failed"),
        card("candidates", str(len(result.records)), f"{counts['pruned']} pruned, {counts['not_tried']} not tried"),
    ]
    body = [
        tag("h1", "Search"),
        tag("p", tag("code", str(best.candidate)) if best else "No trial has succeeded.", class_="chosen"),
        tag("p", f"The best is {goal}. {(result.ending or 'the search is not finished').capitalize()}.", class_="note"),
        tag("div", cards, class_="cards"),
    ]
    if result.tried:
        note = "Point at a dot for its settings. Failed trials lie on the axis."
        body.append(section("by-trial", f"{objective.name} by trial", note, _plot(result, by_memory=False)))
        if any(each.peak_memory for each in result.tried):
            body.append(section("by-memory", f"{objective.name} by peak memory", note, _plot(result, by_memory=True)))
        body.append(section("trials", "Trials", "The fastest first.", _trials_table(result)))
    for name, heading, records in (("waiting", "Not tried", result.waiting), ("pruned", "Pruned", result.pruned)):
        rows = [[tag("code", str(r.candidate)), prediction_text(r), r.rule, r.reason] for r in records[:MAX_ROWS]]
        note = f"The first {MAX_ROWS} of {len(records)}; history.csv has all." * (len(records) > MAX_ROWS)
        header = ("settings", "predicted", "rule", "reason")[: 4 if name == "pruned" else 2]
        body += [section(name, heading, note, table(header, rows))] if rows else []
    return document(f"Search: {best.candidate}" if best else "Search", body, style=_STYLE)


def _trials_table(result: SearchResult) -> Markup:
    rows, objective, best = [], result.objective, result.best
    for each in result.standings:
        kind = "best" if each is best else each.status
        metric = "" if each.metric is None else metric_text(each.metric, objective)
        memory = bytes_text(each.peak_memory) if each.peak_memory else ""
        status = joined([tag("span", _KINDS[kind], class_=f"chip {kind}"), " ", each.outcome and each.outcome.detail])
        rows.append([each.number, tag("code", str(each.candidate)), metric, memory, prediction_text(each), status])
    header = ("trial", "settings", objective.name, "peak memory", "predicted", "status")
    return table(header, rows, numeric=header[2:5])


def _plot(result: SearchResult, by_memory: bool) -> Markup:
    def place(record: Record) -> float:
        return (record.peak_memory if by_memory else record.number) or 0

    records, objective, best = [each for each in result.tried if place(each)], result.objective, result.best
    limit = result.limits.memory if by_memory else None
    metrics = [0.0, *(each.metric or 0 for each in records)]
    low, right = min(metrics), 1.08 * max(limit or 0, *map(place, records))
    height = 1.1 * (max(metrics) - low) or 1.0
    marks = [level_line(y / height, metric_text(low + y, objective), "grid") for y in round_ticks(height, 4)]
    marks += [tag("div", "limit", class_="edge", style=f"left:{limit / right:.2%}")] if limit else []
    kinds = set()
    for each in records:
        kinds.add(kind := "best" if each is best else each.status)
        title = f"trial {each.number}: {each.candidate}\n{each.outcome and outcome_text(each.outcome, objective)}"
        up = 0 if each.metric is None else (each.metric - low) / height
        style = f"left:{place(each) / right:.2%};bottom:{up:.2%}"
        marks.append(tag("i", class_=f"dot {kind}", style=style, title=title))
    unit = max(1024**power for power in range(5) if power == 0 or (by_memory and 4 * 1024**power <= right))
    ticks = [x * unit for x in round_ticks(right / unit, 6) if x * unit < 0.96 * right and (by_memory or x % 1 == 0)]
    labels = [tag("span", bytes_text(x) if by_memory else f"{x:.0f}", style=f"left:{x / right:.2%}") for x in ticks]
    chart = tag("div", tag("div", marks, class_="plot"), tag("div", labels, class_="axis"), class_="memory")
    return joined([legend((kind, text) for kind, text in _KINDS.items() if kind in kinds), chart])
