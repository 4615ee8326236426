"""Telling the changes that a trace makes from those that other threads make meanwhile."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict, deque
from contextvars import ContextVar
from functools import partial
from types import BuiltinMethodType, CellType, FrameType
from typing import Any

from torch import nn

from apir.frontend.mentions import MUTATORS, Write
from apir.frontend.places import ARRAYS, Place
from apir.frontend.reach import contents_of, reach, variables
from apir.frontend.sources import running_line
from apir.ir.location import Location

CONTAINERS = (list, dict, set, deque)
_PER_THREAD = (threading.local, ContextVar)
_EMPTY = (*CONTAINERS, int, float, str)
_ANY = object()


class Writes:
    """The entries that the traced code may have written to, each with the line."""

    def __init__(self) -> None:
        self.is_alone = len(sys._current_frames()) == 1
        self._lines: dict[tuple[int, Any], Location] = {}

    def is_own(self, place: Place, key: Any) -> bool:
        if self.is_alone or isinstance(place.owner, _PER_THREAD) or self.line_of(place, key) is not None:
            return True
        # To read a defaultdict can add an empty entry.
        return isinstance(place.owner, defaultdict) and type(value := place.owner.get(key)) in _EMPTY and not value

    def line_of(self, place: Place, key: Any) -> Location | None:
        holders = (CellType,) if type(place.owner) is CellType else (place.entries, place.owner)
        found = (self._lines.get((id(holder), each)) for each in (key, _ANY) for holder in holders)
        return next(filter(None, found), None)

    def note_instruction(self, write: Write, frame: FrameType, returned: list[Any]) -> None:
        """`returned` is what the calls on its line have given."""
        key: Any = _ANY if write.key is None else write.key
        if write.variable is not None and type(given := frame.f_locals.get(write.variable)) in (str, int):
            key = given
        if write.kind in ("global", "cell"):
            return self.note([frame.f_globals if write.kind == "global" else CellType], key)
        found = reach([*variables(frame, write.names), *returned], write.names)
        if write.kind == "attribute":
            # A module's `__setattr__` is Python, and will show the key.
            found = [each for each in found if key is not _ANY or not issubclass(type(each), nn.Module)]
            self.note([*found, *(vars(each) for each in found if type(each).__dictoffset__)], key)
        else:
            kinds = CONTAINERS if write.kind == "item" else (list, set, deque)
            self.note([each for each in found if issubclass(type(each), kinds) and type(each) is not list], key)
            self.note([each for each in found if issubclass(type(each), (list, *ARRAYS))])

    def note_held(self, objects: list[Any]) -> None:
        """A mutator that the model holds may be called from C."""
        for each in objects:
            function = each.func if type(each) is partial else each
            if type(function) is BuiltinMethodType and function.__name__ in (*MUTATORS, "setattr"):
                self.note(reach(contents_of(each), ()))

    def note_method(self, receiver: Any, name: str) -> None:
        written = reach([receiver], ()) if isinstance(receiver, ARRAYS) else [receiver]  # A view writes to its base.
        self.note(written, len(receiver) if name == "append" and type(receiver) is list else _ANY)

    def note(self, holders: list[Any], key: Any = _ANY) -> None:
        if holders:
            line = running_line()
            self._lines.update(((id(holder), key), line) for holder in holders)
