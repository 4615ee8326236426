"""Finding what a trace changed in Python's state, and undoing it."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from apir.frontend.fingerprint import Fingerprint
from apir.frontend.places import ARRAYS, MISSING, Contents, Place
from apir.frontend.refusal import Refusal
from apir.frontend.torch_internals import FLAT_WEIGHTS, is_real
from apir.ir.location import Location

PASSED = "that was passed to it"


class Change(NamedTuple):
    place: Place
    key: Any
    value: Any
    """The new value, or `MISSING` if the entry was removed."""

    def apply(self) -> None:
        self.place.put(self.key, self.value)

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
    """`is_own` says whether an entry that has changed was changed by the trace, and not by another thread."""

    def __init__(self, is_own: Callable[[Place, Any], bool], places: Iterable[Place] = ()) -> None:
        self._is_own = is_own
        self.contents: dict[Place, Contents] = {}
        self.extend(places)

    def extend(self, places: Iterable[Place]) -> None:
        self.contents.update({place: place.read() for place in places if place not in self.contents})

    def changes(self) -> list[Change]:
        """In an order in which applying them one by one gives the present state."""
        found = []
        for place, before, now, keys in self._differences():
            keys = [key for key in keys if not _same(before.get(key, MISSING), now.get(key, MISSING))]
            keys = [key for key in keys if not (key in FLAT_WEIGHTS and isinstance(place.owner, nn.RNNBase))]
            moved = _moved_to_end(before, now) if isinstance(place.owner, dict) else []
            moved = [key for key in moved if key in keys or self._is_own(place, key)]
            # Removing an item of a list renumbers those after it.
            found += [Change(place, key, MISSING) for key in reversed(keys) if key not in now]
            found += [Change(place, key, MISSING) for key in moved if key in before]
            found += [Change(place, key, now[key]) for key in keys if key in now and key not in moved]
            found += [Change(place, key, now[key]) for key in moved]
        return found

    def restore(self) -> None:
        for place, before, now, keys in reversed(list(self._differences())):
            if isinstance(place.owner, set | deque) and place.entries is None and keys:
                place.write(before)
                continue
            for key in [*(key for key in reversed(keys) if key not in before), *(key for key in keys if key in before)]:
                place.put(key, before.get(key, MISSING))
            if list(now := place.read()) != list(before) and now.keys() == before.keys():
                place.write({key: now[key] for key in before})

    def holds(self) -> bool:
        """Whether no thread has changed anything that a guard looks at."""
        pairs = ((before, place.read()) for place, before in self.contents.items() if not place.is_generator)
        return all(now.keys() == old.keys() and all(_same(old[key], now[key]) for key in old) for old, now in pairs)

    def _differences(self) -> Iterator[tuple[Place, Contents, Contents, list[Any]]]:
        """With the keys of the entries to which the trace has given another object."""
        for place, before in self.contents.items():
            now, is_copy = place.read(), place.is_generator or isinstance(place.owner, ARRAYS)
            same = _same if is_copy else operator.is_
            keys = [key for key in before | now if not same(before.get(key, MISSING), now.get(key, MISSING))]
            if keys or list(now) != list(before):
                yield place, before, now, [key for key in keys if self._is_own(place, key) or _is_fake(now.get(key))]


def _is_fake(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_real(value)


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
