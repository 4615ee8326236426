"""A lowered module as generated code, and the loop that takes each rank through its row of the schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from apir.codegen.python import functions_of
from apir.comm import Pending, Steps, World
from apir.comm.rank import Kept, Rank
from apir.comm.resharding import LocalShards, replicas
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module, Role
from apir.ir.sizes import Values
from apir.passes.lowering.prune import is_absent, prune
from apir.runtime.saved import Hooks, Store
from apir.runtime.scripts import Line, Script
from apir.runtime.torch_internals import bare_kernels
from apir.schedule.steps import Step, rows_of
from apir.schedule.virtual_stages import parse_schedule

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
    def __init__(self, module: Module, world: World, device: torch.device, draws_whole: bool = False) -> None:
        self.module, self.world, self.device, self._draws_whole = module, world, device, draws_whole
        self.run_attrs = next(op.attrs for op in module.entry.ops if op.name == "pipe.run")
        self.schedule = parse_schedule(self.run_attrs["schedule"])
        self._functions = {rank: functions_of(module, rank) for rank in world.ranks}
        self._holders = [replicas(world, result.type) for result in module.entry.results]
        self._scripts: dict[tuple[int, Sequence[str], frozenset[int]], Script] = {}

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
        self, memories: Mapping[int, Memory], args: Mapping[int, LocalShards], directions: Sequence[str]
    ) -> dict[int, LocalShards]:
        """Run forward, backward or both on the given arguments, and return those results that they give, by number."""
        entry = self.module.entry
        present = frozenset(index for index in args if entry.args[index].attrs.get("role") == Role.TANGENT)
        for index, pieces in args.items():
            for rank, piece in pieces.items():
                memories[rank].slots[f"arg{index}"] = piece
        scripts = {rank: self._script(rank, directions, present).lines(each.sizes) for rank, each in memories.items()}
        if self.module.options.get("hierarchical"):
            self.world.nodes()
        with bare_kernels():
            self.world.run({rank: self._follow(rank, scripts[rank], memory) for rank, memory in memories.items()})
        results = {}
        for index, attrs in enumerate(entry.result_attrs):
            direction = "backward" if attrs.get("role") == Role.GRADIENT else "forward"
            if direction in directions and not is_absent(attrs, present):
                groups = self._holders[index]
                held = {rank: memories[rank].slots.pop(f"result{index}") for group in groups for rank in group}
                results[index] = {rank: held[group[0]] for group in groups for rank in group}
        return results

    def _follow(self, number: int, script: list[Line], memory: Memory) -> Steps[None]:
        rank = Rank(self.world, number, self.device)
        rank.draws_whole, rank.kept = self._draws_whole, memory.kept
        sends: dict[Step, list[Pending[None]]] = {}
        posted: dict[Step, dict[int, Pending[Tensor]]] = defaultdict(dict)
        for line in script:
            for message in line.posts:
                posted[message.needed_in][message.position] = rank.start_recv(*message.arguments)
            for earlier in line.settles:
                yield from _wait_for_each(sends.pop(earlier, []))
            step = line.step
            if line.code is not None:
                rank.begin(step.microbatch, line.ends_part, posted.pop(step, {}))
                yield from line.code(rank, memory.slots, memory.saved[step.microbatch])
                sends[step] = rank.sends
            if line.ends_microbatch:
                memory.saved.pop(step.microbatch, None)
        for each in sends.values():
            yield from _wait_for_each(each)

    def _script(self, rank: int, directions: Sequence[str], present: frozenset[int]) -> Script:
        if (rank, directions, present) not in self._scripts:
            functions = [
                prune(function, present) if function.attrs["phase"].startswith("backward") else function
                for function in self._functions[rank]
                if function.attrs["phase"].startswith(tuple(directions))
            ]
            rows, stage = rows_of(self.schedule, directions), self.module.mesh.coordinates(rank).get(STAGE_AXIS, 0)
            self._scripts[rank, directions, present] = Script(
                functions, rows, stage, f"<apir rank {rank}>", self.module.sizes
            )
        return self._scripts[rank, directions, present]


def _wait_for_each(sends: list[Pending[None]]) -> Steps[None]:
    for send in sends:
        yield from send.wait()
