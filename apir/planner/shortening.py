"""A function with one of each run of repeated layers, in forward and in backward. It is for costs, not for running."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Hashable

from apir.analysis.dependence import args_with
from apir.analysis.repeats import find_runs
from apir.ir.builder import Rebuild
from apir.ir.definition import attrs_key
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Role
from apir.passes.lowering.prune import prune

_TAGGED = "<tag>"


def with_loss_gradient_only(function: Function) -> Function:
    """As in a training step: where there is a loss, the other outputs get no gradient."""
    tangents = args_with(function, Role.TANGENT)
    present = {index for index, arg in enumerate(tangents) if arg.type.numel == 1}
    if len(present) in (0, len(tangents)):
        return function
    for index, arg in enumerate(tangents):
        arg.attrs["tangents"] = (index,)
    pruned = prune(function, present)
    for arg in (*tangents, *args_with(pruned, Role.TANGENT)):
        del arg.attrs["tangents"]
    return pruned


def forward_positions(ops: list[Op]) -> list[int]:
    """For each op, the number among the forward ops of itself, or of the one that it is the backward of."""
    origins = list(itertools.accumulate((op.location.origin or 0 for op in ops if not op.is_backward), max))
    numbers = itertools.count()
    return [
        min(bisect.bisect_left(origins, op.location.origin or 0), len(origins) - 1) if op.is_backward else next(numbers)
        for op in ops
    ]


def tags_of(ops: list[Op]) -> list[int]:
    """An op that a pass made with no location of the short function's goes with the one before it."""
    found = (op.location.line if op.location.file == _TAGGED else None for op in ops)
    return list(itertools.accumulate(found, lambda last, tag: last if tag is None else tag, initial=0))[1:]


class Shortened:
    """The line in each op's location is its *tag*, and every op that a pass makes of it inherits that."""

    def __init__(self, function: Function) -> None:
        self._old, self._ops = function, function.ops
        self._firsts: dict[Op, Op] = {}
        """For each op that is left out, the one that stands for it."""
        self._lasts: dict[Op, Op] = {}
        """For each op that stands for others, the last of them."""
        self._runs: dict[Op, Op] = {}
        self._find_repeats()
        if (short := self._build()) is None:
            self._firsts.clear()
            short = self._build()
        assert short is not None
        self.function = short

    def first(self, op: Op) -> Op:
        return self._firsts.get(op, op)

    def tag(self, op: Op) -> int:
        return self._tags[self.first(op)]

    def _find_repeats(self) -> None:
        numbers: dict[Hashable, int] = {}
        kinds = {op: numbers.setdefault(_kind(op), len(numbers)) for op in self._ops}
        forward = [op for op in self._ops if not op.is_backward]
        behind: dict[int, list[Op]] = {}
        for op, position in zip(self._ops, forward_positions(self._ops)):
            behind.setdefault(position, []).append(op)
        for run in find_runs(kinds[op] for op in forward):
            blocks = [sorted((op for i in block for op in behind[i]), key=lambda op: op.order) for block in run.blocks]
            for _, alike in itertools.groupby(blocks, lambda block: [kinds[op] for op in block]):
                first, *rest = alike
                for block in rest:
                    self._firsts.update(zip(block, first))
                    self._lasts.update(zip(first, block))
                self._runs.update(dict.fromkeys(first, first[0]))

    def _build(self) -> Function | None:
        """None if layers that look alike are wired so that one cannot stand for all."""
        kept = [op for op in self._ops if op not in self._firsts]
        self._tags = {op: tag for tag, op in enumerate(kept)}
        self.tag_count = len(kept)
        rebuild = Rebuild(self._old)
        builder, values = rebuild.builder, rebuild.values
        for tag, op in enumerate(kept):
            operands = [self._operand(op, slot) for slot in range(len(op.operands))]
            if not all(operand in values for operand in operands):
                return None
            builder.like(op).location = dataclasses.replace(op.location, file=_TAGGED, line=tag)
            made = builder.create(op.definition, [values[operand] for operand in operands], op.attrs)
            values.update(zip(op.results, made.results))
        for result, attrs in zip(self._old.results, self._old.result_attrs):
            if attrs.get("role") != Role.GRADIENT or rebuild.new.args[attrs["of"]].uses:
                rebuild.new.add_result(values[self._kept(result)], attrs)
        return rebuild.new

    def _operand(self, op: Op, slot: int) -> Value:
        """What the first layer takes from the second, it now takes from where the last one did."""
        value = op.operands[slot]
        if value.producer in self._firsts and self._runs[self._firsts[value.producer]] is self._runs.get(op):
            value = self._lasts[op].operands[slot]
        return self._kept(value)

    def _kept(self, value: Value) -> Value:
        producer = value.producer
        return value if producer is None else self.first(producer).results[producer.results.index(value)]


def _kind(op: Op) -> Hashable:
    """Each random op has a number of its own."""
    attrs = attrs_key({name: value for name, value in op.attrs.items() if name != "draw"})
    return op.definition, attrs, op.operand_types, op.is_backward, tuple(x.producer is None for x in op.operands)
