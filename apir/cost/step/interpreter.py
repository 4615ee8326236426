"""Going through a stage's functions as their generated code would, with sizes in place of tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import sub
from typing import Any

from apir.cost.cluster import Cluster
from apir.cost.ops import COPY, KernelCost, kernel_cost, runs_in_blocks, shard_of
from apir.cost.step import strides
from apir.cost.step.events import Communications, EventKind, EventLog
from apir.cost.step.records import ACTIVATIONS, GATHERED, GRADIENTS, Levels
from apir.cost.step.strides import Strides
from apir.dialect.aten import AtenOp
from apir.dialect.collectives import AllGatherStart, Collective, Slice, Start, Wait
from apir.dialect.control import Cond, Control
from apir.dialect.deferred import Deferred
from apir.dialect.experts import Routed, computes, inner
from apir.dialect.inplace import InPlace
from apir.dialect.kernels import ROWS_KEPT, Lazy, LazyRows
from apir.dialect.pipe import Receive, Send, Share
from apir.dialect.tiles import Concat, Sum, Take, Tiles
from apir.ir.definition import Attrs
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import MICROBATCH_AXIS
from apir.ir.traits import Trait

PACKED_BELOW = 128 * 1024
"""Tensors of fewer bytes travel in one message with the other small ones of their bucket."""
PACKED_ON_NCCL_BELOW = 128 * 2**20
MASK_TILE_BYTES = 8 * 2**20


@dataclass(eq=False, slots=True)
class Storage:
    size: int
    kind: int
    references: int = 0


@dataclass(eq=False, slots=True)
class SimulatedTensor:
    storage: Storage
    strides: Strides = None
    started: Any = None
    """The background collective that is to fill it."""


class Allocator:
    """It counts memory as Python does: a storage goes with the last reference to it."""

    def __init__(self) -> None:
        self.levels = [0, 0, 0]
        self.total = self.peak = 0

    def allocate(self, size: int, kind: int) -> Storage:
        self.levels[kind] += size
        self.total += size
        self.peak = max(self.peak, self.total)
        return Storage(size, kind)

    def keep(self, tensor: SimulatedTensor) -> SimulatedTensor:
        tensor.storage.references += 1
        return tensor

    def drop(self, tensor: SimulatedTensor) -> None:
        storage = tensor.storage
        storage.references -= 1
        if not storage.references:
            self.free(storage)

    def release(self, tensor: SimulatedTensor) -> SimulatedTensor:
        """Give up a reference without freeing, to a caller that takes one of its own."""
        tensor.storage.references -= 1
        return tensor

    def free(self, storage: Storage) -> None:
        self.levels[storage.kind] -= storage.size
        self.total -= storage.size


def external() -> SimulatedTensor:
    """A tensor that the caller holds, and that is counted elsewhere."""
    return SimulatedTensor(Storage(0, 0, 1))


UNFINISHED = external()
"""Stands for a total before the last micro-batch."""


class StageInterpreter:
    """One stage. Micro-batches leave each other's memory alone, so a few of them stand for all, in any order."""

    def __init__(self, effects: OpEffects, detail: bool) -> None:
        self._effects, self._allocator, self._detail = effects, effects.allocator, detail
        self._stored: dict[str, dict[str, SimulatedTensor]] = {"slot": {}, "saved": {}}

    def run(self, function: Function, microbatch: int, ends_microbatch: bool) -> EventLog:
        ops, stores = function.ops, dict[Value, list[Attrs]]()
        self._begin(GRADIENTS if function.attrs["phase"].startswith("backward") else ACTIVATIONS, microbatch, ops)
        for result, attrs in zip(function.results, function.result_attrs):
            stores.setdefault(result, []).append(attrs)
        live = {arg: self._load(arg) for arg in function.args if arg in stores}
        for arg, tensor in live.items():
            self._store(tensor, stores[arg])
        self._follow(ops, live, stores)
        for tensor in live.values():
            self._allocator.drop(tensor)
        while ends_microbatch and self._stored["saved"]:
            self._allocator.drop(self._stored["saved"].popitem()[1])
        return self._finish()

    def hand_over(self) -> EventLog:
        """The call's end: results are made contiguous, and everything else goes."""
        self._begin()
        slots = self._stored["slot"]
        for name in [name for name in slots if not name.startswith("result")]:
            self._allocator.drop(slots.pop(name))
        strided = [tensor for tensor in slots.values() if tensor.strides is not None]
        for tensor in strided:
            self._effects.copy(tensor.storage.size, tensor.storage.kind)
        self._note_memory()
        for tensor in strided:
            self._allocator.drop(tensor)
        return self._finish()

    def _begin(self, kind: int = ACTIVATIONS, microbatch: int = 0, ops: Sequence[Op] = ()) -> None:
        self._log, self._before, self._allocator.peak = EventLog(), tuple(self._allocator.levels), self._allocator.total
        self._effects.begin(self._log, kind, microbatch, ops)

    def _finish(self) -> EventLog:
        log, allocator = self._log, self._allocator
        log.add(EventKind.END)
        self._note_memory()
        log.change, log.rise = self._change(), allocator.peak - sum(self._before)
        while self._effects.sent:
            allocator.drop(self._effects.sent.pop())
        log.sending = _difference(log.change, self._change())
        return log

    def _follow(
        self,
        ops: Sequence[Op],
        live: dict[Value, SimulatedTensor],
        stores: Mapping[Value, Sequence[Attrs]],
        returned: Sequence[Value] = (),
    ) -> None:
        allocator, last_use = self._allocator, {value: op for op in ops for value in (*op.operands, *op.results)}
        for op in ops:
            for operand in op.operands:
                if operand not in live:
                    live[operand] = self._load(operand)
            operands = [live[operand] for operand in op.operands]
            is_control = op.definition.regions and UNFINISHED not in operands
            for result, tensor in zip(op.results, (self._control if is_control else self._effects.of)(op, operands)):
                live[result] = allocator.keep(tensor)
                self._store(tensor, stores.get(result, ()))
            self._note_memory()
            for value in (*op.operands, *op.results):
                if last_use[value] is op and value in live and value not in returned:
                    allocator.drop(live.pop(value))

    def _control(self, op: Op, operands: list[SimulatedTensor]) -> Sequence[SimulatedTensor]:
        """Only a run would tell more, so the costlier side of a branch counts, and one trip of a loop."""
        assert isinstance(op.definition, Control)
        if isinstance(op.definition, Deferred):
            for tensor in operands:
                self._allocator.keep(tensor)
            return [external()]
        if isinstance(op.definition, Tiles):
            return self._tiles(op, operands)
        wires, given = op.definition.wires(op.attrs, len(operands)), dict[int, SimulatedTensor]()
        if isinstance(op.definition, Cond):
            wires = [max(wires, key=lambda wire: _weight(wire.region))]
        for _, region, takes, gives in wires:
            live = {arg: self._allocator.keep(operands[index]) for arg, index in zip(region.args, takes)}
            self._follow(region.ops, live, {}, region.results)
            given |= {index: self._allocator.keep(live[result]) for index, result in zip(gives, region.results)}
            for tensor in live.values():
                self._allocator.drop(tensor)
        release = self._allocator.release
        return [release(given[index]) if index in given else external() for index in range(len(op.results))]

    def _tiles(self, op: Op, operands: list[SimulatedTensor]) -> Sequence[SimulatedTensor]:
        """The first tile, which is the largest, stands for all. Later trips find the results there already."""
        allocator, body = self._allocator, op.regions[0]
        results = [allocator.keep(self._effects.new(result)) for result in op.results]
        live = {arg: allocator.keep(tensor) for arg, tensor in zip(body.args, operands)}
        with self._log.repeated(op.attrs["axis"].size):
            self._follow(body.ops, live, {})
        for tensor in live.values():
            allocator.drop(tensor)
        return [allocator.release(tensor) for tensor in results]

    def _load(self, arg: Value) -> SimulatedTensor:
        if "saved" in arg.attrs and not arg.attrs.get("shared") and arg.attrs["saved"] in self._stored["saved"]:
            return self._stored["saved"].pop(arg.attrs["saved"])
        place = "saved" if "saved" in arg.attrs else "slot"
        return self._allocator.keep(self._stored[place].get(arg.attrs[place]) or external())

    def _store(self, tensor: SimulatedTensor, places: Sequence[Attrs]) -> None:
        for attrs in places if tensor is not UNFINISHED else ():
            place = "saved" if "saved" in attrs else "slot"
            earlier = self._stored[place].get(attrs[place])
            self._stored[place][attrs[place]] = self._allocator.keep(tensor)
            if earlier is not None:
                self._allocator.drop(earlier)

    def _change(self) -> Levels:
        return _difference(self._allocator.levels, self._before)

    def _note_memory(self) -> None:
        if self._detail:
            self._log.curve.append((self._log.seconds, self._change()))


def _difference(after: Sequence[int], before: Sequence[int]) -> Levels:
    return tuple(map(sub, after, before))


def _weight(region: Function) -> tuple[float, float]:
    costs = [cost for cost in map(kernel_cost, region.walk_all()) if cost]
    return sum(cost.flops for cost in costs), sum(cost.nbytes for cost in costs)


class OpEffects:
    """What each kind of op does to a rank's memory and to its log."""

    def __init__(self, communications: Communications, cluster: Cluster, microbatches: int) -> None:
        self._communications, self._cluster, self._microbatches = communications, cluster, microbatches
        self._totals: dict[Op, list[SimulatedTensor]] = {}
        self._moved = 0.0
        """By the last kernel."""
        self.allocator = Allocator()
        self.sent: list[SimulatedTensor] = []
        self.begin(EventLog())

    def begin(self, log: EventLog, kind: int = ACTIVATIONS, microbatch: int = 0, ops: Sequence[Op] = ()) -> None:
        """A step begins by posting its receives."""
        self._log, self._kind, self._microbatch = log, kind, microbatch
        self._posted = {op: self.new(op.results[0]) for op in ops if isinstance(op.definition, Receive)}

    def of(self, op: Op, operands: list[SimulatedTensor]) -> Sequence[SimulatedTensor]:
        """The results, to which nothing refers yet."""
        if UNFINISHED in operands:
            return [UNFINISHED] * len(op.results)
        definition = op.definition
        if isinstance(definition, AtenOp):
            return self._view(op, operands[0]) if op.has_trait(Trait.VIEW) else self._kernel(op, operands)
        if isinstance(definition, InPlace | Lazy):
            self._compute(op)
            return [operands[op.attrs["overwrites"][0]] if isinstance(definition, InPlace) else external()]
        if isinstance(definition, Slice | Take):
            return self._view(op, operands[0])
        if isinstance(definition, Sum | Concat):
            self._collect(op)
            return [external()]
        if isinstance(definition, Collective):
            is_local = op.attrs["axis"].name == MICROBATCH_AXIS
            return [self._total(op, operands[0])] if is_local else self._collective(op, operands)
        if isinstance(definition, Wait):
            self._wait(operands)
            return operands
        if isinstance(definition, Send):
            self.sent.append(self.allocator.keep(self._dense(op.operands[0], operands[0])))
            self._log.add(EventKind.SEND, self._communications.of(op), self._communications.messages.get(op))
            return ()
        if isinstance(definition, Receive):
            if (send := self._communications.messages.get(op)) is not None:
                self._log.add(EventKind.RECEIVE, self._communications.of(send), send)
            return [self._posted[op]]
        if isinstance(definition, Routed) and Trait.VIEW in inner(op.attrs)[0].traits:
            return [SimulatedTensor(operands[1].storage) for _ in op.results]
        return operands if isinstance(definition, Share) else self._kernel(op, operands)

    def _view(self, op: Op, operand: SimulatedTensor) -> list[SimulatedTensor]:
        if isinstance(op.definition, Slice | Take):
            shares, found = strides.of_slice(op.operands[0].type, operand.strides, op.attrs["dim"], op.attrs["layout"])
        else:
            shares, found = strides.of_view(op, operand.strides)
        self._log.seconds += self._cluster.traits.view_overhead * self._cluster.overhead_share(self._moved)
        if shares:
            return [SimulatedTensor(operand.storage, each) for each in found]
        return [self.copy(shard_of(result.type).nbytes, self._kind) for result in op.results]

    def _kernel(self, op: Op, operands: list[SimulatedTensor]) -> list[SimulatedTensor]:
        copies, found = [], [None] * len(op.results)
        if any(tensor.strides for tensor in operands):
            found = strides.of_kernel(op, [tensor.strides for tensor in operands])  # type: ignore[assignment]
            for value, tensor in zip(op.operands, operands):
                if isinstance(op.definition, AtenOp) and strides.is_copied_first(op.definition, tensor.strides):
                    copies.append(self._dense(value, tensor))
        results = [self.new(result, each) for result, each in zip(op.results, found)]
        self._compute(op)
        if scratch := _scratch_bytes(op, self._cluster.traits.is_cpu):
            copies.append(SimulatedTensor(self.allocator.allocate(scratch, self._kind)))
        for tensor in copies:
            self.allocator.free(tensor.storage)
        return results

    def _compute(self, op: Op) -> None:
        if (cost := kernel_cost(op)) is not None:
            self._log.seconds += self._cluster.kernel_time(cost)
            self._log.flops += cost.flops
            self._moved = cost.nbytes

    def _collect(self, op: Op) -> None:
        """Add a tile to its total, or copy it to its place. A lazy kernel has done that already."""
        source, size = op.operands[0].producer, shard_of(op.operands[0].type).nbytes
        if isinstance(op.definition, Concat):
            self._log.seconds += self._cluster.kernel_time(KernelCost(COPY, 0, 2 * size))
        elif source is None or not isinstance(source.definition, Lazy):
            moved = size + 2 * shard_of(op.result.type).nbytes
            self._log.seconds += self._cluster.kernel_time(KernelCost("aten.add", 0, moved))

    def _total(self, op: Op, term: SimulatedTensor) -> SimulatedTensor:
        """A sum or a gather over micro-batches."""
        allocator, earlier, size = self.allocator, self._totals.setdefault(op, []), shard_of(op.operands[0].type).nbytes
        is_last, reduces = self._microbatch == self._microbatches - 1, op.definition.reduces  # type: ignore[attr-defined]
        if (source := op.operands[0].producer) is not None and isinstance(source.definition, Lazy):
            if not earlier and (is_last or not _waits_for_the_last(source, self._microbatches)):
                earlier.append(allocator.keep(self.new(op.result)))
        elif not reduces:
            earlier += [] if earlier else [allocator.keep(self.new(op.result))]
            self._log.seconds += self._cluster.kernel_time(KernelCost(COPY, 0, 2 * size))
        elif earlier:
            self._log.seconds += self._cluster.kernel_time(KernelCost("aten.add", 0, 3 * size, op.result.type.dtype))
            if self._microbatch == 1:
                # The second term makes a new sum, and later ones add to that.
                total = allocator.keep(SimulatedTensor(allocator.allocate(size, self._kind), term.strides))
                allocator.drop(earlier.pop())
                earlier.append(total)
        else:
            earlier.append(allocator.keep(term))
        return allocator.release(earlier[0]) if is_last else UNFINISHED

    def _collective(self, op: Op, operands: list[SimulatedTensor]) -> list[SimulatedTensor]:
        allocator, communication = self.allocator, self._communications.of(op)
        is_start = isinstance(op.definition, Start)
        needed = [allocator.keep(self._dense(value, tensor)) for value, tensor in zip(op.operands, operands)]
        kind = GATHERED if isinstance(op.definition, AllGatherStart) else self._kind
        overwritten = op.attrs.get("overwrites", ())
        packed = _packed(op, PACKED_BELOW if self._cluster.traits.is_cpu else PACKED_ON_NCCL_BELOW)
        results = [
            SimulatedTensor(
                needed[index].storage
                if index in overwritten and index not in packed
                else allocator.allocate(shard_of(result.type).nbytes, kind)
            )
            for index, result in enumerate(op.results)
        ]
        for tensor in results:
            allocator.keep(tensor)
            if op.attrs.get("keep"):
                allocator.keep(tensor)
        needed += [allocator.keep(self.copy(size, kind)) for size in (*_repacked(op), sum(packed.values())) if size]
        if is_start:
            self._log.seconds += len(operands) * self._cluster.traits.op_overhead
            self._log.add(EventKind.START, communication)
            for tensor in results:
                tensor.started = communication, needed
        elif "stages" in op.attrs:
            self._log.add(EventKind.BARRIER, communication, op.attrs["stages"])
        else:
            self._log.add(EventKind.BLOCKING, communication)
        # CPU ranks of one node share memory, and are done with the operands when the start returns.
        while needed and (not is_start or (self._cluster.traits.is_cpu and not communication.crosses_nodes)):
            allocator.drop(needed.pop())
        return [allocator.release(tensor) for tensor in results]

    def _wait(self, operands: list[SimulatedTensor]) -> None:
        for communication, needed in dict(tensor.started for tensor in operands if tensor.started).items():
            self._log.add(EventKind.WAIT, communication)
            while needed:
                self.allocator.drop(needed.pop())

    def new(self, value: Value, found: Strides = None) -> SimulatedTensor:
        size = shard_of(value.type).nbytes
        if value.producer is None or not computes(value.producer, Trait.CONTRACTION):  # Those write to recycled memory.
            self._log.seconds += self._cluster.allocation_time(size)
        return SimulatedTensor(self.allocator.allocate(size, self._kind), found)

    def copy(self, size: int, kind: int) -> SimulatedTensor:
        copying = self._cluster.kernel_time(KernelCost(COPY, 0, 2 * size))
        self._log.seconds += copying + self._cluster.allocation_time(size)
        return SimulatedTensor(self.allocator.allocate(size, kind))

    def _dense(self, value: Value, tensor: SimulatedTensor) -> SimulatedTensor:
        return tensor if tensor.strides is None else self.copy(shard_of(value.type).nbytes, self._kind)


def _scratch_bytes(op: Op, is_cpu: bool) -> int:
    """What a kernel holds only while it runs."""
    if runs_in_blocks(op):
        # A block's results are added to those of the call, and a block that the mask cuts across gets that part of it.
        query, key = (shard_of(each.type) for each in op.operands[op.name.endswith("backward") :][:2])
        mask = query.shape[0] * query.shape[2] * key.shape[2] * query.dtype.itemsize
        return sum(shard_of(each.type).nbytes for each in op.results) + min(mask, MASK_TILE_BYTES)
    if not is_cpu or not op.has_trait(Trait.CONVOLUTION):
        return 0
    # It copies what it reads and writes into a blocked layout. Backward's one gradient takes the place of an operand.
    results = () if "backward" in op.name else op.results
    return sum(shard_of(each.type).nbytes for each in (*op.operands, *results))


def _waits_for_the_last(op: Op, microbatches: int) -> bool:
    """Whether the rows of an embedding's gradient are so few that their table is made only at the end."""
    rows, table = shard_of(op.operands[0].type), shard_of(op.result.type)
    return isinstance(op.definition, LazyRows) and microbatches * rows.nbytes <= ROWS_KEPT * table.nbytes


def _packed(op: Op, below: int) -> dict[int, int]:
    """By number, the sizes of a bucket's values that are copied into one message, and out of it."""
    sizes = [sorted(shard_of(each.type).nbytes for each in pair) for pair in zip(op.operands, op.results)]
    small = {index: full for index, (part, full) in enumerate(sizes) if part < below}
    return small if len(small) > 1 else {}


def _repacked(op: Op) -> list[int]:
    """The sizes of the values that a collective copies, because their shards do not lie one after the other."""
    sizes = []
    for operand, result in zip(op.operands, op.results):
        before, after = shard_of(operand.type), shard_of(result.type)
        changed = [dim for dim, (old, new) in enumerate(zip(before.shape, after.shape)) if old != new]
        if changed and (len(changed) > 1 or math.prod(before.shape[: changed[0]]) > 1):
            sizes.append(max(before.nbytes, after.nbytes))
    return sizes
