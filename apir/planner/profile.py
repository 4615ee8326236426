"""What the short function computes, sends and holds on one kind of mesh, as a function of the axes' sizes.

The passes run once, with probes for sizes. A probe divides nothing, so types keep the factors that it splits, and the
size of a piece follows for any real size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from apir.analysis.dependence import args_with, from_weights_alone, gradients, results_with
from apir.cost.cluster import Cluster
from apir.cost.kernels import allocation_time, kernel_time, shard_of, work_of
from apir.cost.transfers import KINDS, bytes_sent, collective_time, group_of
from apir.dialect.aten import AtenOp
from apir.dialect.collectives import Collective, Slice
from apir.ir.dims import Dim
from apir.ir.graph import Op, Value
from apir.ir.mesh import MICROBATCH_AXIS, Mesh
from apir.ir.module import Module, Role
from apir.ir.types import TensorType
from apir.passes.pipelining.phases import Phases
from apir.planner.shortening import tags_of
from apir.schedule.steps import BACKWARD, FORWARD, WEIGHTS

_ROWS = {FORWARD: 0, BACKWARD: 1, WEIGHTS: 2}
ONCE = 3
Splitting = tuple[tuple[int, tuple[str, ...]], ...]
"""The size and the axes of each split factor."""


class Amount(NamedTuple):
    whole: float
    splitting: int


class _Task(NamedTuple):
    """What any number of ops do."""

    work: tuple[str, float, torch.dtype] | None
    """The kernel, its memory traffic as a multiple of the tensors' bytes, and its dtype."""
    flops: Amount
    tensors: tuple[Amount, ...]
    """The first is its result."""
    collective: tuple[str, str] | None


class Figures(NamedTuple):
    """By tag, for one micro-batch on the fullest rank."""

    seconds: np.ndarray
    """A row each for forward, backward, the gradients of weights, and what runs once in a step."""
    sent: np.ndarray
    saved: np.ndarray
    made: np.ndarray
    passing: np.ndarray
    """The most that is held for a short while."""
    arguments: np.ndarray
    """The bytes of each argument's piece."""
    outputs: dict[int, float]


class Profile:
    def __init__(self, module: Module, tag_count: int) -> None:
        function, ops, phases = module.entry, module.entry.ops, Phases(module)
        phases.settle(splits_backward=True)
        has_one_loss = sum(arg.type.numel == 1 for arg in args_with(function, Role.TANGENT)) == 1
        self.mixes_directions = has_one_loss and not phases.backward_needs_totals
        self._tag_count, self._probes = tag_count, {**module.mesh, MICROBATCH_AXIS: module.microbatches}
        self._splittings: dict[Splitting, int] = {}
        tasks: dict[_Task, int] = {}
        self._task_numbers = np.array([tasks.setdefault(self._task(op), len(tasks)) for op in ops], int)
        self._tasks, self._tags = list(tasks), np.array(tags_of(ops), int)
        self._slots = np.array([_ROWS.get(phases.of[op], ONCE) for op in ops], int) * tag_count + self._tags
        self.arguments = [arg.type for arg in function.args]
        self._arguments = self._table(self.arguments)
        self.gradients = {function.args.index(arg): function.results[i].type for i, arg in gradients(function).items()}
        self._outputs = {
            index: self._bytes(function.results[index].type) for index in results_with(function, Role.OUTPUT)
        }
        self._follow_memory(module)
        factors = [factor for splitting in self._splittings for factor in splitting]
        self.used_axes = {name for _, names in factors for name in names}
        self.rows = min((size for size, names in factors if MICROBATCH_AXIS in names), default=1)
        """Those of the whole batch, or 1 if it cannot be cut into micro-batches."""
        self.row_axes = next((names for size, names in factors if size == self.rows and MICROBATCH_AXIS in names), ())

    def figures(self, mesh: Mesh, microbatches: int, cluster: Cluster) -> Figures:
        sizes = {**mesh, MICROBATCH_AXIS: microbatches}
        shares = [_share(splitting, sizes) for splitting in self._splittings]
        costs = np.array([_cost(task, shares, mesh, cluster) for task in self._tasks]).reshape(-1, 2)
        seconds, sent = (
            np.bincount(self._slots, column, 4 * self._tag_count).reshape(4, -1)
            for column in costs[self._task_numbers].T
        )
        of = np.array(shares)
        held = self._held[0] * of[self._held[1]]
        changes = [np.bincount(ends, held * self._is_passing, len(self._tags) + 1) for ends in self._lifetimes]
        passing, made = np.zeros(self._tag_count), np.zeros(self._tag_count)
        np.maximum.at(passing, self._tags, np.cumsum(changes[0] - changes[1])[:-1])
        made[self._made_tags] = self._made[0] * of[self._made[1]]
        saved = np.bincount(self._tags[self._lifetimes[0]], held * self._is_saved, self._tag_count)
        outputs = {index: whole * shares[splitting] for index, (whole, splitting) in self._outputs.items()}
        return Figures(seconds, sent, saved, made, passing, self._arguments[0] * of[self._arguments[1]], outputs)

    def _amount(self, whole: float, dims: Iterable[Dim]) -> Amount:
        factors = (factor for dim in dims for factor in dim.segments[0] if factor.axes)
        splitting = tuple((factor.size, tuple(axis.name for axis in factor.axes)) for factor in factors)
        return Amount(whole, self._splittings.setdefault(splitting, len(self._splittings)))

    def _bytes(self, held: TensorType) -> Amount:
        return self._amount(held.nbytes, held.dims)

    def _table(self, types: Iterable[TensorType]) -> tuple[np.ndarray, np.ndarray]:
        amounts = [self._bytes(held) for held in types]
        return np.array([each.whole for each in amounts], float), np.array([each.splitting for each in amounts], int)

    def _task(self, op: Op) -> _Task:
        work, types, flops = work_of(op), (*op.result_types, *op.operand_types), self._amount(0, ())
        kind = next((kind for kind in KINDS if op.name.startswith(f"dist.{kind}")), None)
        if kind is not None and not _joins_microbatches(op):
            return _Task(None, flops, tuple(map(self._bytes, types)), (kind, op.attrs["axis"].name))
        if work is None:
            return _Task(None, flops, (), None)
        if work.nbytes < sum(shard_of(held).nbytes for held in types):
            types = op.result_types
        if work.flops:
            dims: Iterable[Dim] = types[0].dims
            if isinstance(op.definition, AtenOp):
                dims = op.definition.place(op.operand_types, op.attrs, op.site).splits.values()
            flops = self._amount(work.flops, dims)
            flops = flops._replace(whole=work.flops / _share(list(self._splittings)[flops.splitting], self._probes))
        multiple = work.nbytes / max(sum(shard_of(held).nbytes for held in types), 1)
        return _Task((work.kernel, multiple, work.dtype), flops, tuple(map(self._bytes, types)), None)

    def _follow_memory(self, module: Module) -> None:
        """A view stands for its base. Gradients of weights and outputs outlive a micro-batch, and are counted apart."""
        function, ops = module.entry, module.entry.ops
        weights, bases = from_weights_alone(function), dict[Value, Value]()
        spans: dict[Value, list[int]] = {}
        saved: set[Value] = set()
        for position, op in enumerate(ops):
            for base in (bases.get(operand, operand) for operand in op.operands):
                if base in spans and base.producer is not None:
                    spans[base][1] = position + 1
                    saved.update([base] if op.is_backward and not base.producer.is_backward else ())
            if isinstance(op.definition, Slice) or (isinstance(op.definition, AtenOp) and op.definition.may_alias):
                bases.update(dict.fromkeys(op.results, bases.get(op.operands[0], op.operands[0])))
            elif not _joins_microbatches(op):
                spans.update((result, [position, position + 1]) for result in op.results)
        returned = {bases.get(result, result) for result in function.results}
        self._held = self._table(value.type for value in spans)
        self._lifetimes = np.array(list(spans.values()), int).reshape(-1, 2).T
        self._is_saved = np.array([value in saved and value not in weights for value in spans], bool)
        self._is_passing = np.array([value not in saved and value not in returned for value in spans], bool)
        forward = [pair for pair in zip(self._tags.tolist(), ops) if pair[1].results and not pair[1].is_backward]
        made = {tag: op.results[0].type for tag, op in forward if not _joins_microbatches(op)}
        self._made_tags, self._made = np.array(list(made), int), self._table(made.values())


def _joins_microbatches(op: Op) -> bool:
    return isinstance(op.definition, Collective) and op.attrs["axis"].name == MICROBATCH_AXIS


def _share(splitting: Splitting, sizes: Mapping[str, int]) -> float:
    return math.prod(-(-size // math.prod(sizes.get(name, 1) for name in names)) / size for size, names in splitting)


def _cost(task: _Task, shares: list[float], mesh: Mesh, cluster: Cluster) -> tuple[float, float]:
    """Seconds, and bytes sent."""
    pieces = [whole * shares[splitting] for whole, splitting in task.tensors]
    if task.collective is not None:
        kind, axis = task.collective
        if mesh.get(axis, 1) == 1:
            return 0.0, 0.0
        seconds = collective_time(kind, max(pieces), group_of(mesh, axis, cluster), cluster)
        return seconds, bytes_sent(kind, max(pieces), mesh[axis])
    if task.work is None:
        return cluster.traits.view_overhead, 0.0
    kernel, multiple, dtype = task.work
    seconds = kernel_time(
        kernel, task.flops.whole * shares[task.flops.splitting], multiple * sum(pieces), dtype, cluster
    )
    return seconds + (0.0 if task.flops.whole else allocation_time(round(pieces[0]), cluster)), 0.0
