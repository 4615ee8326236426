"""When each op runs: once before the micro-batches, in one of the schedule's steps for each, or once after them."""

from __future__ import annotations

from functools import cached_property

from apir.analysis.dependence import from_quantized_weights
from apir.analysis.microbatches import is_per_microbatch
from apir.analysis.routes import sender
from apir.dialect.collectives import Collective, Start, Transfer, Wait
from apir.errors import Error
from apir.ir.graph import Op, Value
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS
from apir.ir.module import Module
from apir.ir.traits import Trait
from apir.ir.types import Stages
from apir.schedule.builtin import placement
from apir.schedule.steps import BACKWARD, REPEATED, WEIGHTS, Part, planned_stage


def direction(op: Op) -> str:
    return "backward" if op.is_backward else "forward"


class Phases:
    def __init__(self, module: Module) -> None:
        self._function, self._ranks, self.placement = module.entry, module.stage_count, placement(module)
        self.of: dict[Op, str] = {}
        self.backward_needs_totals = False
        """Whether backward can begin only when forward is over for every micro-batch."""
        self._late: dict[Value, str] = {}
        self._repeated: set[Value] = set()
        self._invariant: set[Value] = set()
        """What a region gives alike in every micro-batch, such as a number of trips."""
        self._stages: dict[tuple[Op, int], int] = {}
        for op in self._function.ops:
            self.of[op] = direction(op) + (self._suffix(op) if module.microbatches > 1 else "")

    def part(self, op: Op, rank: int) -> Part:
        phase = self.of[op]
        return Part(rank, phase, self._stages.get((op, rank), rank) if phase in REPEATED else rank)

    def ranks(self, stages: Stages) -> tuple[int, ...]:
        return tuple(range(self._ranks)) if stages is None else stages

    def settle(self, splits_backward: bool) -> None:
        """Choose each op's step, once the kind of schedule is known."""
        ops = [op for op in self._function.ops if self.of[op] in REPEATED]
        if self.placement != self.ranks(None):
            for is_backward in (False, True):
                self._choose_stages([op for op in ops if op.is_backward == is_backward], is_backward)
        for op in reversed(ops if splits_backward else ()):
            if self.of[op] == BACKWARD and not self._leads_to_input_gradient(op):
                self.of[op] = WEIGHTS
        for op in ops:
            totals = [each.producer for each in op.operands if each.producer and self._late.get(each) == direction(op)]
            if any(self.part(total, rank) != self.part(op, rank) for total in totals for rank in self.ranks(op.stages)):
                self.of[op] = f"{direction(op)}_finish"

    def _suffix(self, op: Op) -> str:
        waits_for = {self._late.get(operand) for operand in op.operands}
        differs = any(is_per_microbatch(value.type) for value in (*op.operands, *op.results))
        is_total = differs and bool(op.results) and not any(is_per_microbatch(result.type) for result in op.results)
        if differs and op.definition.regions:
            is_total = False
            self._invariant.update(result for result in op.results if not is_per_microbatch(result.type))
        if is_total or direction(op) in waits_for:
            self._late.update(dict.fromkeys(op.results, direction(op)))
        if direction(op) in waits_for:
            if differs:
                raise Error(f"{op.name} at {op.location} runs for each micro-batch, but needs a value from all of them")
            return "" if self._starts_with_last_microbatch(op) else "_finish"
        self.backward_needs_totals |= op.is_backward and "forward" in waits_for
        if not differs and not self._invariant.isdisjoint(op.operands):
            if op not in self._leading_to_steps:
                self._late.update(dict.fromkeys(op.results, direction(op)))
                return "_finish"
            self._invariant.update(op.results)
            return ""
        if not differs and (
            op.attrs.get("repeat") or self._dequantizes(op) or not self._repeated.isdisjoint(op.operands)
        ):
            self._repeated.update(op.results)
            return ""
        return "" if differs else "_setup"

    def _dequantizes(self, op: Op) -> bool:
        """If that were done once for all micro-batches, every weight of the stage would be held at its full size."""
        moves = isinstance(op.definition, Collective | Start | Wait | Transfer) or op.has_trait(Trait.VIEW)
        return not moves and not self._quantized.isdisjoint(op.results) and op in self._leading_to_steps

    @cached_property
    def _quantized(self) -> set[Value]:
        return from_quantized_weights(self._function)

    @cached_property
    def _leading_to_steps(self) -> set[Op]:
        """The ops that something of a single micro-batch depends on."""
        found: set[Op] = set()
        for op in reversed(self._function.ops):
            if any(is_per_microbatch(result.type) or not found.isdisjoint(result.uses) for result in op.results):
                found.add(op)
        return found

    def _starts_with_last_microbatch(self, op: Op) -> bool:
        """A bucket of gradients need not wait for the rest of the last backward pass."""
        phases = {self.of.get(operand.producer) for operand in op.operands if operand.producer}
        return isinstance(op.definition, Start) and op.is_backward and phases <= {BACKWARD, "backward_setup"}

    def _leads_to_input_gradient(self, op: Op) -> bool:
        """Gradients of activations are split by micro-batch, and those of weights are summed over them."""
        is_split = any(axis.name == MICROBATCH_AXIS for result in op.results for axis in result.type.split_axes)
        users = [user for result in op.results for user in result.uses if self.of.get(user) in REPEATED]
        # A schedule may run the W steps of different stages in any order, so none may need another's values.
        is_needed = any(
            self.of[user] == BACKWARD or (op.results[0] not in self._late and not self._share_a_stage(op, user))
            for user in users
        )
        return is_split or is_needed or isinstance(op.definition, Transfer)

    def _share_a_stage(self, op: Op, other: Op) -> bool:
        return all(self.part(op, rank).stage == self.part(other, rank).stage for rank in self.ranks(other.stages))

    def _choose_stages(self, ops: list[Op], is_backward: bool) -> None:
        """Each op runs in its planned stage, or else in the earliest that its operands allow."""
        order = list(enumerate(self.placement))[:: -1 if is_backward else 1]
        turns = {rank: [turn for turn, (_, own) in enumerate(order) if own == rank] for rank in self.ranks(None)}
        planned_turn = {place: turn for turn, place in enumerate(order)}
        latest: dict[tuple[Op, int], int] = {}
        preferred: dict[tuple[Op, int], int] = {}
        for op in reversed(ops):
            for rank in self.ranks(op.stages):
                users = [latest[user, rank] for each in op.results for user in each.uses if (user, rank) in latest]
                own = planned_turn.get((planned_stage(self._function, op), rank))  # type: ignore[arg-type]
                latest[op, rank] = min([*users, turns[rank][-1] if own is None else own])
                preferred[op, rank] = 0 if own is None else latest[op, rank]

        chosen: dict[tuple[Op | None, int], int] = {}
        for op in ops:
            holders = self.ranks(op.operands[0].type.stages) if isinstance(op.definition, Transfer) else ()
            for rank in dict.fromkeys((*holders, *self.ranks(op.stages))):
                ready = max((chosen.get((operand.producer, rank), 0) for operand in op.operands), default=0)
                if holders and rank not in holders:
                    ready = chosen[op, sender(holders, rank)] + 1
                if isinstance(op.definition, Collective) and op.attrs["axis"].name == STAGE_AXIS:
                    ready = len(order)
                earliest = max(ready, 0 if rank in holders else preferred.get((op, rank), 0))
                chosen[op, rank] = next((turn for turn in turns[rank] if turn >= earliest), turns[rank][-1])
                self._stages[op, rank] = order[chosen[op, rank]][0]
