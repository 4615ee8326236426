"""Tensors that every call assigns to attributes of modules: an activation, an auxiliary loss, a recurrent state.

They are further outputs of the program, which are assigned after it has run. An old value that the call reads is an
argument, and one that it does not read needs no guard, so its shape may change.

A program has one backward, which cannot stop at such an output, or run for it alone. Scripts keep activations for just
that, as Grad-CAM does. So one with a gradient is captured only as a library's own state.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from apir.frontend.guards.fingerprint import ATOMS, Focus, focus_on
from apir.frontend.guards.side_effects import StateChange
from apir.frontend.guards.watcher import CodeWatcher
from apir.frontend.structure import flatten
from apir.frontend.torch_internals import IN_CHECKPOINT
from apir.frontend.tracing.dynamic_shapes import summary
from apir.frontend.user_code import is_installed, running_line

Place = tuple[int, Any]
"""The `id` of an owner, and a key."""


def place_of(change: StateChange) -> Place:
    return id(change.ref.owner), change.key


class KeptTensors:
    def __init__(self, modules: Container[int], watcher: Callable[[], CodeWatcher]) -> None:
        """`modules` has the ids of the model's."""
        self._modules, self._watcher = modules, watcher
        self._in_checkpoint: dict[Place, bool] = {}
        self._shared: set[int] = set()
        self._for_the_script: set[Place] = set()
        self.changes: list[StateChange] = []

    def note_assignment(self, module: nn.Module, name: str) -> None:
        self._watcher().attributes.assigned.add(place := (id(module), name))
        self._in_checkpoint[place] = self._in_checkpoint.get(place) or IN_CHECKPOINT.get() is not None
        file, homes = running_line().file, (sys.modules.get(each.__module__) for each in type(module).__mro__)
        if not is_installed(file) or file not in (getattr(home, "__file__", None) for home in homes):
            self._for_the_script.add(place)

    def may_have_gradient(self, change: StateChange) -> bool:
        return place_of(change) not in self._for_the_script and any(change is each for each in self.changes)

    def end_forward(self) -> None:
        """By the time of backward, another call may have assigned anew."""
        self._watcher().attributes.assigned.clear()

    def note_containers(self, containers: Iterable[Any]) -> None:
        """Of all that the call takes, returns and sets. Each is built anew, so one in two places would become two."""
        counts = Counter(id(each) for each in containers if not isinstance(each, tuple))
        self._shared = {key for key, count in counts.items() if count > 1}

    def find(self, first: Iterable[StateChange], second: Iterable[StateChange], known: Container[int]) -> None:
        """From the changes of two calls in a row. PyTorch would repeat one under a checkpoint in backward."""
        again = {(change.ref, change.key): change.value for change in second}
        self.changes = [
            change
            for change in first
            if self._in_checkpoint.get(place_of(change)) is False
            and id(change.ref.owner) in self._modules
            and change.ref.entries is vars(change.ref.owner)
            and (outline := self._outline(change.value, known)) is not None
            and outline == self._outline(again.get((change.ref, change.key)), known)
        ]

    def is_read(self, change: StateChange) -> bool:
        """Whether the trace may have seen the old value, on any module of that class."""
        return (type(change.ref.owner), change.key) in self._watcher().attributes.read_as_found

    def narrowed(self, focus: Focus | None, objects: Sequence[Any]) -> Focus | None:
        """Without the attributes whose old values cannot matter."""
        if focus is None or not self.changes:
            return focus
        places, writes = set(map(place_of, self.changes)), self._watcher().writes
        unread = {(type(each.ref.owner), each.key) for each in self.changes if not self.is_read(each)}
        # Another module of the class may have been given what it had already, which is no change.
        unread -= {
            (kind, name)
            for kind, name in unread
            for each in objects
            if type(each) is kind and (id(each), name) not in places
            if (id(each), name) in self._in_checkpoint or name in writes.names_set_on([each])[0]
        }
        names = focus.names.items()
        return focus_on(frozenset((kind, tuple(x for x in own if (kind, x) not in unread)) for kind, own in names))

    def _outline(self, value: Any, known: Container[int]) -> Any:
        """Equal for values that one program can take in turn. None for one that cannot be kept."""
        tree, leaves = flatten(value, known, containers := list[Any]())
        if not any(isinstance(each, Tensor) for each in leaves) or not self._shared.isdisjoint(map(id, containers)):
            return None
        return tree, [summary(x) if isinstance(x, Tensor) or type(x) in (*ATOMS, float) else id(x) for x in leaves]


def is_guarded(change: StateChange, focus: Focus | None) -> bool:
    return focus is None or change.key in focus.names.get(type(change.ref.owner), [change.key])
