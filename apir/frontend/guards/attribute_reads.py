"""Which attributes of the model's objects a trace reads, so that the others need no guard.

For the time of a trace their classes get a `__getattribute__` that takes notes. It sees a read however that is made:
by a computed name, by a library, or from C. To ask for an object's `__dict__`, or to copy it, reads all of it.
"""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from torch import nn

from apir.frontend.guards.fingerprint import Focus, focus_on, has_hidden_state, is_plain_object
from apir.frontend.torch_internals import BOOKKEEPING
from apir.frontend.user_code import is_user_module

EVERY_NAME = "__dict__"
_READS_ALL = frozenset({EVERY_NAME, "__reduce_ex__", "__reduce__", "__getstate__"})
_TAKES_ONE_NAME = {each.__code__ for each in (nn.Module.__getattr__, nn.Module.__setattr__, nn.Module.__delattr__)}
"""They look into `__dict__` for their argument `name` alone."""


class AttributeReads:
    """By class, since the layers of a model are alike."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._kinds = [kind for kind in dict.fromkeys(map(type, objects)) if _can_follow(kind)]
        self._names: defaultdict[type, dict[str, None]] = defaultdict(dict)
        self._is_bypassed = False
        self.assigned: set[tuple[int, str]] = set()
        """By the `id` of their owners, the attributes that hold what the trace has put there."""
        self.read_as_found: set[tuple[type, str]] = set()
        """Those that it has read before that."""

    def followed(self) -> contextlib.ExitStack:
        """Until the result is closed."""
        with contextlib.ExitStack() as stack:
            for kind in {nn.Module if issubclass(kind, nn.Module) else kind for kind in self._kinds}:
                type.__setattr__(kind, "__getattribute__", self._taking_notes(kind))
                stack.callback(type.__delattr__, kind, "__getattribute__")
            return stack.pop_all()

    def _taking_notes(self, kind: Any) -> Any:
        note = self.note

        def __getattribute__(owner: Any, name: str) -> Any:
            note(owner, _name_read_by(sys._getframe().f_back) if name == EVERY_NAME else name)
            return super(kind, owner).__getattribute__(name)

        return __getattribute__

    def note(self, owner: Any, name: str) -> None:
        self._names[type(owner)][name] = None
        if (id(owner), name) not in self.assigned:
            self.read_as_found.add((type(owner), name))

    def note_code(self, code: CodeType) -> None:
        """`object.__getattribute__` goes round the notes. With `super()`, a class's own reads only its instance."""
        if "__getattribute__" in code.co_names:
            self._is_bypassed |= code.co_name != "__getattribute__" or "object" in code.co_names

    def focus(self, written: Iterable[str]) -> Focus | None:
        """A trace that writes the value that is there already depends on it too."""
        if self._is_bypassed:
            return None
        always = {"training", *written}
        read = {kind: always.union(self._names[kind]) for kind in self._kinds}
        return focus_on(
            frozenset(
                (kind, tuple(sorted(names - BOOKKEEPING if issubclass(kind, nn.Module) else names)))
                for kind, names in read.items()
                if _READS_ALL.isdisjoint(names)
            )
        )


def is_taking_notes(frame: FrameType) -> bool:
    """Such a frame lies between the code that reads a property and the property's own."""
    return frame.f_code.co_name == "__getattribute__" and frame.f_globals is globals()


def _can_follow(kind: type) -> bool:
    if any("__getattribute__" in vars(each) for each in kind.__mro__[:-1]):
        return False
    is_users = is_plain_object(kind) and not has_hidden_state(kind) and is_user_module(kind.__module__)
    return is_users or issubclass(kind, nn.Module)


def _name_read_by(frame: FrameType | None) -> str:
    """The attribute that code wants, which has asked for a `__dict__`."""
    while frame is not None and is_taking_notes(frame):
        frame = frame.f_back
    if frame is not None and frame.f_code in _TAKES_ONE_NAME:
        return frame.f_locals["name"]
    is_apirs = frame is not None and str(frame.f_globals.get("__name__")).startswith("apir.")
    return "training" if is_apirs else EVERY_NAME
