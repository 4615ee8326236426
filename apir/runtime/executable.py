"""A lowered module as generated code, and the loop that takes each rank through its row of the schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.accelerators import is_accelerator
from apir.analysis.gradients import all_tangents, is_absent
from apir.codegen.expressions import describe
from apir.codegen.python import functions_of, generate, python_name
from apir.comm import Pending, Steps, World
from apir.comm.rank import Kept, Rank
from apir.comm.resharding import LocalShards, replicas
from apir.dialect.pipe import Receive, Run, Send
from apir.ir.binding import bind
from apir.ir.graph import Function
from apir.ir.interface import Role
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module
from apir.ir.pass_manager import Pipeline
from apir.ir.sizes import Values
from apir.kernels.updates import UndoLog
from apir.passes.lowering.late import specialized
from apir.runtime.deferred import Thunk
from apir.runtime.prefetch import Prefetch, PrefetchingRank
from apir.runtime.saved import Hooks, Store
from apir.runtime.torch_internals import bare_kernels
from apir.schedule.schedule import parse_schedule
from apir.schedule.steps import Part, Row, Step, part_of, rows_of, step_to_post_in

FORWARD, BACKWARD, BOTH = ("forward",), ("backward",), ("forward", "backward")


@dataclass
class Memory:
    """What one rank's functions hand to each other."""

    slots: dict[str, Any] = field(default_factory=dict)
    saved: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    kept: Mapping[int, Kept] = field(default_factory=dict)
    """By the number of the argument. It outlives the call."""
    sizes: Values = field(default_factory=dict)

    def copy(self) -> Memory:
        saved = defaultdict(dict, {index: held.copy() for index, held in self.saved.items()})
        return Memory(self.slots.copy(), saved, self.kept, self.sizes)


class Executable:
    """The `late` passes run, and code is generated, at the first run with each set of directions and tangents."""

    def __init__(
        self, module: Module, world: World, device: torch.device, late: Pipeline, draws_full: bool = False
    ) -> None:
        self.module, self.world, self.device, self.late, self._draws_full = module, world, device, late, draws_full
        self.run_attrs = next(op.attrs for op in module.entry.ops if isinstance(op.definition, Run))
        self.schedule = parse_schedule(self.run_attrs["schedule"])
        self._functions = {rank: functions_of(module, rank) for rank in world.ranks}
        self._backward_slots = {rank: self._read_by(rank, "slot", "backward") for rank in world.ranks}
        self._holders = [replicas(world, result.type) for result in module.entry.results]
        self._tangents = all_tangents(module)
        self._slots = [f"arg{index}" for index in range(len(module.entry.args))]
        self._programs: dict[tuple[Sequence[str], frozenset[int]], dict[int, _RankProgram]] = {}

    def new_memories(self, kept: Mapping[int, Mapping[int, Kept]] | None, sizes: Values) -> dict[int, Memory]:
        return {rank: Memory(kept=kept[rank] if kept else {}, sizes=sizes) for rank in self.world.ranks}

    def use_hooks(self, memories: Mapping[int, Memory], hooks: Hooks) -> list[Store]:
        """Make what these new memories keep for backward go through the hooks."""
        stores = []
        for rank, memory in memories.items() if not hooks.is_checkpoint else ():
            slots, *saved = (self._store(hooks, rank, kind) for kind in ("slot", "saved"))
            saved += [saved[0].copy() for _ in range(1, self.module.microbatches)]
            memory.slots, memory.saved = slots, defaultdict(dict, enumerate(saved))
            stores += [slots, *saved]
        return stores

    def _store(self, hooks: Hooks, rank: int, kind: str) -> Store:
        """What forward itself reads is packed last. So is all in one process, whose ranks run in no fixed order."""
        forward, backward = (self._read_by(rank, kind, direction) for direction in BOTH)
        return Store(hooks, backward if len(self.world.ranks) > 1 else forward, backward)

    def _read_by(self, rank: int, kind: str, direction: str) -> set[str]:
        functions = (each for each in self._functions[rank] if each.attrs["phase"].startswith(direction))
        return {arg.attrs[kind] for each in functions for arg in each.args if kind in arg.attrs}

    def run(
        self,
        memories: Mapping[int, Memory],
        args: Mapping[int, LocalShards],
        directions: Sequence[str],
        defers: bool = False,
        prefetch: Prefetch | None = None,
        undo_log: UndoLog | None = None,
    ) -> dict[int, LocalShards]:
        """Run forward, backward or both on the given arguments, and return those results that they give, by number.

        With `defers`, the shards of a `control.deferred` stay `Thunk`s.
        """
        entry, present = self.module.entry, self._tangents.intersection(args)
        for index, shards in args.items():
            for rank, shard in shards.items():
                memories[rank].slots[self._slots[index]] = shard
        programs = self._programs_for(directions, present)
        if self.module.options.get("hierarchical"):
            self.world.nodes()
        ranks = {number: self._rank(number, memory, prefetch, directions[0]) for number, memory in memories.items()}
        for each in ranks.values():
            each.undo_log = undo_log
        with bare_kernels():
            self.world.run({n: self._follow(rank, programs[n], memories[n]) for n, rank in ranks.items()})
        results = {}
        for index, attrs in enumerate(entry.result_attrs):
            direction = "backward" if attrs.get("role") == Role.GRADIENT else "forward"
            if direction in directions and not is_absent(attrs, present):
                groups = self._holders[index]
                held = {rank: memories[rank].slots.pop(f"result{index}") for group in groups for rank in group}
                if not defers:
                    held = {rank: each() if isinstance(each, Thunk) else each for rank, each in held.items()}
                results[index] = {rank: held[group[0]] for group in groups for rank in group}
        for rank, memory in memories.items() if directions == FORWARD else ():
            # Such as a gathered weight that the micro-batches have left for a deferred output.
            for slot in memory.slots.keys() - self._backward_slots[rank]:
                del memory.slots[slot]
        return results

    def _rank(self, number: int, memory: Memory, prefetch: Prefetch | None, direction: str) -> Rank:
        if prefetch is not None:
            return PrefetchingRank(self.world, number, self.device, prefetch, direction)
        rank = Rank(self.world, number, self.device)
        rank.kept = memory.kept
        return rank

    def _follow(self, rank: Rank, program: _RankProgram, memory: Memory) -> Steps[None]:
        rank.draws_full = self._draws_full
        rank.holds_sends = program.is_on_accelerator and not program.has_run(memory.sizes)
        rank.open_lines(program.targets, program.sources)
        sends: dict[Step, list[Pending[None]]] = {}
        posted: dict[Step, dict[int, Pending[Tensor]]] = defaultdict(dict)
        for action in program.actions(memory.sizes):
            for receive in action.posts:
                posted[receive.needed_in][receive.position] = rank.start_recv(*receive.arguments)
            for earlier in action.settles:
                for send in sends.pop(earlier, []):
                    yield from send.wait()
            step = action.step
            if action.code is not None:
                rank.begin(step.microbatch, action.ends_part, posted.pop(step, {}))
                yield from action.code(rank, memory.slots, memory.saved[step.microbatch])
                rank.release_sends()
                sends[step] = rank.sends
            if action.ends_microbatch:
                memory.saved.pop(step.microbatch, None)
        for send in chain.from_iterable(sends.values()):
            yield from send.wait()
        if isinstance(rank, PrefetchingRank):
            yield from rank.finish()

    def _programs_for(self, directions: Sequence[str], present: frozenset[int]) -> dict[int, _RankProgram]:
        def is_needed(function: Function) -> bool:
            return function.attrs["rank"] in self._functions and function.attrs["phase"].startswith(tuple(directions))

        if (directions, present) not in self._programs:
            module, rows = specialized(self.module, self.late, present, is_needed), rows_of(self.schedule, directions)
            self._programs[directions, present] = {
                rank: _RankProgram(module, rank, list(filter(is_needed, functions_of(module, rank))), rows, self.device)
                for rank in self._functions
            }
        return self._programs[directions, present]


class _Receive(NamedTuple):
    needed_in: Step
    position: int
    """Among that step's receives."""
    arguments: tuple[tuple[int, ...], torch.dtype, int, str]
    """Those of `Rank.start_recv`."""


@dataclass
class _Action:
    """One step of the schedule, with its generated code and the messages to see to first."""

    step: Step
    code: Callable[..., Steps[None]] | None
    settles: Sequence[Step]
    posts: list[_Receive] = field(default_factory=list)
    ends_microbatch: bool = False
    ends_part: bool = False


class _RankProgram:
    """What one rank does in one run.

    The code is compiled once. Dynamic sizes are its constants, so new values only run its definitions again.
    """

    def __init__(
        self, module: Module, rank: int, functions: Sequence[Function], rows: Sequence[Row], device: torch.device
    ) -> None:
        self._code, self._table = compile(generate(functions), f"<apir rank {rank}>", "exec"), module.sizes
        self._namespaces: dict[tuple[int, ...], dict[str, Any]] | None = None if "sizes" in self._code.co_names else {}
        """If the code names no size, it is defined once."""
        stage = module.mesh.coordinates(rank).get(STAGE_AXIS, 0)
        by_step = {
            Step(part_of(each.attrs, stage), index): each for each in functions for index in each.attrs["microbatches"]
        }
        self._names = {step: python_name(function) for step, function in by_step.items()}
        self.is_on_accelerator = is_accelerator(device)
        self._blank = _actions_without_code(by_step, rows, stage, self.is_on_accelerator)
        self.targets, self.sources = (
            {op.attrs[name] for each in functions for op in each.ops if isinstance(op.definition, kind)}
            for kind, name in ((Send, "to"), (Receive, "source"))
        )
        self._last: tuple[Values, list[_Action]] | None = None

    def has_run(self, sizes: Values) -> bool:
        return (last := self._last) is not None and last[0] == sizes

    def actions(self, sizes: Values) -> list[_Action]:
        # Another thread may replace it at any time.
        if (last := self._last) is None or last[0] != sizes:
            last = self._last = sizes, self._actions_for(sizes)
        return last[1]

    def _actions_for(self, sizes: Values) -> list[_Action]:
        table, numbers = self._table, {action.step.microbatch for action in self._blank}
        values = {number: table.with_shard_lengths(sizes, number) if table else {} for number in numbers}
        namespaces = {} if self._namespaces is None else self._namespaces

        def code_for(step: Step) -> Any:
            own = values[step.microbatch]
            lengths = table.shard_lengths if table and self._namespaces is None else ()
            if (shards := tuple(own[symbol] for symbol in lengths)) not in namespaces:
                exec(self._code, namespace := {"sizes": {symbol.name: value for symbol, value in own.items()}})
                namespaces[shards] = namespace
            return namespaces[shards][self._names[step]]

        return [
            replace(
                action,
                code=code_for(action.step) if action.step in self._names else None,
                posts=[m._replace(arguments=bind(m.arguments, values[m.needed_in.microbatch])) for m in action.posts],
            )
            for action in self._blank
        ]


def _actions_without_code(
    by_step: dict[Step, Function], rows: Sequence[Row], stage: int, overlaps: bool
) -> list[_Action]:
    row = rows[stage]
    actions = {step: _Action(step, None, row.settles.get(step, ())) for step in row.steps}
    backward = (action for step, action in actions.items() if step.part.phase in ("backward", "backward_weights"))
    for action in {action.step.microbatch: action for action in backward}.values():
        action.ends_microbatch = True
    for action in {step.part: action for step, action in actions.items()}.values():
        action.ends_part = True
    _post_receives(by_step, actions, rows, overlaps)
    return list(actions.values())


def _post_receives(
    by_step: dict[Step, Function], actions: dict[Step, _Action], rows: Sequence[Row], overlaps: bool
) -> None:
    """Receives match sends in order, so a step begins its own and all that their senders send before them.

    With `overlaps`, those of repeated steps begin earlier still, and the others only where they are needed.
    """
    ops = {each: [op for op in each.ops if isinstance(op.definition, Receive)] for each in set(by_step.values())}
    by_source: dict[int, list[tuple[Step, int, _Receive]]] = {}
    for step, function in by_step.items():
        for position, op in enumerate(ops[function]):
            source, held = op.attrs["source"], op.result.type
            sent_in = Step(Part(source, step.part.phase, op.attrs.get("sent_in", source)), step.microbatch)
            receive = _Receive(step, position, (held.shape, held.dtype, source, describe(op)))
            by_source.setdefault(source, []).append((sent_in, op.attrs.get("order", position), receive))
    steps = list(actions)
    turn = {step: index for index, step in enumerate(steps)}
    for source, pending in by_source.items():
        senders_turn = {step: index for index, step in enumerate(rows[source].steps)}
        earliest, posts = len(steps), []
        pending = [each for each in pending if not overlaps or each[0] in rows[source].starts]
        for sent_in, _, receive in sorted(pending, key=lambda each: (senders_turn[each[0]], each[1]), reverse=True):
            if overlaps and (ahead := step_to_post_in(rows, sent_in, receive.needed_in.part.rank)):
                earliest = min(earliest, turn[ahead])
            earliest = min(earliest, turn[receive.needed_in])
            posts.append((earliest, receive))
        for index, receive in reversed(posts):
            actions[steps[index]].posts.append(receive)
