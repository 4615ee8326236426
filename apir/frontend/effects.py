"""Finding what a trace changed in Python's state, and undoing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from apir.frontend.fingerprint import Fingerprint
from apir.frontend.places import MISSING, Contents, Place
from apir.frontend.refusal import Refusal
from apir.frontend.sources import is_user_file
from apir.frontend.torch_internals import derived_attributes
from apir.ir.location import UNKNOWN, Location

PASSED = "that was passed to it"


class Change(NamedTuple):
    place: Place
    key: Any
    value: Any
    """The new value, or `MISSING` if the entry was removed."""

    def apply(self) -> None:
        contents = self.place.read() | {self.key: self.value}
        self.place.write({key: value for key, value in contents.items() if value is not MISSING})

    def refusal(self, location: Location, when: str) -> Refusal:
        if self.place.is_generator:
            return Refusal(
                f"cannot capture the model at {location}: it draws {self.place.what} random numbers, which would be "
                "frozen at their first values. Draw them outside the model and pass them in, or use torch's"
            )
        what = self.place.what.replace("{}", repr(self.key))
        advice = "" if when == PASSED else ". Return the value from forward, or keep it in a buffer (register_buffer)"
        return Refusal(f"cannot capture the model at {location}: it changes {what} {when}{advice}")


class Snapshot:
    def __init__(self, places: Iterable[Place] = ()) -> None:
        self.contents: dict[Place, Contents] = {}
        self.extend(places)

    def extend(self, places: Iterable[Place]) -> None:
        self.contents.update({place: place.read() for place in places if place not in self.contents})

    def changes(self) -> list[Change]:
        """In an order in which applying them one by one gives the present state."""
        found = []
        for place, before in self.contents.items():
            now = place.read()
            keys = [key for key in before | now if not _same(before.get(key, MISSING), now.get(key, MISSING))]
            ignored = derived_attributes(place.owner) if keys and isinstance(place.owner, nn.Module) else ()
            keys = [key for key in keys if key not in ignored]
            moved = _moved_to_end(before, now) if isinstance(place.owner, dict) else []
            # Removing an item of a list renumbers those after it.
            found += [Change(place, key, MISSING) for key in reversed(keys) if key not in now]
            found += [Change(place, key, MISSING) for key in moved if key in before]
            found += [Change(place, key, now[key]) for key in keys if key in now and key not in moved]
            found += [Change(place, key, now[key]) for key in moved]
        return found

    def restore(self) -> None:
        for place, before in reversed(self.contents.items()):
            now = place.read()
            is_copy = place.is_generator or hasattr(place.owner, "__array_interface__")
            if list(now) != list(before) or any(
                now[key] is not value and not (is_copy and _same(now[key], value)) for key, value in before.items()
            ):
                place.write(before)


def tensors_in(value: Any, known: Fingerprint | None = None) -> list[torch.Tensor]:
    """The tensors that can be reached from a value, without passing through the objects of `known`."""
    found = Fingerprint(known)
    start = len(found.objects)
    found.add(value)
    return [each for each in found.objects[start:] if isinstance(each, torch.Tensor)]


def _moved_to_end(before: Contents, now: Contents) -> list[Any]:
    """The keys from the first that is not where setting and removing entries would have left it."""
    keys, expected = list(now), (key for key in before | now if key in now)
    places = {key: index for index, key in enumerate(keys)}
    return next((keys[index:] for index, key in enumerate(expected) if places[key] != index), [])


def _same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now) or isinstance(now, torch.Tensor):
        return False
    prints = Fingerprint(), Fingerprint()
    prints[0].add(before)
    prints[1].add(now)
    pairs = zip(prints[0].objects, prints[1].objects)
    return prints[0].items == prints[1].items and all(a is b for a, b in pairs if isinstance(a, torch.Tensor))


def line_that_makes(change: Change, run: Callable[[], Any], module_paths: dict[int, str]) -> Location:
    """Run the model again a line at a time, until the entry changes. Slow, so only for an error's message."""
    before, last, found = change.place.read().get(change.key, MISSING), UNKNOWN, UNKNOWN

    def step(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, found
        if found is not UNKNOWN or not is_user_file(frame.f_code.co_filename):
            return None
        if not _same(before, change.place.read().get(change.key, MISSING)):
            found = last
        current = frame.f_back if event == "return" else frame
        while current is not None and not is_user_file(current.f_code.co_filename):
            current = current.f_back
        if current is not None:
            last = Location(current.f_code.co_filename, current.f_lineno or 0)
        return step

    previous = sys.gettrace()
    sys.settrace(step)
    try:
        run()
    finally:
        sys.settrace(previous)
    return replace(last if found is UNKNOWN else found, module=module_paths.get(id(change.place.owner), ""))
