"""The whole function as a row of *segments*, between the places at which a stage may begin."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apir.analysis.dependence import args_with, from_weights_alone, learned, results_with
from apir.analysis.layers import attention_regions, layer_regions
from apir.dialect.aten import AtenOp
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Role
from apir.passes.pipelining.stage_cuts import candidate_cuts, crossing_bytes, named_cuts
from apir.planner.shortening import Shortened, forward_positions, with_loss_gradient_only

NARROWEST_PLACES = 48
"""Only this many places are tried for cuts, and all that are as narrow as one of them."""


class Replay(NamedTuple):
    """What a level of `recompute` does, as a flag for each op."""

    again: np.ndarray
    kept: np.ndarray
    """Its result is saved because another is computed again from it."""
    region: np.ndarray


class Outline:
    def __init__(self, function: Function) -> None:
        self.function = function = with_loss_gradient_only(function)
        self.short, self._ops = Shortened(function), function.ops
        self._activations = learned(function) - from_weights_alone(function)
        forward = [op for op in self._ops if not op.is_backward]
        is_active = [not self._activations.isdisjoint(op.results) for op in forward]
        self._active = list(itertools.compress(forward, is_active))
        self._places, self.names = _places(self._active)
        """For the start of each segment, the module that begins there, if one does."""
        self.size = len(self._places)
        # An op on weights or on the batch alone goes with the next op on activations.
        segments = np.searchsorted(self._places, np.cumsum([0, *is_active]), "right") - 1
        self.segments = segments[forward_positions(self._ops)] if forward else np.zeros(len(self._ops), int)
        self.tags = np.array([self.short.tag(op) for op in self._ops], int)
        self._segment = dict(zip(self._ops, self.segments.tolist()))
        self.last_readers = np.array([self._last_reader(op) for op in self._ops], int)
        """For an activation, the last segment that reads it in forward."""
        outputs = {index: function.results[index].producer for index in results_with(function, Role.OUTPUT)}
        self.outputs = {index: self._segment[op] for index, op in outputs.items() if op is not None}
        self._find_readers_of_parameters()
        self._replays: dict[str, Replay] = {}

    def segments_named(self, names: Sequence[str]) -> list[int]:
        cuts = named_cuts(self._active, names, len(names) + 1)
        return [bisect.bisect_right(self._places, cut) - 1 for cut in cuts]

    def replay(self, level: str) -> Replay:
        if level not in self._replays:
            function = self.function
            found = layer_regions(function) if level == "full" else attention_regions(function, level == "full_attn")
            regions = {op: number for number, region in enumerate(found, 1) for op in region}
            again, kept = set[Op](), set[Op]()
            for op in (op for op in reversed(self._ops) if not op.is_backward):
                users = [user for result in op.results for user in result.uses]
                if any(user in again and regions.get(op) != regions[user] for user in users):
                    kept.add(op)
                elif op in regions and any(user.is_backward or user in again for user in users):
                    again.add(op)
            saved = {_base(op) for op in kept if not self._activations.isdisjoint(op.results)}
            flags = [np.array([op in chosen for op in self._ops], bool) for chosen in (again, saved)]
            self._replays[level] = Replay(flags[0], flags[1], np.array([regions.get(op, 0) for op in self._ops], int))
        return self._replays[level]

    def _last_reader(self, op: Op) -> int:
        own = self._segment[op]
        if op.is_backward or self._activations.isdisjoint(op.results):
            return own
        return max([own, *(self._segment.get(x, own) for each in op.results for x in each.uses if not x.is_backward)])

    def _find_readers_of_parameters(self) -> None:
        numbers = {arg: number for number, arg in enumerate(self.function.args)}
        parameters = [arg for arg in args_with(self.function, Role.PARAMETER) if self._forward_users(arg)]
        self.parameters = [numbers.get(self._standing_for(arg), numbers[arg]) for arg in parameters]
        """For each parameter, the number of the one that stands for it in the short function."""
        self.readers = np.zeros((len(parameters), self.size), bool)
        for row, arg in zip(self.readers, parameters):
            row[[self._segment[user] for user in self._forward_users(arg)]] = True

    def _forward_users(self, arg: Value) -> list[Op]:
        return [user for user in arg.uses if user in self._segment and not user.is_backward]

    def _standing_for(self, arg: Value) -> Value:
        user = self._forward_users(arg)[0]
        return self.short.first(user).operands[user.operands.index(arg)]


def _places(ops: list[Op]) -> tuple[list[int], list[str | None]]:
    """Each place moves to the start of a module, where one is as narrow, since `stages` can name only those."""
    starts: dict[str, int] = {}
    for index, op in enumerate(ops):
        if op.location.module not in starts:
            for path in itertools.accumulate(op.location.module.split("."), "{}.{}".format):
                starts.setdefault(path, index)
    names = {index: path for path, index in reversed(starts.items()) if path and index}
    crossing, places = crossing_bytes(ops), set[int]()
    bounds = candidate_cuts(ops, crossing)
    for before, place in itertools.pairwise(bounds[:-1]):
        near = (index for index in range(place, before, -1) if index in names and crossing[index] <= crossing[place])
        places.add(next(near, place))
    widest = max(sorted(crossing[place] for place in places)[:NARROWEST_PLACES], default=0)
    narrow = [0, *sorted(place for place in places if crossing[place] <= widest)]
    return narrow, [names.get(place) for place in narrow]


def _base(op: Op) -> Op:
    while isinstance(op.definition, AtenOp) and op.definition.may_alias and op.operands[0].producer:
        op = op.operands[0].producer
    return op
