"""Going through a stage's functions as its generated code would, with sizes in place of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import sub

from apir.cost.step.calls import streamlined_work
from apir.cost.step.effects import LATER, Effects
from apir.cost.step.heap import Held, foreign
from apir.cost.step.records import ACTIVATIONS, GRADIENTS, Levels
from apir.cost.step.tape import COMPUTE, Tape
from apir.dialect.control import Cond, Control
from apir.ir.definition import Attrs
from apir.ir.graph import Function, Op, Value


class Walk:
    """One stage. Micro-batches leave each other's memory alone, so a few of them stand for all, in any order."""

    def __init__(self, effects: Effects, detail: bool) -> None:
        self._effects, self._heap, self._detail = effects, effects.heap, detail
        self._places: dict[str, dict[str, Held]] = {"slot": {}, "saved": {}}

    def run(self, function: Function, microbatch: int, ends_microbatch: bool) -> Tape:
        ops, stores = function.ops, dict[Value, list[Attrs]]()
        self._begin(GRADIENTS if function.attrs["phase"].startswith("backward") else ACTIVATIONS, microbatch, ops)
        for result, attrs in zip(function.results, function.result_attrs):
            stores.setdefault(result, []).append(attrs)
        live = {arg: self._load(arg) for arg in function.args if arg in stores}
        for arg, held in live.items():
            self._store(held, stores[arg])
        self._follow(ops, live, stores)
        for held in live.values():
            self._heap.drop(held)
        while ends_microbatch and self._places["saved"]:
            self._heap.drop(self._places["saved"].popitem()[1])
        return self._finish()

    def hand_over(self) -> Tape:
        """The call's end: results are made contiguous, and everything else goes."""
        self._begin()
        slots = self._places["slot"]
        for name in [name for name in slots if not name.startswith("result")]:
            self._heap.drop(slots.pop(name))
        strided = [held for held in slots.values() if held.strides is not None]
        for held in strided:
            self._effects.copy(held.block.size, held.block.kind)
        self._note_memory()
        for held in strided:
            self._heap.drop(held)
        return self._finish()

    def _begin(self, kind: int = ACTIVATIONS, microbatch: int = 0, ops: Sequence[Op] = ()) -> None:
        self._tape, self._before, self._heap.peak = Tape(), tuple(self._heap.levels), self._heap.total
        self._effects.begin(self._tape, kind, microbatch, ops)

    def _finish(self) -> Tape:
        tape, heap = self._tape, self._heap
        tape.add(COMPUTE)
        self._note_memory()
        tape.change, tape.rise = self._change(), heap.peak - sum(self._before)
        while self._effects.sent:
            heap.drop(self._effects.sent.pop())
        tape.sending = _difference(tape.change, self._change())
        return tape

    def _follow(
        self,
        ops: Sequence[Op],
        live: dict[Value, Held],
        stores: Mapping[Value, Sequence[Attrs]],
        returned: Sequence[Value] = (),
    ) -> None:
        heap, last_use = self._heap, {value: op for op in ops for value in (*op.operands, *op.results)}
        for op in ops:
            for operand in op.operands:
                if operand not in live:
                    live[operand] = self._load(operand)
            operands = [live[operand] for operand in op.operands]
            is_control = op.definition.regions and LATER not in operands
            for result, held in zip(op.results, (self._control if is_control else self._effects.of)(op, operands)):
                live[result] = heap.keep(held)
                self._store(held, stores.get(result, ()))
            self._note_memory()
            for value in (*op.operands, *op.results):
                if last_use[value] is op and value in live and value not in returned:
                    heap.drop(live.pop(value))

    def _control(self, op: Op, operands: list[Held]) -> Sequence[Held]:
        """Only a run would tell more, so the dearer side of a branch counts, and one trip of a loop."""
        assert isinstance(op.definition, Control)
        wires, given = op.definition.wires(op.attrs, len(operands)), dict[int, Held]()
        if isinstance(op.definition, Cond):
            wires = [max(wires, key=lambda wire: _weight(wire.region))]
        for _, region, takes, gives in wires:
            live = {arg: self._heap.keep(operands[index]) for arg, index in zip(region.args, takes)}
            self._follow(region.ops, live, {}, region.results)
            given |= {index: self._heap.keep(live[result]) for index, result in zip(gives, region.results)}
            for held in live.values():
                self._heap.drop(held)
        return [self._heap.hand_on(given[index]) if index in given else foreign() for index in range(len(op.results))]

    def _load(self, arg: Value) -> Held:
        if "saved" in arg.attrs and not arg.attrs.get("shared") and arg.attrs["saved"] in self._places["saved"]:
            return self._places["saved"].pop(arg.attrs["saved"])
        place = "saved" if "saved" in arg.attrs else "slot"
        return self._heap.keep(self._places[place].get(arg.attrs[place]) or foreign())

    def _store(self, held: Held, places: Sequence[Attrs]) -> None:
        for attrs in places if held is not LATER else ():
            place = "saved" if "saved" in attrs else "slot"
            earlier = self._places[place].get(attrs[place])
            self._places[place][attrs[place]] = self._heap.keep(held)
            if earlier is not None:
                self._heap.drop(earlier)

    def _change(self) -> Levels:
        return _difference(self._heap.levels, self._before)

    def _note_memory(self) -> None:
        if self._detail:
            self._tape.curve.append((self._tape.seconds, self._change()))


def _difference(after: Sequence[int], before: Sequence[int]) -> Levels:
    return tuple(map(sub, after, before))


def _weight(region: Function) -> tuple[float, int]:
    works = [work for work in map(streamlined_work, region.walk_all()) if work]
    return sum(work.flops for work in works), sum(work.nbytes for work in works)
