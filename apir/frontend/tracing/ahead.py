"""Functions of the model that run ahead of the program, as Python.

Code that walks over its inputs' values, as for the positions of pictures in a text, runs other ops for every batch. If
a function does nothing but make tensors from values that need no weights, the prologue calls it, and the program takes
its results as arguments.
"""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.guards.bytecode import CodeInfo
from apir.frontend.guards.fingerprint import Fingerprint
from apir.frontend.guards.side_effects import StateSnapshot, state_refs_in
from apir.frontend.guards.watcher import CodeWatcher
from apir.frontend.history import Site
from apir.frontend.prologue import HOST, Ref
from apir.frontend.structure import flatten
from apir.frontend.tracing.ahead_call import AheadCall, outline
from apir.frontend.tracing.dependence import NOT_AHEAD, NOTHING, Memory, On, Traced, mapped
from apir.frontend.tracing.dynamic_shapes import summary
from apir.frontend.tracing.values import Reading, ValueRecorder
from apir.frontend.user_code import Unwatched
from apir.ir.graph import Location

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ATOMS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class CannotRunAhead(Error):
    """A function that was to run ahead cannot. The trace starts again without it."""


class _Entered(NamedTuple):
    frame: FrameType
    number: int
    """Among the calls of its code."""
    nodes: int
    guards: int


class _Running(NamedTuple):
    entered: _Entered
    call: AheadCall
    leaves: list[Any]
    on: On
    values: dict[int, tuple[Tensor, Tensor]]
    """By the `id` of a fake tensor, that and its values."""
    snapshots: list[StateSnapshot]


class AheadFunctions:
    """It finds the calls that could run ahead. Those that `reading` names get the call's data, and record nothing."""

    def __init__(
        self, recorder: ValueRecorder, reading: Reading, watcher: Callable[[], CodeWatcher], state: Fingerprint
    ) -> None:
        self._recorder, self._reading, self._watcher, self._state = recorder, reading, watcher, state
        self.found: dict[Site, list[Site]] = {}
        """With the reads that each makes."""
        self.shapes: dict[Site, tuple[int, ...]] = {}
        """Of their results."""
        self._running: _Running | None = None
        self.begin_call(None)

    def begin_call(self, start: StateSnapshot | None) -> None:
        """A function can run ahead only while the model's state is still as in `start`."""
        self._start, self._calls, self._stack = start, Counter[int](), list[_Entered]()

    def close(self) -> None:
        del self._reading, self._start, self._state

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def on_entry(self, frame: FrameType) -> None:
        recorder, code = self._recorder, frame.f_code
        if self._running:
            self._running.call.codes[code] = frame.f_globals
        if code.co_flags & _RESUMABLE or code.co_freevars or recorder.scope.outer or recorder.is_backward:
            return
        self._calls[id(code)] += 1
        entered = _Entered(frame, self._calls[id(code)], len(recorder.graph.nodes), len(recorder.guards))
        self._stack.append(entered)
        if self._reading.functions and not self._running and _site(entered) in self._reading.functions:
            with internals.without_function_modes():
                self._running = self._begin(entered)

    def on_return(self, frame: FrameType, value: Any) -> None:
        if not self._stack or self._stack[-1].frame is not frame:
            return
        entered = self._stack.pop()
        if self._running and self._running.entered is entered:
            running, self._running = self._running, None
            with internals.without_function_modes():
                self._end(running, value)
        elif len(self._recorder.guards) > entered.guards:
            with internals.without_function_modes():
                self._consider(entered, value)

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A function of PyTorch, for one that is running ahead."""
        assert self._running is not None
        values = self._running.values

        def real(item: Any) -> Any:
            if isinstance(item, Tensor) and not internals.is_real(tensor := self._recorder.fake_args.behind(item)):
                if id(tensor) not in values:  # The function has made it in a way that no mode sees.
                    traced = self._recorder.traced(tensor)
                    assert traced is not None
                    values[id(tensor)] = tensor, self._recorder.evaluate(traced).clone()
                return values[id(tensor)][1]
            return HOST if type(item) is torch.device else item

        with Unwatched(), internals.untraced():
            args, kwargs = mapped(real, (args, kwargs))
            return function(*args, **kwargs)

    def _consider(self, entered: _Entered, value: Any) -> None:
        recorder, dependence = self._recorder, self._recorder.dependence
        results = [each for each in flatten(value, ())[1] if each is not None]
        if not results or not all(isinstance(each, Tensor) and not each.requires_grad for each in results):
            return
        nodes = [recorder.node_of(each) for each in results]
        dependence.catch_up()
        inside = set(itertools.islice(reversed(recorder.graph.nodes), len(recorder.graph.nodes) - entered.nodes))
        if any(dependence.op_depends_on(node) & (NOT_AHEAD | On.STATE | On.LARGE) for node in inside):
            return
        # The caller may write to a result, and no other tensor would see that.
        outside = {id(dependence[x].memory) for x in recorder.graph.nodes if x not in inside and "geometry" in x.meta}
        memories = {id(dependence[node].memory) for node in nodes}
        if len(memories) < len(nodes) or memories & outside:
            return
        self.found[site := _site(entered)] = list(recorder.numbers)[entered.guards :]
        for index, each in enumerate(results):
            self.shapes[_result_site(site, index)] = summary(tuple(each.shape))
            self._reading.devices[_result_site(site, index)] = each.device

    def _begin(self, entered: _Entered) -> _Running | None:
        recorder, watcher, frame = self._recorder, self._watcher(), entered.frame
        given = _arguments_of(frame)
        # The objects of the call's state are looked up at each call, and any other is built anew.
        tree, originals = flatten(given, self._state.numbers)
        leaves = list(originals)
        on, values = NOTHING, {}
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                leaves[index] = traced = recorder.traced(leaf)
                if traced is None or not traced.is_ahead or traced.on & On.LARGE or leaf.requires_grad:
                    return None
                on |= traced.on
            elif type(leaf) not in _ATOMS and id(leaf) not in self._state.numbers:
                return None
        if self._start is not None and self._start.changes():
            return None
        with internals.untraced():
            for leaf, traced in zip(originals, leaves):
                if isinstance(leaf, Tensor):
                    fake = recorder.fake_args.swap(leaf)
                    values[id(fake)] = fake, recorder.evaluate(traced).clone()
            reached = Fingerprint(watcher.state)
            start = len(reached.objects)
            reached.add(given)
            local = StateSnapshot(lambda *_: True, (ref for x in reached.objects[start:] for ref in state_refs_in(x)))
        call = AheadCall(FunctionType(frame.f_code, frame.f_globals), tree, {frame.f_code: frame.f_globals})
        return _Running(entered, call, leaves, on, values, [watcher.snapshot(), local])

    def _end(self, running: _Running, value: Any) -> None:
        recorder, dependence, site = self._recorder, self._recorder.dependence, _site(running.entered)
        self._watcher().snapshots.remove(running.snapshots[0])
        with internals.untraced():
            tree, results = flatten(value, ())
            tensors = [each for each in results if each is not None]
            is_real = tensors and all(isinstance(each, Tensor) and internals.is_real(each) for each in tensors)
            writes = any(internals.is_written(real) for _, real in running.values.values())
            if not is_real or writes or any(snapshot.changes() for snapshot in running.snapshots):
                self._reading.history.static.add(site)
                recorder.graph_break(f"{running.call.function.__name__} cannot run ahead", CannotRunAhead)
                return
            running.call.result = outline(tree, results)
        leaves = [
            each if type(each) in (*_ATOMS, Traced) else Traced(dependence.source(each), Memory(), NOTHING)
            for each in running.leaves
        ]
        step = dependence.step(running.call, tuple(leaves), {})
        for index, real in enumerate(tensors):
            traced, own = Traced(Ref(step, index), Memory(), running.on | On.INPUTS), _result_site(site, index)
            operand = recorder.add_operand(traced, real, self._reading.devices[own], own)
            recorder.fake_args.stand_in(real, operand.clone())


class FunctionWatcher(CodeWatcher):
    functions: AheadFunctions

    def _on_user(self, frame: FrameType, found: CodeInfo) -> None:
        super()._on_user(frame, found)
        self.functions.on_entry(frame)

    def _on_return(self, frame: FrameType, value: Any) -> None:
        self.functions.on_return(frame, value)
        super()._on_return(frame, value)


def _site(entered: _Entered) -> Site:
    code: CodeType = entered.frame.f_code
    return Site(Location(code.co_filename, code.co_firstlineno), (code, entered.number))


def _result_site(site: Site, index: int) -> Site:
    return Site(site.line, (site.which, index))


def _arguments_of(frame: FrameType) -> tuple[list[Any], dict[str, Any]]:
    """Of a function that has just been called."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = [*(values[name] for name in names[:count]), *(values[rest] if rest else ())]
    return args, {name: values[name] for name in names[count:]} | (values[keywords] if keywords else {})
