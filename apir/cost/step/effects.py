"""What each kind of op does to a rank's memory and to its tape."""

from __future__ import annotations

import math
from collections.abc import Sequence

from apir.cost.cluster import Cluster
from apir.cost.kernels import (
    allocation_time,
    copy_time,
    is_product,
    kernel_time,
    overhead_share,
    scratch_bytes,
    shard_of,
)
from apir.cost.step import strides
from apir.cost.step.calls import is_added_straight, streamlined_work, waits_for_the_last
from apir.cost.step.heap import Block, Heap, Held, foreign
from apir.cost.step.records import ACTIVATIONS, GATHERED
from apir.cost.step.tape import BLOCK, MEET, RECEIVE, SEND, START, WAIT, Tape
from apir.cost.step.wiring import Wiring
from apir.cost.transfers import PACKED_BELOW
from apir.dialect.aten import AtenOp
from apir.dialect.background import AllGatherStart, Start, Wait
from apir.dialect.collectives import Collective, Slice
from apir.dialect.experts import Routed, inner
from apir.dialect.pipe import Receive, Send, Share
from apir.ir.graph import Op, Value
from apir.ir.mesh import MICROBATCH_AXIS
from apir.passes.lowering.streamline.calls import PythonCall

LATER = foreign()
"""Stands for a total before the last micro-batch."""


class Effects:
    def __init__(self, wiring: Wiring, cluster: Cluster, microbatches: int) -> None:
        self._wiring, self._cluster, self._microbatches = wiring, cluster, microbatches
        self._totals: dict[Op, list[Held]] = {}
        self._moved = 0
        """By the last kernel."""
        self.heap = Heap()
        self.sent: list[Held] = []
        self.begin(Tape())

    def begin(self, tape: Tape, kind: int = ACTIVATIONS, microbatch: int = 0, ops: Sequence[Op] = ()) -> None:
        """A step begins by posting its receives."""
        self._tape, self._kind, self._microbatch = tape, kind, microbatch
        self._posted = {op: self.new(op.results[0]) for op in ops if isinstance(op.definition, Receive)}

    def of(self, op: Op, operands: list[Held]) -> Sequence[Held]:
        """The results, to which nothing refers yet."""
        if LATER in operands:
            return [LATER] * len(op.results)
        definition = op.definition
        if isinstance(definition, AtenOp):
            return self._view(op, operands[0]) if definition.may_alias else self._kernel(op, operands)
        if isinstance(definition, PythonCall) and (definition.target is not None or is_added_straight(op)):
            self._compute(op)
            return [foreign() if definition.target is None else operands[definition.target]]
        if isinstance(definition, Slice):
            return self._view(op, operands[0])
        if isinstance(definition, Collective):
            is_local = op.attrs["axis"].name == MICROBATCH_AXIS
            return [self._total(op, operands[0])] if is_local else self._collective(op, operands)
        if isinstance(definition, Wait):
            self._wait(operands)
            return operands
        if isinstance(definition, Send):
            self.sent.append(self.heap.keep(self._dense(op.operands[0], operands[0])))
            self._tape.add(SEND, self._wiring.exchange(op), self._wiring.messages.get(op))
            return ()
        if isinstance(definition, Receive):
            self._tape.add(RECEIVE, None, self._wiring.messages.get(op))
            return [self._posted[op]]
        if isinstance(definition, Routed) and inner(op.attrs)[0].may_alias:
            return [Held(operands[1].block) for _ in op.results]
        return operands if isinstance(definition, Share) else self._kernel(op, operands)

    def _view(self, op: Op, operand: Held) -> list[Held]:
        if isinstance(op.definition, Slice):
            shares, found = strides.of_slice(op.operands[0].type, operand.strides, op.attrs["dim"], op.attrs["layout"])
        else:
            shares, found = strides.of_view(op, operand.strides)
        self._tape.seconds += self._cluster.traits.view_overhead * overhead_share(self._moved, self._cluster)
        if shares:
            return [Held(operand.block, each) for each in found]
        return [self.copy(shard_of(result.type).nbytes, self._kind) for result in op.results]

    def _kernel(self, op: Op, operands: list[Held]) -> list[Held]:
        copies, found = [], [None] * len(op.results)
        if any(held.strides for held in operands):
            found = strides.of_kernel(op, [held.strides for held in operands])  # type: ignore[assignment]
            for value, held in zip(op.operands, operands):
                if isinstance(op.definition, AtenOp) and strides.is_copied_first(op.definition, held.strides):
                    copies.append(self._dense(value, held))
        results = [self.new(result, each) for result, each in zip(op.results, found)]
        self._compute(op)
        if scratch := scratch_bytes(op, self._cluster):
            copies.append(Held(self.heap.allocate(scratch, self._kind)))
        for held in copies:
            self.heap.free(held.block)
        return results

    def _compute(self, op: Op) -> None:
        if (work := streamlined_work(op)) is not None:
            self._tape.seconds += kernel_time(*work, self._cluster)
            self._tape.flops += work.flops
            self._moved = work.nbytes

    def _total(self, op: Op, term: Held) -> Held:
        """A sum or a gather over micro-batches."""
        heap, earlier, size = self.heap, self._totals.setdefault(op, []), shard_of(op.operands[0].type).nbytes
        is_last, reduces = self._microbatch == self._microbatches - 1, op.definition.reduces  # type: ignore[attr-defined]
        if (source := op.operands[0].producer) is not None and is_added_straight(source):
            if not earlier and (is_last or not waits_for_the_last(source, self._microbatches)):
                earlier.append(heap.keep(self.new(op.result)))
        elif reduces and earlier:
            self._tape.seconds += kernel_time("aten.add", 0, 3 * size, op.result.type.dtype, self._cluster)
            if self._microbatch == 1:
                # The second term makes a new sum, and later ones add to that.
                total = heap.keep(Held(heap.allocate(size, self._kind), term.strides))
                heap.drop(earlier.pop())
                earlier.append(total)
        else:
            earlier.append(heap.keep(term))
        if not is_last:
            return LATER
        if reduces:
            return heap.hand_on(earlier[0])
        whole = self.copy(shard_of(op.result.type).nbytes, self._kind)
        # The one in the middle stood for all of those.
        for held in earlier[1:-1]:
            heap.free(Block(held.block.size * (self._microbatches - 3), held.block.kind))
        for held in earlier:
            heap.drop(held)
        return whole

    def _collective(self, op: Op, operands: list[Held]) -> list[Held]:
        heap, exchange, is_start = self.heap, self._wiring.exchange(op), isinstance(op.definition, Start)
        needed = [heap.keep(self._dense(value, held)) for value, held in zip(op.operands, operands)]
        kind = GATHERED if isinstance(op.definition, AllGatherStart) else self._kind
        spare = op.attrs.get("spare", (0,) if op.attrs.get("is_spare") else ())
        packed = _packed(op)
        results = [
            Held(
                needed[index].block
                if index in spare and index not in packed
                else heap.allocate(shard_of(result.type).nbytes, kind)
            )
            for index, result in enumerate(op.results)
        ]
        for held in results:
            heap.keep(held)
        needed += [heap.keep(self.copy(size, kind)) for size in (*_repacked(op), sum(packed.values())) if size]
        if op.attrs.get("keep"):
            for held in results:
                heap.keep(held)
        if is_start:
            self._tape.seconds += len(operands) * self._cluster.traits.op_overhead
            self._tape.add(START, exchange)
            for held in results:
                held.started = exchange, needed
        else:
            self._tape.add(MEET if "stages" in op.attrs else BLOCK, exchange, op.attrs.get("stages"))
        # CPU ranks of one node share memory, and are done with the operands when the start returns.
        while needed and (not is_start or (self._cluster.traits.is_cpu and not exchange.crosses_nodes)):
            heap.drop(needed.pop())
        return [heap.hand_on(held) for held in results]

    def _wait(self, operands: list[Held]) -> None:
        for exchange, needed in dict(held.started for held in operands if held.started).items():
            self._tape.add(WAIT, exchange)
            while needed:
                self.heap.drop(needed.pop())

    def new(self, value: Value, found: strides.Strides = None) -> Held:
        size = shard_of(value.type).nbytes
        if value.producer is None or not is_product(value.producer):  # Those write to recycled memory.
            self._tape.seconds += allocation_time(size, self._cluster)
        return Held(self.heap.allocate(size, self._kind), found)

    def copy(self, size: int, kind: int) -> Held:
        self._tape.seconds += copy_time(size, self._cluster) + allocation_time(size, self._cluster)
        return Held(self.heap.allocate(size, kind))

    def _dense(self, value: Value, held: Held) -> Held:
        return held if held.strides is None else self.copy(shard_of(value.type).nbytes, self._kind)


def _packed(op: Op) -> dict[int, int]:
    """By number, the sizes of a bucket's values that are copied into one message, and out of it."""
    sizes = [sorted(shard_of(each.type).nbytes for each in pair) for pair in zip(op.operands, op.results)]
    small = {index: whole for index, (part, whole) in enumerate(sizes) if part < PACKED_BELOW}
    return small if len(small) > 1 else {}


def _repacked(op: Op) -> list[int]:
    """The sizes of the values that a collective copies, because their pieces do not lie one after the other."""
    sizes = []
    for operand, result in zip(op.operands, op.results):
        before, after = shard_of(operand.type), shard_of(result.type)
        changed = [dim for dim, (old, new) in enumerate(zip(before.shape, after.shape)) if old != new]
        if changed and (len(changed) > 1 or math.prod(before.shape[: changed[0]]) > 1):
            sizes.append(max(before.nbytes, after.nbytes))
    return sizes
