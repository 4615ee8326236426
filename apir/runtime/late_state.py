"""Backward code of the user's reads Python's state when backward runs, and that may have changed since forward."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from torch import Tensor

from apir.errors import Error
from apir.frontend.capture import Capture
from apir.frontend.fingerprint import Fingerprint
from apir.frontend.invocation import Invocation
from apir.frontend.lock import LOCK
from apir.runtime.call import Call
from apir.runtime.comm.meeting import user_line
from apir.runtime.program import Program
from apir.runtime.tensor import version_of, wrap
from apir.signals import signals_held

MAX_BACKWARDS = 8
"""That one program keeps, for other states."""
Build = Callable[[Capture, Sequence[Tensor]], Program]
_BACKWARDS: WeakKeyDictionary[Program, deque[tuple[list[Any], Capture, Program | None]]] = WeakKeyDictionary()


class GuardedCall(Call):
    """If backward's state has changed, forward runs once more, in a program whose backward is traced for that state."""

    def __init__(self, invocation: Invocation, build: Build, program: Program, tensors: Sequence[Tensor], *rest: Any):
        super().__init__(program, tensors, *rest)
        self._guarded = None
        if program.capture.has_backward_python:
            versions = {number: version_of(tensors[number]) for number in program.capture.late}
            held = program.capture.held_by_backward(invocation)
            self._guarded = invocation, build, list(tensors), rest, versions, held

    def backward(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        with LOCK:
            if self._guarded is None or (changed := self._changed()) is None:
                return super().backward(incoming)
            return self._backward_of(*changed, incoming)

    def _release(self) -> None:
        super()._release()
        self._guarded = None if self._is_spent else self._guarded

    def _changed(self) -> tuple[Program, list[Tensor]] | None:
        """The program for backward and its arguments, unless they are those of forward."""
        assert self._guarded is not None
        invocation, _, tensors, _, versions, _ = self._guarded
        now, own = invocation.again(), self._program.capture
        replaced = None
        if now.state.items == invocation.state.items and own.holds(now):
            present = own.arguments(now)
            replaced = [number for number in own.early if present[number] is not tensors[number]]
        capture, program = (own, None) if replaced == [] else self._backward_for(now)
        present = capture.arguments(now)
        if program is None:
            found = {old: present[new] for old, new in zip(own.late, capture.late)}
            if all(each is tensors[old] and version_of(each) == versions[old] for old, each in found.items()):
                return None
        return program or self._program, self._arguments(capture, present)

    def _arguments(self, capture: Capture, present: Sequence[Tensor]) -> list[Tensor]:
        """Those of forward as they were then, and the others as they are."""
        assert self._guarded is not None
        own, tensors = self._program.capture, list(self._guarded[2])
        for number in self._program.updates.values():
            tensors[number] = wrap(self._world, self._type(self._entry.args[number]), self._args[number], self._device)
        earlier = {key: tensors[number] for number, key in enumerate(own.argument_keys) if number not in own.late}
        return [earlier.get(key, tensor) for key, tensor in zip(capture.argument_keys, present)]

    def _backward_for(self, now: Invocation) -> tuple[Capture, Program | None]:
        """With no program if backward computes what it did."""
        assert self._guarded is not None
        _, build, _, _, _, held = self._guarded
        if any(_summary(own) != _summary(traced) for own, traced in held):
            self._refuse("an object that forward has handed to it is not the one that it was captured with")
        known = _BACKWARDS.setdefault(self._program, deque(maxlen=MAX_BACKWARDS))
        for items, capture, program in known:
            if items == now.state.items and capture.holds(now) and not capture.confuses_tensors(now):
                return capture, program
        try:
            with signals_held():
                capture = self._program.capture.with_backward_for(now)
                is_same = capture.computes_as(self._program.capture)
                program = None if is_same else build(capture, self._arguments(capture, capture.arguments(now)))
        except Exception as error:
            self._refuse(f"it cannot be captured anew ({error})")
        known.appendleft((now.state.items, capture, program))
        return capture, program

    def _backward_of(self, program: Program, tensors: list[Tensor], incoming: Sequence[Tensor | None]) -> list[Any]:
        assert self._guarded is not None
        invocation, _, _, (sizes, *rest), _, _ = self._guarded
        own, keys = self._program, program.capture.argument_keys
        wanted = [own.capture.argument_keys[number] for number in own.gradients.values()]
        if program is not own and program.module.sizes:
            sizes = program.capture.sizes_for(invocation)
        if sizes is None or not {keys[number] for number in program.gradients.values()} <= set(wanted):
            self._refuse("it now gives other gradients, or needs other sizes")
        self._versions = [entry for entry in self._versions if entry[0] not in own.capture.late]
        self._refuse_changed_tensors(replaying=True)
        self._memories = self._ahead = None
        self._world.meet(f"backward of {self._what}", program.digest.hex())
        call = Call(program, tensors, sizes, *rest)
        call.forward()
        found = dict(zip((keys[number] for number in program.gradients.values()), call.backward(incoming)))
        self._release()
        return [found.get(key) for key in wanted]

    def _refuse(self, problem: str) -> NoReturn:
        raise Error(
            f"at {user_line()}, Python state has changed since {self._what}, whose own backward code may read it, and "
            f"{problem}. Change it before the call, or after backward()"
        )


def _summary(value: Any) -> list[Any]:
    fingerprint = Fingerprint()
    fingerprint.add(value)
    return fingerprint.items
