"""Going through a stage's functions as its generated code would, with sizes in place of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import sub

from apir.cost.cluster import Cluster
from apir.cost.kernels import allocation_time, copy_time, kernel_time, piece_of, work_of
from apir.cost.step import strides
from apir.cost.step.heap import Block, Heap, Held, foreign
from apir.cost.step.records import ACTIVATIONS, GATHERED, GRADIENTS, Levels
from apir.cost.step.tape import BLOCK, COMPUTE, MEET, RECEIVE, SEND, START, WAIT, Tape
from apir.cost.step.wiring import Wiring
from apir.dialect.aten import AtenOp
from apir.dialect.background import AllGatherStart, Start, Wait
from apir.dialect.collectives import Collective, Slice
from apir.dialect.pipe import Receive, Send, Share
from apir.ir.definition import Attrs
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import MICROBATCH_AXIS

_LATER = Held(foreign().block, is_total=True)
"""Stands for a total before the last micro-batch."""


class Walk:
    """One stage. Micro-batches leave each other's memory alone, so a few of them stand for all, in any order."""

    def __init__(self, wiring: Wiring, cluster: Cluster, microbatches: int, detail: bool) -> None:
        self._wiring, self._cluster, self._microbatches, self._detail = wiring, cluster, microbatches, detail
        self._heap = Heap()
        self._places: dict[str, dict[str, Held]] = {"slot": {}, "saved": {}}
        self._totals: dict[Op, list[Held]] = {}
        self._sent: list[Held] = []

    def run(self, function: Function, microbatch: int, ends_microbatch: bool) -> Tape:
        heap, self._tape, self._microbatch = self._heap, Tape(), microbatch
        self._before, heap.peak = tuple(heap.levels), heap.total
        self._kind = GRADIENTS if function.attrs["phase"].startswith("backward") else ACTIVATIONS
        self._follow(function)
        if ends_microbatch:
            while self._places["saved"]:
                heap.drop(self._places["saved"].popitem()[1])
        return self._finish()

    def hand_over(self) -> Tape:
        """The call's end: results are made contiguous, and everything else goes."""
        heap, self._tape = self._heap, Tape()
        self._before, heap.peak = tuple(heap.levels), heap.total
        results = []
        for name, held in self._places["slot"].items():
            if name.startswith("result"):
                results.append(held)
            else:
                heap.drop(held)
        strided = [held for held in results if held.strides is not None]
        for held in strided:
            self._copy(held.block.size, held.block.kind)
        self._note_memory()
        for held in strided:
            heap.drop(held)
        return self._finish()

    def _finish(self) -> Tape:
        tape, heap = self._tape, self._heap
        tape.add(COMPUTE)
        self._note_memory()
        tape.change, tape.rise = self._change(), heap.peak - sum(self._before)
        while self._sent:
            heap.drop(self._sent.pop())
        tape.sending = _difference(tape.change, self._change())
        return tape

    def _follow(self, function: Function) -> None:
        heap, ops, stores = self._heap, function.ops, dict[Value, list[Attrs]]()
        for result, attrs in zip(function.results, function.result_attrs):
            stores.setdefault(result, []).append(attrs)
        last_use = {value: op for op in ops for value in (*op.operands, *op.results)}
        # Receives are posted when the step begins.
        self._posted = {op: self._new(op.results[0]) for op in ops if isinstance(op.definition, Receive)}
        live = {arg: self._load(arg) for arg in function.args if arg in stores}
        for arg, held in live.items():
            self._store(held, stores[arg])
        for op in ops:
            for operand in op.operands:
                if operand not in live:
                    live[operand] = self._load(operand)
            for result, held in zip(op.results, self._results(op, [live[operand] for operand in op.operands])):
                live[result] = heap.keep(held)
                self._store(held, stores.get(result, ()))
            self._note_memory()
            for value in (*op.operands, *op.results):
                if last_use[value] is op and value in live:
                    heap.drop(live.pop(value))
        for held in live.values():
            heap.drop(held)

    def _load(self, arg: Value) -> Held:
        if "saved" in arg.attrs and not arg.attrs.get("shared") and arg.attrs["saved"] in self._places["saved"]:
            return self._places["saved"].pop(arg.attrs["saved"])
        place = "saved" if "saved" in arg.attrs else "slot"
        return self._heap.keep(self._places[place].get(arg.attrs[place]) or foreign())

    def _store(self, held: Held, places: Sequence[Attrs]) -> None:
        for attrs in places if held is not _LATER else ():
            place = "saved" if "saved" in attrs else "slot"
            earlier = self._places[place].get(attrs[place])
            self._places[place][attrs[place]] = self._heap.keep(held)
            if earlier is not None:
                self._heap.drop(earlier)

    def _results(self, op: Op, operands: list[Held]) -> Sequence[Held]:
        if _LATER in operands:
            return [_LATER] * len(op.results)
        definition = op.definition
        if isinstance(definition, AtenOp):
            return self._view(op, operands[0]) if definition.may_alias else self._kernel(op, operands)
        if isinstance(definition, Slice):
            return self._view(op, operands[0])
        if isinstance(definition, Collective):
            is_local = op.attrs["axis"].name == MICROBATCH_AXIS
            return [self._total(op, operands[0])] if is_local else self._collective(op, operands)
        if isinstance(definition, Wait):
            self._wait(operands)
            return operands
        if isinstance(definition, Send):
            self._sent.append(self._heap.keep(self._dense(op.operands[0], operands[0])))
            self._tape.add(SEND, self._wiring.exchange(op), self._wiring.messages.get(op))
            return ()
        if isinstance(definition, Receive):
            self._tape.add(RECEIVE, None, self._wiring.messages.get(op))
            return [self._posted[op]]
        return operands if isinstance(definition, Share) else self._kernel(op, operands)

    def _view(self, op: Op, operand: Held) -> list[Held]:
        if isinstance(op.definition, Slice):
            shares, found = strides.of_slice(op.operands[0].type, operand.strides, op.attrs["dim"], op.attrs["layout"])
        else:
            shares, found = strides.of_view(op, operand.strides)
        self._tape.seconds += self._cluster.traits.view_overhead
        if shares:
            return [Held(operand.block, each) for each in found]
        return [self._copy(piece_of(result.type).nbytes, self._kind) for result in op.results]

    def _kernel(self, op: Op, operands: list[Held]) -> list[Held]:
        copies, found = [], [None] * len(op.results)
        if any(held.strides for held in operands):
            found = strides.of_kernel(op, [held.strides for held in operands])  # type: ignore[assignment]
            for value, held in zip(op.operands, operands):
                if isinstance(op.definition, AtenOp) and strides.is_copied_first(op.definition, held.strides):
                    copies.append(self._dense(value, held))
        results = [self._new(result, each) for result, each in zip(op.results, found)]
        if (work := work_of(op)) is not None:
            self._tape.seconds += kernel_time(*work, self._cluster)
            self._tape.flops += work.flops
        for held in copies:
            self._heap.free(held.block)
        return results

    def _total(self, op: Op, term: Held) -> Held:
        """A sum or a gather over micro-batches."""
        heap, earlier, size = self._heap, self._totals.setdefault(op, []), piece_of(op.operands[0].type).nbytes
        is_last, reduces = self._microbatch == self._microbatches - 1, op.definition.reduces  # type: ignore[attr-defined]
        if reduces and earlier:
            self._tape.seconds += kernel_time("aten.add", 0, 3 * size, op.result.type.dtype, self._cluster)
            if self._microbatch == 1:
                # The second term makes a new sum, and later ones add to that.
                total = heap.keep(Held(heap.allocate(size, self._kind), term.strides))
                heap.drop(earlier.pop())
                earlier.append(total)
        else:
            earlier.append(heap.keep(term))
        if not is_last:
            return _LATER
        if reduces:
            earlier[0].block.references -= 1
            return earlier[0]
        whole = self._copy(piece_of(op.result.type).nbytes, self._kind)
        # The one in the middle stood for all of those.
        for held in earlier[1:-1]:
            heap.free(Block(held.block.size * (self._microbatches - 3), held.block.kind))
        for held in earlier:
            heap.drop(held)
        return whole

    def _collective(self, op: Op, operands: list[Held]) -> list[Held]:
        heap, exchange, is_start = self._heap, self._wiring.exchange(op), isinstance(op.definition, Start)
        needed = [heap.keep(self._dense(value, held)) for value, held in zip(op.operands, operands)]
        kind = GATHERED if isinstance(op.definition, AllGatherStart) else self._kind
        results = [Held(heap.allocate(piece_of(result.type).nbytes, kind)) for result in op.results]
        needed += [heap.keep(self._copy(size, kind)) for size in _repacked(op)]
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
            while needed:
                heap.drop(needed.pop())
        return results

    def _wait(self, operands: list[Held]) -> None:
        for exchange, needed in (held.started for held in operands if held.started):
            if needed:
                self._tape.add(WAIT, exchange)
            while needed:
                self._heap.drop(needed.pop())

    def _new(self, value: Value, found: strides.Strides = None) -> Held:
        size = piece_of(value.type).nbytes
        self._tape.seconds += allocation_time(size, self._cluster)
        return Held(self._heap.allocate(size, self._kind), found)

    def _copy(self, size: int, kind: int) -> Held:
        self._tape.seconds += copy_time(size, self._cluster) + allocation_time(size, self._cluster)
        return Held(self._heap.allocate(size, kind))

    def _dense(self, value: Value, held: Held) -> Held:
        return held if held.strides is None else self._copy(piece_of(value.type).nbytes, self._kind)

    def _change(self) -> Levels:
        return _difference(self._heap.levels, self._before)

    def _note_memory(self) -> None:
        if self._detail:
            self._tape.curve.append((self._tape.seconds, self._change()))


def _difference(after: Sequence[int], before: Sequence[int]) -> Levels:
    return tuple(map(sub, after, before))  # type: ignore[return-value]


def _repacked(op: Op) -> list[int]:
    """The sizes of the values that a collective copies, because their pieces do not lie one after the other."""
    sizes = []
    for operand, result in zip(op.operands, op.results):
        before, after = piece_of(operand.type), piece_of(result.type)
        changed = [dim for dim, (old, new) in enumerate(zip(before.shape, after.shape)) if old != new]
        if changed and (len(changed) > 1 or math.prod(before.shape[: changed[0]]) > 1):
            sizes.append(max(before.nbytes, after.nbytes))
    return sizes
