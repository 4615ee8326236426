"""Changes that a call makes to the objects that it is passed, as a step of decoding does to its key-value cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from apir.dialect.torch_sizes import SYMBOLIC
from apir.frontend.effects import Change
from apir.frontend.places import ARRAYS, places_in


class Passed(NamedTuple):
    """One of `Invocation.passed_objects`, by number."""

    number: int


class PassedChange(NamedTuple):
    owner: Passed
    what: str
    key: Any

    def apply(self, objects: Sequence[Any], value: Any) -> None:
        place = next(place for place in places_in(objects[self.owner.number]) if place.what == self.what)
        Change(place, self.key, value).apply()


def can_repeat(change: Change) -> bool:
    """A number is most likely a counter, with which no later call would match this one. A set has no fixed places."""
    is_plain = not change.place.is_generator and not isinstance(change.place.owner, nn.Module | torch.Tensor | set)
    is_number = type(change.value) in (int, float, *SYMBOLIC) or isinstance(change.place.owner, ARRAYS)
    return is_plain and not is_number
