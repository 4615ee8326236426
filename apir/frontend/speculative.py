"""Speculative traces of a call that has a graph break, which go on past it by making data up.

Their graphs never run. They only show how the weights are used, so that eager fallback can choose their layouts.
"""

from __future__ import annotations

import contextlib
import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import isroutine
from types import FrameType
from typing import Any, NamedTuple

import numpy
import torch
from torch import fx

from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.graph_break import GraphBreak
from apir.frontend.guards.allow_list import GENERATORS, PYTHONS
from apir.frontend.guards.bytecode import CodeInfo, analyze
from apir.frontend.guards.checks import steps
from apir.frontend.guards.fingerprint import Fingerprint
from apir.frontend.guards.invocation import Invocation
from apir.frontend.guards.side_effects import reachable_tensors
from apir.frontend.guards.watcher import CodeWatcher
from apir.frontend.importer.function import assemble
from apir.frontend.inner_tensors import flat_parameters
from apir.frontend.patches import as_ordinary_tensors, swapped_in_functions, tracing_settings
from apir.frontend.tracing.fake_tensors import READING_DATA, FakeArgs, FakeSubstitution
from apir.frontend.tracing.recorder import Recorder
from apir.frontend.tracing.trace import Trace
from apir.frontend.user_code import CodeOrigin, running_line
from apir.ir.graph import Location
from apir.ir.interface import Role
from apir.ir.mesh import Mesh
from apir.ir.module import Module
from apir.overrides import overridden

MAX_ATTEMPTS = 6
_NUMPYS = numpy.random.rand.__self__  # type: ignore[attr-defined]
MAX_REPEATS = 1000


class SpeculativeTrace(NamedTuple):
    module: Module
    tensors: list[torch.Tensor]
    """For the module's leading arguments."""
    parameters: set[int]
    """The `id` of each that it uses."""
    is_certain: bool
    """Whether it is the whole call, with nothing guessed."""


def speculative_traces(invocation: Invocation, mesh: Mesh, device: torch.device) -> list[SpeculativeTrace]:
    """Ways through the model, until they have used every parameter. The one that uses most is first."""
    found: list[SpeculativeTrace] = []
    missing = set(map(id, flat_parameters(invocation.model).values()))
    unusual: dict[Location, bool] = {}
    otherwise = False
    for attempt in range(MAX_ATTEMPTS):
        speculation = Speculation(unusual, otherwise)
        with overridden(logging.Logger, "handle", lambda *_: None):
            trace = _PartialTrace(invocation, mesh, device, speculation, attempt)
        is_only_way = speculation.last is None and not trace.watcher.draws
        # What the IR cannot hold, or a graph that broke off inside an op, gives no result.
        with contextlib.suppress(Error, KeyError):
            function, fake_args = assemble(trace, False, device)
            used = {id(each.real) for each in fake_args if each.role == Role.PARAMETER}
            tensors = [each.real for each in fake_args]
            found.append(SpeculativeTrace(Module(mesh, function), tensors, used, is_only_way and trace.is_complete))
            missing -= used
        if is_only_way or not missing:
            break
        if trace.is_complete or speculation.last is None:
            otherwise = not otherwise
        else:
            unusual[speculation.last[0]] = not speculation.last[1]
    return sorted(found, key=lambda each: -len(each.parameters))


class _SpeculativeWatcher(CodeWatcher):
    """It lets the code read anything and draw from generators of its own, and stops it before it does harm."""

    def __init__(self, state: Fingerprint, graph_break: Any, speculation: Speculation, seed: int) -> None:
        super().__init__(state, graph_break)
        self.builtins.replacements["print"] = lambda *args, **kwargs: None
        self.draws, self._speculation = False, speculation
        self._generators = {id(PYTHONS): random.Random(seed), id(_NUMPYS): numpy.random.RandomState(seed)}

    def _learn(self, frame: FrameType, source: CodeOrigin) -> CodeInfo:
        for chain in analyze(frame.f_code).chains if source is CodeOrigin.USER else ():
            *_, (holder, name) = steps(frame.f_globals, chain)
            method = holder.get(name) if type(holder) is dict else None
            if isroutine(method) and id(getattr(method, "__self__", None)) in self._generators:
                self.builtins.enter_context(overridden(holder, name, partial(self._draw, method)))
        return super()._learn(frame, source)

    def _draw(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self.draws = True
        if method.__self__ is PYTHONS and method.__name__ == "random":
            return 0.0 if self._speculation.is_unusual() else 0.999
        return getattr(self._generators[id(method.__self__)], method.__name__)(*args, **kwargs)

    def _on_unguardable(self, value: Any, problem: str) -> None:
        # Putting a generator back would undo another thread's draws.
        if not (self.writes.is_alone and isinstance(getattr(value, "__self__", value), GENERATORS)):
            self._stop(problem)
        self.draws = True

    def _is_lenient(self) -> bool:
        return True


class _PartialTrace(Trace):
    """Forward alone, as far as it gets."""

    watcher: _SpeculativeWatcher

    def __init__(
        self, invocation: Invocation, mesh: Mesh, device: torch.device, speculation: Speculation, seed: int
    ) -> None:
        self._speculation, self._seed = speculation, seed
        super().__init__(invocation, mesh, device, range(len(invocation.inputs)))

    def _modes(self) -> tuple[Recorder, FakeSubstitution]:
        recorder = _SpeculativeRecorder(self.fake_args, self._paths, self._speculation)
        return recorder, _SpeculativeSubstitution(self.fake_args, GraphBreak)

    def _new_watcher(self, state: Fingerprint) -> CodeWatcher:
        return _SpeculativeWatcher(state, self._recorder.graph_break, self._speculation, self._seed)

    def _run(self) -> None:
        self._prepare()
        returned, self.is_complete = [], False
        # A guess may lead where the real call never goes, such as to an exit on an infinite loss.
        with contextlib.suppress(Exception, SystemExit):
            tensors = reachable_tensors(self._forward(), self._invocation.state)
            returned, self.is_complete = [self._recorder.node_of(tensor) for tensor in tensors], True
        graph = self._recorder.graph
        ends = [node for node in graph.nodes if _is_end(node)]
        self.outputs, self.views = list(dict.fromkeys([*returned, *ends])), {}
        self.end_of_forward = graph.placeholder("end_of_forward")
        self.nodes = list(graph.nodes)


def _is_end(node: fx.Node) -> bool:
    """Whether a tensor goes into no other. It may be what the model keeps, or branches on."""
    if "geometry" not in node.meta or node.op == "placeholder":
        return False
    source: Any = node.args[0]
    return not any(user.users for result in source.users for user in result.users)


class Speculation:
    """Answers, by line, to what the model asks of its data. The usual one is no: most checks look for trouble."""

    def __init__(self, unusual: Mapping[Location, bool], otherwise: bool) -> None:
        self._unusual, self._otherwise = unusual, otherwise
        self.last: tuple[Location, bool] | None = None
        self._repeats: Counter[Location] = Counter()

    def is_unusual(self) -> bool:
        """A line that asks again and again gets both answers in turn, so that its loop ends."""
        line = running_line()
        self.last = line, self._unusual.get(line, self._otherwise)
        self._repeats[line] += 1
        if self._repeats[line] > MAX_REPEATS:
            raise GraphBreak(f"no guess ends the loop at {line}")
        return self.last[1] != (self._repeats[line] % 3 == 0)

    def note_progress(self) -> None:
        self._repeats.clear()


class _SpeculativeRecorder(Recorder):
    def __init__(self, fake_args: FakeArgs, module_paths: dict[int, str], speculation: Speculation) -> None:
        super().__init__(fake_args, module_paths)
        self._speculation = speculation

    def add_placeholder(self, tensor: torch.Tensor) -> fx.Node:
        if self.fake_args.by_fake[id(tensor)].role == Role.PARAMETER:
            self._speculation.note_progress()
        return super().add_placeholder(tensor)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        return super()._record(op, args, {name: value for name, value in kwargs.items() if name != "generator"})

    def _read_value(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_unusual = self._speculation.is_unusual()
        if op is not internals.READS_A_NUMBER or args[0].dtype == torch.bool:
            return is_unusual
        return (float if args[0].is_floating_point() else int)(not is_unusual)

    def _shape_by_data(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Masks keep everything. To the graph, the results are further inputs."""
        with internals.untraced():
            args, kwargs = fx.node.map_aggregate((args, kwargs), _ones)
            results = op(*args, **kwargs)
        if isinstance(results, torch.Tensor):
            return self.fake_args.make(results, Role.INPUT, []).fake
        return tuple(self.fake_args.make(each, Role.INPUT, []).fake for each in results)


class _SpeculativeSubstitution(FakeSubstitution):
    """It follows every branch of `torch.cond`, and leaves out what is a graph break to `FakeSubstitution`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in READING_DATA:
            with internals.untraced():
                return function(_ones(args[0]).contiguous(), *args[1:], **kwargs or {})
        if function is internals.COND:
            with self:
                return [branch(*args[3]) for branch in args[1:3]][0]  # noqa: RUF015
        if function is internals.WHILE_LOOP:
            with self:
                args[0](*args[2], *args[3])
                return args[1](*args[2], *args[3])
        try:
            return super().__torch_function__(function, types, args, kwargs)
        except GraphBreak:
            return None


def fake_call(function: Callable[..., Any], operands: Sequence[Any], device: torch.device) -> tuple[Any, list[Any]]:
    """What a function without side effects returns, without data, and the operands and other tensors that it uses."""
    fake_args = FakeArgs(device)
    substitution = _SpeculativeSubstitution(fake_args, GraphBreak)
    with (
        tracing_settings(device),
        swapped_in_functions(fake_args.swap),
        as_ordinary_tensors(),
        fake_args.fake_mode,
        substitution,
    ):
        returned = function(*fake_args.swap(tuple(operands)))
    return returned, [each.real for each in fake_args.by_fake.values()]


def _ones(item: Any) -> Any:
    return torch.ones((), dtype=item.dtype, device="cpu").expand(item.shape) if isinstance(item, torch.Tensor) else item
