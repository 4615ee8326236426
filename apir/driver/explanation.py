"""The plan of a call, as tables and as a page."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from operator import add
from typing import NoReturn

from apir.analysis.gradients import training_tangents
from apir.analysis.microbatches import is_per_microbatch
from apir.analysis.routes import shard_bytes
from apir.cost.cluster import Cluster, cluster_at_hand
from apir.cost.collectives import display_name
from apir.cost.ops import relative_cost
from apir.cost.step.records import Estimate
from apir.dialect.collectives import Start
from apir.dialect.experts import computes
from apir.dialect.pipe import Send
from apir.dialect.tiles import Tiles
from apir.driver.compiled import CompiledForward, LastCall
from apir.driver.program import Program
from apir.errors import Error
from apir.ir.graph import Function, Op
from apir.ir.mesh import MICROBATCH_AXIS, Mesh
from apir.ir.traits import Trait
from apir.ir.types import TensorType
from apir.passes.lowering.prune_backward import pruned
from apir.planner.exact import estimate
from apir.report import savings
from apir.report.page import Report
from apir.report.tables import merged, unnumbered
from apir.schedule.schedule import Schedule
from apir.schedule.steps import REPEATED


def explanation_of(forward: CompiledForward) -> Explanation | FallbackExplanation:
    if forward.last is not None:
        program, ran_backward_inside, sizes = forward.last
        title = type(forward.model).__name__
        return Explanation(program.for_reading(sizes), ran_backward_inside, forward.cluster, title)
    if not forward.outcomes:
        raise Error("the model compiles at its first call, so there is no plan to explain until then")
    return FallbackExplanation(forward.mesh, dict(forward.placing.placed), dict(forward.outcomes))


class Explanation:
    """`str()` gives the layouts, the stages, the schedule that ran, what saves memory, and the collectives."""

    def __init__(
        self, program: Program, ran_backward_inside: bool, cluster: Cluster | None = None, title: str = ""
    ) -> None:
        self._program, self._module, self._ran_backward_inside = program, program.module, ran_backward_inside
        self._cluster, self._title = cluster, title

    def estimate(self, cluster: Cluster | None = None) -> Estimate:
        """The predicted `step_time`, `peak_memory` and `traffic`, by default on devices like this process's."""
        functions, cluster = self._program.stage_functions, self._machines(cluster)
        return estimate(self._module, cluster, functions, backward_inside=self._ran_backward_inside)

    def save(self, path: str | os.PathLike[str], cluster: Cluster | None = None) -> None:
        """Write the report, as one .html file. It does not communicate."""
        self._report(cluster).save(path)

    def save_trace(self, path: str | os.PathLike[str], cluster: Cluster | None = None) -> None:
        """Write the predicted timeline as a Chrome trace."""
        self._report(cluster).save_trace(path)

    def _report(self, cluster: Cluster | None) -> Report:
        functions, inside = self._program.stage_functions, self._ran_backward_inside
        cluster = self._machines(cluster)
        found = estimate(self._module, cluster, functions, backward_inside=inside, detail=True)
        return Report(self._module, cluster, found, self._title, functions=functions, backward_inside=inside)

    def _machines(self, cluster: Cluster | None) -> Cluster:
        mesh = self._module.mesh
        if cluster is None:
            return self._cluster or cluster_at_hand(mesh.size, self._program.executable.device)
        if isinstance(cluster, Cluster) and cluster.devices < mesh.size:
            raise Error(f"{mesh!r} needs {mesh.size} devices; the cluster has {cluster.devices}")
        return cluster

    def __str__(self) -> str:
        parts = [f"mesh {self._module.mesh}", _table(("parameter", "layout"), self._layouts())]
        if self._module.stage_count > 1:
            parts.append(_table(("stage", "from", "to", "forward work"), self._stages()))
        if self._module.stage_count > 1 or self._module.microbatches > 1:
            parts.append(self._schedule())
        if (advice := self._program.advice) is not None:
            parts.append(f"autotune {'has chosen' if advice.is_final else 'is trying'} {advice.setting}")
        if chosen := ", ".join(f"{name}={value!r}" for name, value in self._program.savings.items()):
            parts.append(f"to fit in memory: {chosen}")
        if saved := savings.savings(self._program.stage_functions):
            parts.append(_table(savings.HEADER, saved))
        rows = self._collectives()
        header = ("collective", "over", "pass", "calls", "bytes per rank", "caused by")
        return "\n\n".join([*parts, _table(header, rows) if rows else "no collectives"])

    __repr__ = __str__

    def _layouts(self) -> list[tuple[str, str]]:
        args = (self._module.entry.args[index] for index in self._program.parameters)
        return _by_name({arg.attrs["name"]: str(arg.type) for arg in args})

    def _stages(self) -> list[tuple[str, ...]]:
        placement = self._program.executable.schedule.placement
        forward: dict[int, list[Op]] = {stage: [] for stage in range(len(placement))}
        for function in self._program.stage_functions:
            if function.attrs["phase"] == "forward":
                forward[function.attrs.get("virtual", function.attrs["stage"])] += function.ops
        works = {stage: sum(map(relative_cost, ops)) for stage, ops in forward.items()}
        rows: list[tuple[str, ...]] = []
        for stage, ops in forward.items():
            names = [op.location.module or "the model" for op in ops if computes(op, Trait.CONTRACTION)] or ["-"]
            label = str(stage) if len(placement) == self._module.stage_count else f"{stage} on {placement[stage]}"
            rows.append((label, names[0], names[-1], f"{works[stage] / max(sum(works.values()), 1):.0%}"))
        return rows

    def _schedule(self) -> str:
        executable, count = self._program.executable, self._module.microbatches
        name, schedule = executable.run_attrs.get("name"), executable.schedule
        if not self._ran_backward_inside:
            name, schedule = "gpipe", Schedule(tuple(map(add, schedule.only("F"), schedule.only("BW"))))
        if not self._program.gradients:
            name, schedule = "forward only", Schedule(schedule.only("F"))
        lines = [f"  stage {stage}: {' '.join(row)}" for stage, row in enumerate(schedule.text())]
        return "\n".join([f"schedule {name}, {count} micro-batch{'es' * (count > 1)}", *lines])

    def _collectives(self) -> list[tuple[str, ...]]:
        groups: dict[tuple[str, ...], list[tuple[int, int, str]]] = {}
        for function, op in self._communicating_ops():
            direction, is_bucket = function.attrs["phase"].partition("_")[0], isinstance(op.definition, Start)
            repeats = not is_bucket or op.attrs.get("repeat") or is_per_microbatch(op.results[0].type)
            calls = self._module.microbatches if repeats and function.attrs["phase"] in REPEATED else 1
            calls *= _trips(op)
            size = max(sum(shard_bytes(value.type) for value in values) for values in (op.operands, op.results))
            over = f"pp {function.attrs['stage']}->{op.attrs['to']}" if "to" in op.attrs else op.attrs["axis"].name
            line = str(op.location).removesuffix(f" ({op.location.module})")
            key = (display_name(op), over, direction, line, unnumbered(op.location.module))
            groups.setdefault(key, []).append((calls, calls * size, op.location.module))
        rows: list[tuple[str, ...]] = []
        for (name, over, direction, line, _), entries in groups.items():
            calls_of_each, sizes, modules = zip(*entries)
            cause = f"{line} ({merged(modules)})" if modules[0] else line
            rows.append((name, over, direction, str(sum(calls_of_each)), f"{sum(sizes):,}", cause))
        return rows

    def _communicating_ops(self) -> Iterator[tuple[Function, Op]]:
        """Where there is a loss, backward is shown for that alone."""
        present = training_tangents(self._module)
        for function in self._program.stage_functions:
            for op in pruned(function, present).walk_all():
                if isinstance(op.definition, Send):
                    yield function, op
                elif op.has_trait(Trait.COLLECTIVE):
                    is_repeat = op.attrs.get("stages", [function.attrs["stage"]])[0] != function.attrs["stage"]
                    if op.attrs["axis"].name != MICROBATCH_AXIS and not is_repeat:
                        yield function, op


class FallbackExplanation:
    """`str()` gives each graph break with its line, the submodules that ran as programs, and the layouts."""

    def __init__(self, mesh: Mesh, layouts: Mapping[str, TensorType], outcomes: Mapping[str, LastCall | str]) -> None:
        self.mesh, self.layouts, self.reason = mesh, layouts, outcomes[""]
        self._outcomes = outcomes

    def __str__(self) -> str:
        parts = [f"mesh {self.mesh}", f"The call ran in eager fallback, because apir {self.reason}"]
        if breaks := {path: each for path, each in self._outcomes.items() if path and isinstance(each, str)}:
            parts.append(_table(("also ran as Python", "because apir"), _by_name(breaks)))
        numbers: dict[Program, int] = {}
        programs = {
            path: str(numbers.setdefault(each.program, len(numbers) + 1))
            for path, each in self._outcomes.items()
            if isinstance(each, LastCall)
        }
        if programs:
            parts.append(_table(("compiled", "program"), _by_name(programs)))
        layouts = {name: str(held) for name, held in self.layouts.items()}
        return "\n\n".join([*parts, _table(("parameter", "layout"), _by_name(layouts))])

    __repr__ = __str__

    def save(self, *_: object, **__: object) -> NoReturn:
        raise Error(
            f"there is no program to predict or report on: the call ran in eager fallback, because apir {self.reason}"
        )

    estimate = save_trace = save


def _by_name(texts: Mapping[str, str]) -> list[tuple[str, str]]:
    """Numbered siblings with one text share a row."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in texts.items():
        groups.setdefault((unnumbered(name), text), []).append(name)
    return [(merged(names), text) for (_, text), names in groups.items()]


def _trips(op: Op) -> int:
    """Of the loops over tiles around it."""
    loop = None if op.function is None else op.function.owner
    return 1 if loop is None else _trips(loop) * (loop.attrs["axis"].size if isinstance(loop.definition, Tiles) else 1)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in lines)
