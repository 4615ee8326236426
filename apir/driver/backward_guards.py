"""Backward code of the user's reads Python's state when backward runs, and that may have changed since forward."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from torch import Tensor

from apir.comm.handshake import user_line
from apir.driver.program import Program
from apir.errors import Error
from apir.frontend.capture import CapturedCall
from apir.frontend.guards.fingerprint import Fingerprint
from apir.frontend.guards.invocation import Invocation
from apir.frontend.lock import LOCK
from apir.frontend.tracing.backward import BackwardInputs
from apir.ir.sizes import Values
from apir.runtime.call import ProgramCall
from apir.signals import signals_held
from apir.tensor import version_of

MAX_BACKWARDS = 8
"""That one program keeps, for other states."""
Build = Callable[[CapturedCall, Sequence[Tensor]], Program]


class _Backward(NamedTuple):
    state: list[Any]
    capture: CapturedCall
    program: Program | None
    """None if it computes what the call's own program does."""


class _Forward(NamedTuple):
    """What a call was made with."""

    invocation: Invocation
    tensors: list[Tensor]
    versions: list[int]
    """Of the late arguments."""
    substitutes: list[tuple[Any, Any]]
    rest: tuple[Any, ...]


_BACKWARDS: WeakKeyDictionary[Program, deque[_Backward]] = WeakKeyDictionary()


class GuardedCall(ProgramCall):
    """If backward's state has changed, forward runs once more, in a program whose backward is traced for that state."""

    def __init__(
        self,
        invocation: Invocation,
        build: Build,
        program: Program,
        tensors: Sequence[Tensor],
        sizes: Values,
        *rest: Any,
    ) -> None:
        super().__init__(program, tensors, sizes, *rest)
        self._program: Program = program
        self._build, self._forward = build, None
        if backward_inputs := program.capture.backward_inputs:
            versions = [version_of(tensors[number]) for number in backward_inputs.late]
            substitutes = backward_inputs.substitutes(program.capture.objects(invocation))
            self._forward = _Forward(invocation, list(tensors), versions, substitutes, rest)

    def backward(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        with LOCK:
            if self._forward is None or (changed := self._changed(self._forward)) is None:
                return super().backward(incoming)
            return self._backward_of(self._forward, *changed, incoming)

    def _release(self) -> None:
        super()._release()
        self._forward = None if self._is_spent else self._forward

    def _changed(self, forward: _Forward) -> tuple[Program, list[Tensor]] | None:
        """The program for backward and its arguments, unless they are those of forward."""
        now, own = forward.invocation.again(), self._program.capture
        capture, program = own, None
        present = own.arguments(now) if now.state.items == forward.invocation.state.items and own.holds(now) else None
        if present is None or any(present[number] is not forward.tensors[number] for number in _of(own).early):
            # Another backward may read other attributes.
            _, capture, program = self._backward_for(forward, now.under(None))
            present = capture.arguments(now)
        late = zip(_of(own).late, _of(capture).late, forward.versions)
        if program is None and all(
            present[new] is forward.tensors[old] and version_of(present[new]) == version for old, new, version in late
        ):
            return None
        return program or self._program, self._arguments(forward, capture, present)

    def _arguments(self, forward: _Forward, capture: CapturedCall, present: Sequence[Tensor]) -> list[Tensor]:
        """Those of forward as they were then, and the others as they are."""
        own, tensors = _of(self._program.capture), list(forward.tensors)
        for number in self._program.updates.values():
            tensors[number] = self._argument_before(number)
        earlier = {key: tensors[number] for number, key in enumerate(own.keys) if number not in own.late}
        return [earlier.get(key, tensor) for key, tensor in zip(_of(capture).keys, present)]

    def _backward_for(self, forward: _Forward, now: Invocation) -> _Backward:
        if any(_summary(own) != _summary(traced) for own, traced in forward.substitutes):
            self._refuse("an object that forward has handed to it is not the one that it was captured with")
        known = _BACKWARDS.setdefault(self._program, deque(maxlen=MAX_BACKWARDS))
        for each in (each for each in known if each.state == now.state.items and each.capture.holds(now)):
            if not _of(each.capture).confuses_tensors(each.capture.objects(now)):
                return each
        try:
            with signals_held():
                capture, program = self._program.capture.with_backward_for(now), None
                if _of(capture).computation != _of(self._program.capture).computation:
                    program = self._build(capture, self._arguments(forward, capture, capture.arguments(now)))
        except Exception as error:
            self._refuse(f"it cannot be captured anew ({error})")
        known.appendleft(_Backward(now.state.items, capture, program))
        return known[0]

    def _backward_of(
        self, forward: _Forward, program: Program, tensors: list[Tensor], incoming: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        own = _of(self._program.capture)
        wanted = [own.keys[number] for number in self._program.gradients.values()]
        given = [_of(program.capture).keys[number] for number in program.gradients.values()]
        sizes = program.capture.sizes_for(forward.invocation) if program.module.sizes else self._sizes
        if sizes is None or not set(given) <= set(wanted):
            self._refuse("it now gives other gradients, or needs other sizes")
        self._versions = [entry for entry in self._versions if entry[0] not in own.late]
        self._refuse_changed_tensors(replaying=True)
        self._memories = self._ahead = None
        self._world.handshake(f"backward of {self._what}", program.digest.hex())
        call = ProgramCall(program, tensors, sizes, *forward.rest)
        call.forward()
        gradients = dict(zip(given, call.backward(incoming)))
        self._release()
        return [gradients.get(key) for key in wanted]

    def _refuse(self, problem: str) -> NoReturn:
        raise Error(
            f"at {user_line()}, Python state has changed since {self._what}, whose own backward code may read it, and "
            f"{problem}. Change it before the call, or after backward()"
        )


def _of(capture: CapturedCall) -> BackwardInputs:
    assert capture.backward_inputs is not None
    return capture.backward_inputs


def _summary(value: Any) -> list[Any]:
    fingerprint = Fingerprint()
    fingerprint.add(value)
    return fingerprint.items
