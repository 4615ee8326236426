"""A lowered module as generated code, and the loop that takes each rank through its row of the schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module, Role
from apir.passes.prune import is_absent, prune
from apir.passes.schedules import Step, settled_before, steps_of
from apir.runtime.codegen import functions_of, generate, python_name
from apir.runtime.comm import Pending, Steps, World
from apir.runtime.rank import Rank
from apir.runtime.resharding import Pieces, replicas
from apir.runtime.torch_internals import bare_kernels

FORWARD, BACKWARD, BOTH = ("forward",), ("backward",), ("forward", "backward")
_Script = list[tuple[Step, Callable[..., Steps[None]] | None]]


@dataclass
class Memory:
    """What one rank's functions hand to each other."""

    slots: dict[str, Any] = field(default_factory=dict)
    saved: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))

    def copy(self) -> Memory:
        return Memory(dict(self.slots), defaultdict(dict, {index: dict(held) for index, held in self.saved.items()}))


class Executable:
    def __init__(self, module: Module, world: World, device: torch.device, draws_whole: bool = False) -> None:
        self.module, self.world, self.device, self._draws_whole = module, world, device, draws_whole
        self.run_attrs = next(op.attrs for op in module.entry.ops if op.name == "pipe.run")
        self._functions = {rank: functions_of(module, rank) for rank in world.ranks}
        self._holders = [replicas(world, result.type) for result in module.entry.results]
        self._scripts: dict[tuple[int, Sequence[str], frozenset[int]], _Script] = {}

    def new_memories(self) -> dict[int, Memory]:
        return {rank: Memory() for rank in self.world.ranks}

    def run(
        self, memories: Mapping[int, Memory], args: Mapping[int, Pieces], directions: Sequence[str]
    ) -> dict[int, Pieces]:
        """Run forward, backward or both on the given arguments, and return those results that they give, by number."""
        entry = self.module.entry
        present = frozenset(index for index in args if entry.args[index].attrs.get("role") == Role.TANGENT)
        for index, pieces in args.items():
            for rank, piece in pieces.items():
                memories[rank].slots[f"arg{index}"] = piece
        scripts = {rank: self._script(rank, directions, present) for rank in memories}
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

    def _follow(self, number: int, script: _Script, memory: Memory) -> Steps[None]:
        rank = Rank(self.world, number, self.device, self.module.microbatches)
        rank.draws_whole = self._draws_whole
        sends: dict[Step, list[Pending[None]]] = {}
        for step, function in script:
            for send in sends.pop(settled_before(step, self.module.stage_count), ()):
                yield from send.wait()
            if function is not None:
                rank.begin(step.microbatch)
                yield from function(rank, memory.slots, memory.saved[step.microbatch])
                sends[step] = rank.sends
            if step.phase == "backward":
                memory.saved.pop(step.microbatch, None)
        for send in (send for each in sends.values() for send in each):
            yield from send.wait()

    def _script(self, rank: int, directions: Sequence[str], present: frozenset[int]) -> _Script:
        if (rank, directions, present) not in self._scripts:
            functions = [
                prune(function, present) if function.attrs["phase"].startswith("backward") else function
                for function in self._functions[rank]
                if function.attrs["phase"].startswith(tuple(directions))
            ]
            namespace: dict[str, Any] = {}
            exec(compile(generate(functions), f"<apir rank {rank}>", "exec"), namespace)
            by_step = {
                Step(function.attrs["phase"], microbatch): namespace[python_name(function)]
                for function in functions
                for microbatch in function.attrs["microbatches"]
            }
            row = self.run_attrs["schedule"][self.module.mesh.coordinates(rank).get(STAGE_AXIS, 0)]
            self._scripts[rank, directions, present] = [(step, by_step.get(step)) for step in steps_of(row, directions)]
        return self._scripts[rank, directions, present]
