"""Following the user's code as it is traced. What it reads gets a guard, and what no guard covers stops the trace."""

from __future__ import annotations

import contextlib
import logging
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, NoReturn

import torch

from apir.frontend.guards import allow_list
from apir.frontend.guards.allow_list import UnguardableObjects
from apir.frontend.guards.attribute_reads import EVERY_NAME, AttributeReads, is_taking_notes
from apir.frontend.guards.builtin_overrides import BuiltinOverrides, uncompiled_type
from apir.frontend.guards.bytecode import MUTATORS, CodeInfo, analyze, reachable, variables
from apir.frontend.guards.fingerprint import Fingerprint, Focus
from apir.frontend.guards.reads import Reads
from apir.frontend.guards.side_effects import (
    ARRAYS,
    CONTAINERS,
    StateRef,
    StateSnapshot,
    Writes,
    global_generators,
    reachable_tensors,
)
from apir.frontend.torch_internals import is_real
from apir.frontend.user_code import CodeOrigin, Unwatched, is_installed, is_own_module, origin_of_frame, running_line
from apir.signals import raise_if_interrupted

_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
_SEEDS_PYTHON = random.Random.seed.__code__
_LOGS, _ASKS_LOG_LEVEL = logging.Logger.handle.__code__, logging.Logger.isEnabledFor.__code__
_SPELLS_A_SYMBOL = torch.SymInt.__repr__.__code__
_LISTS_ATTRIBUTES = frozenset({"__dict__", "vars", "dir", "attrgetter", "methodcaller", "getmembers", "getattr_static"})
_GOES_TO_THE_CLASS = _LISTS_ATTRIBUTES - {"__dict__", "vars"}


class Stop(BaseException):
    """Ends a trace at a graph break. A model that caught it would run on unwatched, so it is no `Exception`."""


@dataclass
class _Stepped:
    """A frame that is followed an instruction at a time."""

    found: CodeInfo
    risky_names: set[str]
    returned: list[Any] = field(default_factory=list)
    line: int = 0
    """The one on which `returned` was."""


class CodeWatcher:
    """Before a function of the user's first runs, all that it mentions joins `reads` and each of the `snapshots`."""

    def __init__(self, state: Fingerprint, graph_break: Callable[..., Exception]) -> None:
        self._graph_break = graph_break
        self.reads, self._unguardable = Reads(state, self.keep, self._adopt), UnguardableObjects()
        self.state, self.writes = self.reads.state, Writes()
        self.attributes = AttributeReads(state.objects)
        self.builtins = BuiltinOverrides(
            {"type": uncompiled_type, "getattr": self._getattr, "hasattr": self._hasattr, "id": self._id}
        )
        self.original = StateSnapshot(self.writes.is_own, global_generators())
        self.snapshots = [self.original]
        self.user_calls = 0
        self.compares_tensors = self.hides_inference_mode = False
        self.ids_taken: set[int] = set()
        self.is_constant: Callable[[torch.Tensor], bool] = lambda _: True
        """Whether every call would compute the same values for the tensor."""
        self.on_entry: Callable[[FrameType], None] | None = None
        """It is given each frame of the user's that no other has called."""
        self.on_exception: Callable[[BaseException], None] | None = None
        """From when it is set, it is given each exception that the user's code may catch."""
        self._functions: dict[tuple[int, int], CodeInfo] = {}
        self._stepped: dict[FrameType, _Stepped] = {}
        self._is_stepping, self._is_stopped, self._depth = False, False, 0
        self._polluted: list[Any] = []
        self._import: FrameType | None = None
        self.reads.watch()

    def snapshot(self) -> StateSnapshot:
        """Of the state as it is now, and of what is found later as it is then."""
        self.snapshots.append(StateSnapshot(self.writes.is_own, self.original.contents))
        return self.snapshots[-1]

    def keep(self, refs: Iterable[StateRef]) -> None:
        refs = list(refs)
        for snapshot in self.snapshots:
            snapshot.extend(refs)

    def restore(self) -> None:
        with self.builtins:
            self.original.restore()
        for cached in self._polluted:
            cached.cache_clear()

    def focus(self) -> Focus | None:
        if id(object.__getattribute__) in self.state.numbers:
            return None  # Under another name, it goes round the notes too.
        names, owners = self.writes.names_set_on(self.state.objects)
        for owner in owners:
            self.attributes.note(owner, EVERY_NAME)
        return self.attributes.focus(names)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self._debugger, profiler = sys.gettrace(), sys.getprofile()
        self._depth, self._import = 0, None
        # Python 3.12 reports instructions only if some frame has asked for them before tracing starts.
        sys._getframe().f_trace_opcodes = True
        attributes = self.attributes.followed()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            attributes.close()
            self._step(False)
            self._stepped.clear()
            if hasattr(profiler, "enable"):
                profiler.enable()  # type: ignore[union-attr]

    def _stop(self, problem: str) -> NoReturn:
        self._graph_break(problem)
        # Python drops a hook that raises, and the model's clean-up code must be watched too.
        for frame, _ in traceback.walk_stack(None):
            if origin_of_frame(frame) is CodeOrigin.USER:
                frame.f_trace = self._on_instruction
                break
        self._is_stopped, self._is_stepping = True, False
        self._step(True)
        raise Stop

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "c_return":
            return
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
                self.reads.watch(arg)
                self._step(frame.f_back in self._stepped)
        elif event == "call":
            self._on_call(frame, origin_of_frame(frame))
        elif event == "return":
            self._on_return(frame, arg)
        elif event == "c_call" and origin_of_frame(frame) is not CodeOrigin.INTERNAL:
            self._on_builtin(frame, arg)

    def _on_call(self, frame: FrameType, source: CodeOrigin) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load":
            self._import = frame
        elif source is not CodeOrigin.INTERNAL:
            if source is CodeOrigin.LIBRARY:
                self._on_library(frame)
            found = self._functions.get((id(code), id(frame.f_globals))) or self._learn(frame, source)
            if source is CodeOrigin.USER:
                self._on_user(frame, found)
            is_at_risk = source is not CodeOrigin.LIBRARY and self._unguardable
            risky_names = self._unguardable.names_in(frame, found) if is_at_risk else set()
            if risky_names or (found.writes and not _serves_tracing(frame, source)):
                self._stepped[frame] = _Stepped(found, risky_names)
                self._step(True)  # First, for Python 3.13.
                frame.f_trace, frame.f_trace_opcodes = self._on_instruction, True
            self._follow_exceptions(frame)
        if self._is_stepping and frame not in self._stepped:
            self._step(False)

    def _follow_exceptions(self, frame: FrameType | None) -> None:
        if self.on_exception is None or frame is None or frame in self._stepped:
            return
        if frame.f_code.co_exceptiontable and origin_of_frame(frame) is CodeOrigin.USER:
            self._stepped[frame] = _Stepped(analyze(frame.f_code), set())
            self._step(True)
            frame.f_trace = self._on_instruction

    def _learn(self, frame: FrameType, source: CodeOrigin) -> CodeInfo:
        code, namespace = frame.f_code, frame.f_globals
        found = self._functions[id(code), id(namespace)] = analyze(code)
        self.attributes.note_code(code)
        if source is CodeOrigin.USER:
            self.builtins.install_for(code, namespace)
        if source is not CodeOrigin.LIBRARY:
            self.reads.learn(code, namespace)
        encloses = set(code.co_freevars) - {"__class__"}
        if source is CodeOrigin.USER and encloses and not self.reads.guards_closure_of(code):
            self._on_unguarded(f"apir cannot find the function {code.co_name}, to check the variables that it encloses")
        return found

    def _on_user(self, frame: FrameType, found: CodeInfo) -> None:
        raise_if_interrupted()
        self.user_calls += 1
        self._depth += 1
        if (name := frame.f_code.co_name).startswith("__") and frame.f_code.co_argcount:
            self.reads.read_special_method(variables(frame, frame.f_code.co_varnames[:1]), name)
        if self._depth == 1 and self.on_entry:
            self.on_entry(frame)
        if not _LISTS_ATTRIBUTES.isdisjoint(found.names):
            if self._unguardable and not is_installed(frame.f_code.co_filename):
                # A dotted name can lead anywhere.
                owners = self.state.objects if "attrgetter" in found.names else variables(frame, frame.f_locals)
                self._check(self._unguardable.held_by(owners))
            if not _lists_only_its_instance(frame, found):
                self._read_all_at_hand(frame, found)

    def _read_all_at_hand(self, frame: FrameType, found: CodeInfo) -> None:
        """The code takes attributes without naming them."""
        ends = [self.reads.value_of(frame.f_globals, chain) for chain in found.chains]
        for each in reachable([*variables(frame, frame.f_locals), *ends], found.names - _LISTS_ATTRIBUTES):
            if issubclass(type(each), ModuleType) and is_own_module(each.__name__):
                self._on_unguarded(f"it lists the variables of the module {each.__name__}. Name them, or use getattr")
            kind = each if isinstance(each, type) else type(each) if found.names & _GOES_TO_THE_CLASS else None
            if kind is not None and id(kind) in self.state.numbers:
                self.reads.read_all(kind)

    def _on_library(self, frame: FrameType) -> None:
        code = frame.f_code
        if problem := allow_list.BREAKING_CODE.get(id(code)):
            self._stop(problem)
        elif code is _LOGS or code is _ASKS_LOG_LEVEL:
            # What installed packages log are hints, which they mostly give once.
            logger = frame.f_locals["self"]
            if not logger.name.startswith("torch.") and not is_installed(running_line().file):
                if code is _LOGS:
                    self._stop(allow_list.LOGS)
                self.reads.ask(logging.Logger.isEnabledFor, logger, frame.f_locals["level"])
        elif code is _READS_ENVIRONMENT:
            self.reads.ask(os.environ.get, frame.f_locals["key"])
        elif code is _SEEDS_PYTHON and frame.f_locals["a"] is None:
            self._on_unguarded(allow_list.DRAWS_ENTROPY)
        elif code is _SPELLS_A_SYMBOL and origin_of_frame(frame.f_back) is CodeOrigin.USER:
            self._stop("it makes text of a size, which takes its value")

    def _on_return(self, frame: FrameType, value: Any) -> None:
        if found := self._functions.get((id(frame.f_code), id(frame.f_globals))):
            if origin_of_frame(frame) is CodeOrigin.USER:
                self._depth -= 1
                for names in found.compared:
                    self.compares_tensors |= all(isinstance(frame.f_locals.get(name), torch.Tensor) for name in names)
            if id(frame.f_code) in self.reads.caches:
                self._on_cached(self.reads.caches[id(frame.f_code)], value)
        self._follow_exceptions(frame.f_back)
        if self._stepped:
            self._stepped.pop(frame, None)
            if (caller := self._stepped.get(back := frame.f_back)) and back:  # type: ignore[arg-type]
                caller.returned = [*caller.returned, value] if caller.line == back.f_lineno else [value]
                caller.line = back.f_lineno
            self._step(caller is not None)

    def _on_cached(self, cached: Any, value: Any) -> None:
        """The function is about to keep its result, with which a program would not bother."""
        fakes = [each for each in reachable_tensors(value, self.state) if not is_real(each)]
        if not all(map(self.is_constant, fakes)):
            self._stop("it keeps a tensor in a functools cache. Keep it in a buffer")
        if fakes:
            self._polluted.append(cached)
        else:
            self.reads.watch(value)
            self._check(value)

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        name, receiver = function.__name__, function.__self__
        if origin_of_frame(frame) is CodeOrigin.USER:
            raise_if_interrupted()
        if name in MUTATORS and isinstance(receiver, (*CONTAINERS, *ARRAYS)):
            self.writes.note_method(receiver, name)
        elif isinstance(receiver, allow_list.GENERATORS) and (
            receiver is allow_list.PYTHONS or id(receiver) in self.state.numbers
        ):
            if not allow_list.is_excused(frame):
                self._on_unguardable(receiver, str(allow_list.problem_with_object(receiver)))
        elif problem := allow_list.problem_with_call(function):
            if not allow_list.is_excused(frame):
                self._on_unlisted_call(function, problem)
        elif allow_list.is_setting_of_torch(function):
            self.reads.ask(function)
        elif "inference" in name and self.hides_inference_mode and origin_of_frame(frame) is CodeOrigin.USER:
            self._on_unguarded("it asks about inference mode, which is off in a trace. Ask torch.is_grad_enabled()")

    def _step(self, is_wanted: bool) -> None:
        """Python traces all frames or none, and is much slower meanwhile."""
        if is_wanted != self._is_stepping:
            self._is_stepping = is_wanted
            sys.settrace((lambda *_: None) if is_wanted else self._debugger)

    def _on_instruction(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "exception" and self.on_exception:
            self.on_exception(arg[1])
        if event == "exception" and self._is_stopped:
            sys.setprofile(self._on_event)
        if event != "opcode" or (stepped := self._stepped.get(frame)) is None:
            return
        if write := stepped.found.writes.get(frame.f_lasti):
            self.writes.note_instruction(write, frame, stepped.returned)
        load = stepped.found.loads.get(frame.f_lasti) if stepped.risky_names else None
        if load and not stepped.risky_names.isdisjoint(load.names):
            self._check(self._unguardable.used_by(load, frame, stepped.found, stepped.returned))

    def _check(self, value: Any) -> Any:
        problem = self._unguardable.problem_with(value)
        if problem and type(value) is BuiltinFunctionType and allow_list.problem_with_call(value):
            self._on_unlisted_call(value, problem)
        # An installed package locks only its own state.
        elif problem and not (problem is allow_list.LOCKS and is_installed(running_line().file)):
            self._on_unguardable(value, problem)
        return value

    def _on_unguardable(self, value: Any, problem: str) -> None:
        self._stop(problem)

    def _on_unlisted_call(self, function: Any, problem: str) -> None:
        if not self._is_lenient() or problem is allow_list.SENDS or allow_list.may_act(function):
            self._stop(problem)

    def _on_unguarded(self, problem: str) -> None:
        """What harms nothing, but could differ at the next call."""
        if not self._is_lenient():
            self._stop(problem)

    def _is_lenient(self) -> bool:
        """Whether the graph will never run, so that only harm matters."""
        return self._is_stopped

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        self._note_attribute(owner, name)
        return self._check(getattr(owner, name, *default))

    def _hasattr(self, owner: Any, name: str) -> bool:
        self._note_attribute(owner, name)
        return hasattr(owner, name)

    def _id(self, value: Any) -> int:
        self.compares_tensors |= isinstance(value, torch.Tensor)
        self.ids_taken.add(id(value))
        return id(value)

    def _note_attribute(self, owner: Any, name: str) -> None:
        if type(name) is str and self._import is None:
            with Unwatched():
                self.attributes.note(owner, name)
                self.reads.read_attribute(owner, name)

    def _adopt(self, objects: list[Any]) -> None:
        self.writes.note_held(objects)
        self._unguardable.adopt(objects, self.reads.found.values())


def _lists_only_its_instance(frame: FrameType, found: CodeInfo) -> bool:
    """As `self.__dict__` does, all of which is guarded."""
    first = frame.f_code.co_varnames[:1]
    loads = [load for load in found.loads.values() if not _LISTS_ATTRIBUTES.isdisjoint(load.names)]
    is_instance = not any(issubclass(type(each), type | ModuleType) for each in variables(frame, first))
    return is_instance and all(load.names == ("__dict__",) and load.owner == first for load in loads)


def _serves_tracing(frame: FrameType, source: CodeOrigin) -> bool:
    """Whether it is a library's, such as `contextlib`'s, and apir or PyTorch's internals have called it."""
    caller: FrameType | None = frame
    while source is CodeOrigin.LIBRARY and caller is not None and caller.f_code.co_name != "__setattr__":
        caller = caller.f_back
        source = CodeOrigin.LIBRARY if caller is not None and is_taking_notes(caller) else origin_of_frame(caller)
    return source is CodeOrigin.INTERNAL
