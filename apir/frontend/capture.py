"""From one call of a model to a module of the IR, and from that module's results back to what the model returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from apir.errors import Error
from apir.frontend.annotate import ACTIVE
from apir.frontend.assembly import assemble
from apir.frontend.guards import Guards
from apir.frontend.invocation import Invocation
from apir.frontend.structure import unflatten
from apir.frontend.torch_internals import members_of, memory_range
from apir.frontend.trace import Trace
from apir.ir.mesh import Mesh
from apir.ir.module import Module, Role


def capture(invocation: Invocation, mesh: Mesh, rng: str, device: torch.device) -> Capture:
    if rng not in ("fast", "exact"):
        raise Error(f'rng is "fast" or "exact", not {rng!r}')
    return Capture(invocation, mesh, rng == "exact", torch.device(device))


def is_capturing() -> bool:
    return ACTIVE.get() is not None


class _Output(NamedTuple):
    number: int


class Capture:
    """It serves every invocation that has the same key and for which it `holds`."""

    def __init__(self, invocation: Invocation, mesh: Mesh, is_exact: bool, device: torch.device) -> None:
        trace = Trace(invocation, mesh, device)
        self._guards = Guards(trace.watcher.reads.values(), invocation.state)
        function, stand_ins = assemble(trace, is_exact, device)
        self.module = Module(mesh, function)
        self.module.bound = {number: each.real for number, each in enumerate(stand_ins) if each.role != Role.INPUT}
        self.has_custom_backward = trace.has_custom_backward

        numbers = self._guards.extend(invocation.state).numbers
        self._sources = [numbers.get(id(real), real) for real in self.module.bound.values()]
        """For each argument that is no input, its number among the state's objects, or else the tensor itself."""
        count = len(invocation.state.objects)
        self._reads_globals = any(isinstance(source, int) and source >= count for source in self._sources)
        self._names = [arg.name for arg in function.args]
        self._rebound = {
            stand_ins.index(old): (numbers[id(module)], name) for old, (module, name, _) in trace.rebound.items()
        }
        updated = [attrs["of"] for attrs in function.result_attrs if attrs["role"] == Role.UPDATE]
        self._written = [number for number in updated if number not in self._rebound]
        self._tree = trace.tree
        outputs = {node: _Output(number) for number, node in enumerate(trace.outputs)}
        self._leaves = [outputs[leaf] if isinstance(leaf, fx.Node) else leaf for leaf in trace.leaves]
        self._settled = [change._replace(value=None) for change in trace.settled]
        # These very objects are returned or changed, so equal ones will not do.
        named = [*self._leaves, *(change.place.owner for change in self._settled)]
        self._pinned = [(numbers[id(each)], each) for each in named if numbers.get(id(each), -1) >= 0]
        self._pinned = [pair for pair in self._pinned if not invocation.first_argument_object <= pair[0] < count]

    def holds(self, invocation: Invocation) -> bool:
        """Whether the globals, closure values and class attributes that the model's code read are as they were."""
        state = self._guards.check(invocation.state)
        return state is not None and all(state.objects[number] is each for number, each in self._pinned)

    def arguments(self, invocation: Invocation) -> list[torch.Tensor]:
        """The live tensors for the parameters, buffers, constants and inputs."""
        objects = (self._guards.extend(invocation.state) if self._reads_globals else invocation.state).objects
        tensors = [objects[source] if isinstance(source, int) else source for source in self._sources]
        tensors += invocation.inputs
        if self._written:
            self._check_that_writes_are_private(tensors)
        return tensors

    def apply_update(self, invocation: Invocation, arg_number: int, tensor: torch.Tensor) -> None:
        if arg_number in self._rebound:
            number, name = self._rebound[arg_number]
            members_of(vars(invocation.state.objects[number]))[1][name] = tensor.detach()
            return
        if arg_number >= len(self._sources):
            target = invocation.inputs[arg_number - len(self._sources)]
        elif isinstance(target := self._sources[arg_number], int):
            target = (self._guards.extend(invocation.state) if self._reads_globals else invocation.state).objects[target]
        with torch.no_grad():
            target.copy_(tensor)

    def output(self, invocation: Invocation, tensors: Any) -> Any:
        """What the model returns, around the `output` results. It also sets what the model sets on its first call."""
        leaves = (tensors[leaf.number] if type(leaf) is _Output else leaf for leaf in self._leaves)
        returned, values = unflatten(self._tree, leaves.__next__)
        for change, value in zip(self._settled, values):
            change._replace(value=value).apply()
        return returned

    def _check_that_writes_are_private(self, tensors: list[torch.Tensor]) -> None:
        """Each argument was traced with memory of its own, so a write to one must not show in another."""
        ranges = sorted((*memory_range(tensor), number) for number, tensor in enumerate(tensors) if tensor.numel())
        written = set(self._written)
        for index, (_, end, number) in enumerate(ranges):
            for start, _, other in (ranges[later] for later in range(index + 1, len(ranges))):
                if start >= end:
                    break
                if number in written or other in written:
                    raise Error(
                        f"{self._names[number]!r} and {self._names[other]!r} share memory, and the model writes to "
                        "one of them. Pass a clone"
                    )
