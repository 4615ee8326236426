"""The page's tables. Numbered siblings that are alike share a row, so a deep model reads like one layer."""

from __future__ import annotations

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from apir.analysis.dependence import role_of
from apir.cost.ops import shard_of
from apir.cost.step.records import Communication, Estimate
from apir.cost.units import bytes_text, seconds_text
from apir.dialect.experts import computes
from apir.ir.graph import Function, Location, Value
from apir.ir.interface import Role
from apir.ir.mesh import MICROBATCH_AXIS, Mesh
from apir.ir.module import Module
from apir.ir.traits import Trait
from apir.ir.types import TensorType
from apir.report.markup import Markup, bar, joined, table, tag

COLOURS = 6
LONGEST_LINE = 200
SHOWN_AT_FIRST = 12


def axis_chip(text: str, axis: str, mesh: Mesh) -> Markup:
    """Each axis has one colour throughout the page."""
    colour = f"axis{list(mesh).index(axis) % COLOURS}" if axis in mesh else "time"
    return tag("b", text, class_=f"chip {colour}")


def layouts(module: Module) -> Markup:
    groups: dict[tuple[str, TensorType], list[Value]] = defaultdict(list)
    for role in (Role.INPUT, Role.PARAMETER):
        for arg in (arg for arg in module.entry.args if role_of(arg) == role):
            groups[unnumbered(_name(arg)), arg.type.on(None)].append(arg)
    every = range(module.stage_count)
    loads = {key: _fullest(args, every) for key, args in groups.items()}
    rows = []
    for key, args in groups.items():
        owner, _, name = merged([_name(arg) for arg in args]).rpartition(".")
        owner, name = ("input", _name(args[0])) if role_of(args[0]) == Role.INPUT else (owner or "the model", name)
        shard = " \N{MULTIPLICATION SIGN} ".join(map(str, shard_of(key[1]).shape)) or "1"
        stages = _runs({stage for arg in args for stage in arg.type.stages or every})
        load = bar(bytes_text(loads[key]), loads[key] / (max(loads.values()) or 1), "layer0")
        where = [stages] if len(every) > 1 else []
        rows.append([tag("code", owner), tag("code", name), _type(key[1], module.mesh), shard, *where, len(args), load])
    header = ["module", "tensor", "layout", "shard", *["stages"] * (len(every) > 1), "count", "on one rank"]
    return table(header, rows, numeric=("count", "on one rank"))


def stages(estimate: Estimate, functions: Sequence[Function]) -> Markup:
    spans = defaultdict(list)
    for function in (each for each in functions if each.attrs["phase"] == "forward"):
        number = function.attrs.get("stage", dict(function.attrs.get("at", ())).get("pp", 0))
        if names := [op.location.module or "the model" for op in function.ops if computes(op, Trait.CONTRACTION)]:
            spans[number].append(" \N{RIGHTWARDS ARROW} ".join(dict.fromkeys((names[0], names[-1]))))
    rows = []
    for number, stage in enumerate(estimate.stages):
        times = [seconds_text(each) for each in (stage.compute, stage.exposed, stage.idle)]
        peak = bar(bytes_text(stage.peak_memory), stage.peak_memory / (estimate.peak_memory or 1), "layer3")
        runs = [tag("div", tag("code", each)) for each in dict.fromkeys(spans[number])]
        rows.append([number, runs, *times, bytes_text(stage.traffic), peak])
    header = ("stage", "first and last matmul", "computing", "communicating", "idle", "sent", "peak memory")
    return table(header, rows, numeric=header[2:])


def collectives(estimate: Estimate, mesh: Mesh) -> Markup:
    """A row's figures are those of the stage on which it takes longest."""
    groups: dict[tuple[object, ...], list[Communication]] = defaultdict(list)
    for each in estimate.collectives:
        place = each.location.file, each.location.line, unnumbered(each.location.module)
        groups[each.name, each.over.partition(" ")[0], each.direction, place].append(each)
    if not groups:
        return tag("p", "There are no collectives.")
    ranked = sorted(((_slowest_stage(group), group) for group in groups.values()), key=lambda pair: -_time(pair[0]))
    rows = []
    for own, group in ranked:
        axis = own[0].over.partition(" ")[0]
        network = tag("small", " network") if any(each.crosses_nodes for each in own) else None
        rows.append(
            [
                joined([tag("code", own[0].name), tag("div", tag("small", own[0].direction))]),
                joined([axis_chip(axis, axis, mesh), network]),
                f"{sum(each.calls for each in own):,}",
                bytes_text(sum(each.calls * each.nbytes for each in own)),
                bar(seconds_text(_time(own)), _time(own) / (_time(ranked[0][0]) or 1), "blocking"),
                seconds_text(sum(each.exposed for each in own)),
                _source(own[0].location, merged([each.location.module for each in group])),
            ]
        )
    header = ("collective", "over", "calls", "sent", "time", "not hidden", "caused by")
    rest = seconds_text(sum(_time(own) for own, _ in ranked[SHOWN_AT_FIRST:]))
    summary = tag("summary", f"{len(rows) - SHOWN_AT_FIRST} more, which take {rest} together")
    more = tag("details", summary, table(header, rows[SHOWN_AT_FIRST:], numeric=header[2:6]))
    return joined([table(header, rows[:SHOWN_AT_FIRST], numeric=header[2:6]), more if rows[SHOWN_AT_FIRST:] else None])


def unnumbered(name: str) -> str:
    return re.sub(r"\b\d+\b", "#", name, count=1)


def merged(names: Sequence[str]) -> str:
    """`h.0.mlp`, `h.1.mlp` and `h.2.mlp` as `h.{0-2}.mlp`."""
    numbers = sorted({int(found[0]) for name in names if (found := re.search(r"\b\d+\b", name))})
    if len(numbers) < 2:
        return names[0]
    is_run = numbers[-1] - numbers[0] == len(numbers) - 1
    listed = f"{numbers[0]}-{numbers[-1]}" if is_run else ",".join(map(str, numbers))
    return re.sub(r"\b\d+\b", f"{{{listed}}}", names[0], count=1)


def _time(group: Iterable[Communication]) -> float:
    return sum(each.calls * each.duration for each in group)


def _slowest_stage(group: Sequence[Communication]) -> list[Communication]:
    by_stage = defaultdict(list)
    for each in group:
        by_stage[each.stage].append(each)
    return max(by_stage.values(), key=_time)


def _source(location: Location, module: str) -> Markup:
    place = f"{os.path.basename(location.file)}:{location.line}" if location.file else "an unknown line"
    text = linecache.getline(location.file, location.line).strip()[:LONGEST_LINE]
    code = tag("code", text, class_="source", title=text) if text else None
    return joined([tag("div", place, " ", tag("small", module)), code])


def _name(arg: Value) -> str:
    return arg.attrs.get("name") or arg.name or ""


def _fullest(args: Sequence[Value], every: range) -> int:
    return shard_of(args[0].type).nbytes * max(sum(n in (arg.type.stages or every) for arg in args) for n in every)


def _type(held: TensorType, mesh: Mesh) -> Markup:
    known = {*mesh, MICROBATCH_AXIS}
    parts = re.split(r"(?<=[@(,])(\w+)", str(held))
    return tag("code", [axis_chip(p, p, mesh) if i % 2 and p in known else p for i, p in enumerate(parts)])


def _runs(numbers: set[int]) -> str:
    """`0-3, 7`"""
    firsts, lasts = (sorted(each for each in numbers if each + step not in numbers) for step in (-1, 1))
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))
