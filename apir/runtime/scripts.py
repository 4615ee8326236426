"""What one rank does in one run: its steps, each with its generated code and the messages to see to first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from apir.codegen.expressions import describe
from apir.codegen.python import generate, python_name
from apir.comm import Steps
from apir.dialect.pipe import Receive
from apir.ir.binding import bind
from apir.ir.graph import Function
from apir.ir.size_table import SizeTable
from apir.ir.sizes import Values
from apir.schedule.steps import Part, Row, Step, part_of


class Message(NamedTuple):
    needed_in: Step
    position: int
    """Among that step's receives."""
    arguments: tuple[tuple[int, ...], torch.dtype, int, str]
    """Those of `Rank.start_recv`."""


@dataclass
class Line:
    step: Step
    code: Callable[..., Steps[None]] | None
    settles: Sequence[Step]
    posts: list[Message] = field(default_factory=list)
    ends_microbatch: bool = False
    ends_part: bool = False


class Script:
    """The code is compiled once. Symbolic sizes are its constants, so new values only run its definitions again."""

    def __init__(
        self, functions: Sequence[Function], rows: Sequence[Row], stage: int, name: str, table: SizeTable | None
    ) -> None:
        self._code, self._table = compile(generate(functions), name, "exec"), table
        by_step = {
            Step(part_of(each.attrs, stage), index): each for each in functions for index in each.attrs["microbatches"]
        }
        self._names = {step: python_name(function) for step, function in by_step.items()}
        self._blank = _lines_without_code(by_step, rows, stage)
        self._last: tuple[Values, list[Line]] | None = None

    def lines(self, sizes: Values) -> list[Line]:
        # Another thread may replace it at any time.
        if (last := self._last) is None or last[0] != sizes:
            last = self._last = sizes, self._lines_for(sizes)
        return last[1]

    def _lines_for(self, sizes: Values) -> list[Line]:
        table, numbers = self._table, {line.step.microbatch for line in self._blank}
        values = {number: table.with_pieces(sizes, number) if table else {} for number in numbers}
        namespaces: dict[tuple[int, ...], dict[str, Any]] = {}

        def code_for(step: Step) -> Any:
            own = values[step.microbatch]
            if (pieces := tuple(own[symbol] for symbol in table.pieces) if table else ()) not in namespaces:
                namespaces[pieces] = {"sizes": {symbol.name: value for symbol, value in own.items()}}
                exec(self._code, namespaces[pieces])
            return namespaces[pieces][self._names[step]]

        return [
            replace(
                line,
                code=code_for(line.step) if line.step in self._names else None,
                posts=[m._replace(arguments=bind(m.arguments, values[m.needed_in.microbatch])) for m in line.posts],
            )
            for line in self._blank
        ]


def _lines_without_code(by_step: dict[Step, Function], rows: Sequence[Row], stage: int) -> list[Line]:
    row = rows[stage]
    lines = {step: Line(step, None, row.settles.get(step, ())) for step in row.steps}
    backward = (line for step, line in lines.items() if step.part.phase in ("backward", "backward_weights"))
    for line in {line.step.microbatch: line for line in backward}.values():
        line.ends_microbatch = True
    for line in {step.part: line for step, line in lines.items()}.values():
        line.ends_part = True
    _post_receives(by_step, lines, rows)
    return list(lines.values())


def _post_receives(by_step: dict[Step, Function], lines: dict[Step, Line], rows: Sequence[Row]) -> None:
    """Receives match sends in order, so a step begins its own and all that their senders send before them."""
    receives = {each: [op for op in each.ops if isinstance(op.definition, Receive)] for each in set(by_step.values())}
    by_source: dict[int, list[tuple[Step, int, Message]]] = {}
    for step, function in by_step.items():
        for position, op in enumerate(receives[function]):
            source, held = op.attrs["source"], op.result.type
            sent_in = Step(Part(source, step.part.phase, op.attrs.get("sent_in", source)), step.microbatch)
            message = Message(step, position, (held.shape, held.dtype, source, describe(op)))
            by_source.setdefault(source, []).append((sent_in, op.attrs.get("order", position), message))
    steps = list(lines)
    turn = {step: index for index, step in enumerate(steps)}
    for source, messages in by_source.items():
        senders_turn = {step: index for index, step in enumerate(rows[source].steps)}
        earliest, posts = len(steps), []
        for _, _, message in sorted(messages, key=lambda each: (senders_turn[each[0]], each[1]), reverse=True):
            earliest = min(earliest, turn[message.needed_in])
            posts.append((earliest, message))
        for index, message in reversed(posts):
            lines[steps[index]].posts.append(message)
