"""The timeline and the memory chart. Positions are shares of the width, so that both fit any window."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from apir.cost.step.records import LEVEL_NAMES, Estimate, Levels, Span, StageEstimate
from apir.cost.units import bytes_text, seconds_text
from apir.report.markup import Markup, joined, legend, tag

MOST_BOXES = 6000
"""With more spans than this, transfers are drawn as one shape without labels."""
COLUMNS = 600
_STEPS = {
    "forward": "forward",
    "backward": "backward",
    "backward_weights": "weight gradients",
    "optimizer": "optimizer",
}
_TRANSFERS = {"blocking": "collective, waited for", "background": "transfer in the background"}
_LAYERS = ("weights", "optimizer state", "inputs", *LEVEL_NAMES)


def timeline(estimate: Estimate) -> Markup:
    total, count = estimate.step_time or 1.0, sum(len(stage.spans) for stage in estimate.stages)
    labels, rows, seen = [], [], set()
    for number, stage in enumerate(estimate.stages):
        by_lane: dict[str, list[Span]] = {"steps": [], "blocking": [], "background": []}
        for span in stage.spans:
            by_lane[_kind(span) if _kind(span) in _TRANSFERS else "steps"].append(span)
            seen.add(_kind(span))
        lanes = [tag("div", [_box(span, total, span.name) for span in by_lane.pop("steps")], class_="lane")]
        for kind, spans in by_lane.items():
            drawn = [_box(span, total, "") for span in spans] if count <= MOST_BOXES else _shape(spans, total, kind)
            lanes.append(tag("div", drawn, class_="lane thin"))
        labels.append(tag("div", f"stage {number}", class_="stage"))
        rows.append(tag("div", lanes, class_="stage"))
    zoom = tag("label", "zoom ", tag("input", type="range", id="zoom", min=0, max=6, step=0.5, value=0))
    meanings = legend((kind, meaning) for kind, meaning in (_STEPS | _TRANSFERS).items() if kind in seen)
    track = tag("div", tag("div", rows, _time_axis(total), id="track"), class_="scroll")
    chart = tag("div", tag("div", labels, class_="labels"), track, class_="timeline")
    return joined([tag("div", meanings, zoom, class_="controls"), chart])


def memory(estimate: Estimate, capacity: float) -> Markup:
    """A chart for each stage, on one scale. The fullest is shown first."""
    peak, stages = estimate.peak_memory, estimate.stages
    top = 1.12 * (max(peak, capacity) if capacity < 1.6 * peak else peak) or 1.0
    fullest = max(range(len(stages)), key=lambda number: stages[number].peak_memory)
    charts, used = [], set()
    for number, stage in enumerate(stages):
        columns = _columns(stage, estimate.step_time or 1.0)
        used |= {layer for layer in range(len(_LAYERS)) if max(column[layer] for column in columns) > top / 1000}
        marks = [level_line(stage.peak_memory / top, f"peak {bytes_text(stage.peak_memory)}", "peak")]
        marks += [level_line(capacity / top, f"device {bytes_text(capacity)}", "limit")] if capacity < top else []
        unit = 1024 ** int(math.log(max(top / 2, 1), 1024))
        grid = [level_line(each * unit / top, bytes_text(each * unit), "grid") for each in round_ticks(top / unit, 4)]
        plot = tag("div", grid, _areas(columns, top), marks, class_="plot")
        hidden = None if number == fullest else ""
        charts.append(tag("div", plot, _time_axis(estimate.step_time or 1.0), class_="memory", hidden=hidden))
    options = [tag("option", f"stage {n}", selected="" if n == fullest else None) for n in range(len(stages))]
    choice = tag("select", options, id="stage", aria_label="stage") if len(stages) > 1 else None
    meanings = legend((f"layer{layer}", _LAYERS[layer]) for layer in sorted(used))
    return joined([tag("div", meanings, choice, class_="controls"), charts])


def _kind(span: Span) -> str:
    return span.kind.replace("network", "background").removesuffix("_setup").removesuffix("_finish")


def _box(span: Span, total: float, text: str) -> Markup:
    where = f"\n{span.location}" if span.location else ""
    title = f"{span.name}: {seconds_text(span.end - span.start)}, from {seconds_text(span.start)}{where}"
    place = f"left:{span.start / total:.4%};width:{(span.end - span.start) / total:.4%}"
    return tag("div", tag("span", text) if text else None, class_=f"box {_kind(span)}", style=place, title=title)


def _shape(spans: Sequence[Span], total: float, kind: str) -> Markup:
    """Each of many narrow columns is as high as the share of it in which something travels."""
    count = 4 * COLUMNS
    busy = [0.0] * (count + 1)
    for span in spans:
        start, end = (min(each / total, 1.0) * count for each in (span.start, span.end))
        for column in range(int(start), int(end) + 1):
            busy[column] += min(end, column + 1) - max(start, column)
    heights = [round(9 * min(each, 1)) for each in busy]
    return _svg(tag("path", d=_outline([9 - each for each in heights], 9), class_=kind), count, 9)


def _columns(stage: StageEstimate, total: float) -> Sequence[tuple[int, ...]]:
    """For each column of the chart, the layers at its fullest moment."""
    by_column = itertools.groupby(stage.memory, lambda point: min(int(point[0] / total * COLUMNS), COLUMNS - 1))
    points = {column: [levels for _, levels in group] for column, group in by_column}
    columns = []
    latest: Levels = (0, 0, 0)
    for column in range(COLUMNS):
        found = points.get(column, [latest])
        columns.append((*stage.resting, *max(found, key=sum)))
        latest = found[-1]
    return columns


def _areas(columns: Sequence[tuple[int, ...]], top: float) -> Markup:
    """Stacked: the highest is drawn first, and the others over it."""
    shapes = []
    for layer in reversed(range(len(_LAYERS))):
        heights = [round(1000 * (1 - sum(column[: layer + 1]) / top)) for column in columns]
        shapes.append(tag("path", tag("title", _LAYERS[layer]), d=_outline(heights, 1000), class_=f"layer{layer}"))
    return _svg(shapes, COLUMNS, 1000)


def _outline(heights: Sequence[int], floor: int) -> str:
    runs = (f"V{height}h{len(list(run))}" for height, run in itertools.groupby(heights))
    return f"M0 {floor}{''.join(runs)}V{floor}z"


def _svg(shapes: object, width: int, height: int) -> Markup:
    return tag("svg", shapes, viewBox=f"0 0 {width} {height}", preserveAspectRatio="none")


def level_line(share: float, text: str, kind: str) -> Markup:
    return tag("div", tag("span", text), class_=f"line {kind}", style=f"bottom:{share:.2%}")


def _time_axis(total: float) -> Markup:
    ticks = [each for each in round_ticks(total, 8) if each < 0.96 * total]
    labels = [tag("span", seconds_text(each), style=f"left:{each / total:.3%}") for each in ticks]
    return tag("div", labels, class_="axis")


def round_ticks(top: float, about: int) -> list[float]:
    """Round numbers from 0."""
    power = 10 ** math.floor(math.log10(top / about))
    step = next(power * each for each in (1, 2, 5, 10) if top / (power * each) <= 1.5 * about)
    return [index * step for index in range(int(top / step) + 1)]
