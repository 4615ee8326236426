"""Requests for the values of a model on the meta device, deferred until its first call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence, Set
from typing import Protocol
from weakref import WeakKeyDictionary

from torch import nn

from apir.comm.handshake import user_line
from apir.errors import Error
from apir.materialize.slots import Slot, listed
from apir.materialize.watching import line_of_write, unwatch, watch
from apir.tensor import version_of


class FillRequest(Protocol):
    identity: str
    """Equal on ranks that asked for the same."""
    slots: list[Slot]
    """Those that it may set."""
    overwrites: list[Slot]
    """Those that it is sure to set."""

    def run(self, blank: set[int], needless: Set[int]) -> list[Slot]:
        """Set the tensors, and return the slots that it failed to set in this process.

        The sets hold ids: of tensors without values, from which it removes those it sets, and of those that a later
        request overwrites.
        """


_numbers = itertools.count()


class _Waiting:
    def __init__(self, request: FillRequest, number: int) -> None:
        self.request, self.number = request, number
        self._seen = {slot: (slot.tensor, version_of(slot.tensor)) for slot in request.slots}
        for slot in request.slots:
            watch(slot.tensor)

    def end(self) -> None:
        for tensor, _ in self._seen.values():
            unwatch(tensor)

    def changed(self) -> dict[str, str | None]:
        """By name, with the line where that is known."""
        return {slot.name: line_of_write(then) for slot, (then, _) in self._seen.items() if self._has_changed(slot)}

    def _has_changed(self, slot: Slot) -> bool:
        (then, version), now = self._seen[slot], slot.entries.get(slot.attribute)
        if now is then or version_of(then) != version:
            return version_of(then) != version
        # A change of dtype replaces buffers, and keeps parameters.
        if now is None or slot.is_parameter or now.is_meta != then.is_meta:
            return True
        return version_of(now) > 0 or (now.dtype, now.device) == (then.dtype, then.device)


_WAITING: WeakKeyDictionary[nn.Module, list[_Waiting]] = WeakKeyDictionary()
"""Not on the modules, where a capture would take the requests for the model's own state."""


def defer(module: nn.Module, requests: Sequence[FillRequest]) -> None:
    own = {slot for request in requests for slot in request.slots}
    # Asking again mends a request whose tensors have changed.
    kept = [each for each in _WAITING.get(module, ()) if not (each.changed() and own.issuperset(each.request.slots))]
    _WAITING[module] = [*kept, *map(_Waiting, requests, _numbers)]


def has_requests(model: nn.Module) -> bool:
    return any(module in _WAITING for module in model.modules())


def waiting_for(model: nn.Module) -> list[FillRequest]:
    """The requests for the model and the modules inside it, in the order in which they were made."""
    waiting = sorted((each for module in model.modules() for each in _WAITING.get(module, ())), key=lambda w: w.number)
    if changed := {name: line for each in waiting for name, line in each.changed().items()}:
        where = next((f"at {line}" for line in changed.values() if line), f"before {user_line()}")
        raise Error(
            f"{listed(changed)} changed after apir.initialize or apir.load_weights, or after compiling a model from "
            f"apir.deferred_init, {where}. The first call would undo that. Replace tensors before those calls, and "
            "write to them after the model's first call"
        )
    return [each.request for each in waiting]


@contextlib.contextmanager
def requests_kept_on_failure(model: nn.Module) -> Iterator[None]:
    before = {module: _WAITING[module] for module in model.modules() if module in _WAITING}
    try:
        yield
    except BaseException:
        forget(model)
        for module, waiting in before.items():
            _WAITING[module] = [_Waiting(each.request, each.number) for each in waiting]
        raise


def forget(model: nn.Module) -> None:
    for module in model.modules():
        for each in _WAITING.pop(module, ()):
            each.end()
