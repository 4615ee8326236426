"""The guards on Python's numbers.

Most must be what they were. One that has changed between calls is *dynamic*: what the model's Python computed from it
is a list of steps, which each call repeats. Their results go to the program, and each branch must go the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CellType
from typing import Any, NamedTuple

import torch

from apir.errors import Error
from apir.frontend.guards.fingerprint import Fingerprint, Scalar
from apir.frontend.structure import slots_of

Group = Sequence[Scalar]
"""Numbers that have always been equal, as the counts of tokens in the layers of a cache are."""


class Ref(NamedTuple):
    """A dynamic number or, after those, the result of a step."""

    number: int


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    outcome: type | str
    """The type of its result or, where the trace went on with the value itself, that as text."""


class Argument(NamedTuple):
    """How a result gets to the program: in a tensor without dimensions, or as the size of an empty one."""

    ref: Ref
    size: tuple[int, int] | None = None
    """A factor and a term that make it at least 2, as symbols are."""

    def shape(self, value: Any) -> tuple[int, ...]:
        return () if self.size is None else (0, self.size[0] * value + self.size[1])

    def tensor(self, value: Any, device: torch.device) -> torch.Tensor:
        # Unlike a copy to the device, filling does not wait for it.
        dtype = torch.int64 if type(value) is int else torch.float64
        return torch.full(self.shape(value), value, dtype=dtype, device=device)


class Formulas:
    """What one trace has done with the dynamic numbers."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups, self.steps = groups, list[Step]()
        self.arguments: dict[Argument, Any] = {}
        """Each with its `FakeArg`."""
        self.cause: str | None = None
        """Why the program holds for only one value of some number."""
        self.returned: set[Ref] = set()
        """What the call returns or stores."""

    @property
    def used(self) -> set[int]:
        operands = (each for step in self.steps for each in step.operands if type(each) is Ref)
        return {ref.number for ref in (*operands, *self.returned, *(each.ref for each in self.arguments))}


class Proxy:
    """What a trace finds in the place of a dynamic number."""

    _ref: Ref
    _value: Any


def is_proxy(value: Any) -> bool:
    return issubclass(type(value), Proxy)


def ref_for(value: Any) -> Any:
    """Anything but a proxy stays."""
    return value._ref if is_proxy(value) else value


def plain(value: Any) -> Any:
    """With no guard on it."""
    return value._value if is_proxy(value) else value


def reaches_proxy(value: Any, known: Fingerprint) -> bool:
    """Inside it, and not through the objects of `known`."""
    found = Fingerprint(known)
    found.add(value)
    sizes = [size for each in found.items if type(each) is torch.Size for size in each]
    return any(is_proxy(each) and each is not value for each in (*found.objects[len(known.objects) :], *sizes))


def evaluate(steps: Sequence[Step], numbers: Sequence[Any]) -> list[Any] | None:
    """What each `Ref` stands for, or None if the trace would have gone another way."""
    values = list(numbers)
    for function, operands, outcome in steps:
        try:
            values.append(value := function(*[values[x.number] if type(x) is Ref else x for x in operands]))
        except (ArithmeticError, TypeError, ValueError):
            return None
        if outcome != (repr(value) if type(outcome) is str else type(value)):
            return None
    return values


def replace_scalar(scalar: Scalar, old: Callable[[Any], bool], new: Any) -> None:
    """Unless something else than `old` has been put there."""
    _, holder, key, _ = scalar
    kind = type(holder)
    if kind is CellType:
        holder.cell_contents = new if old(holder.cell_contents) else holder.cell_contents
    elif issubclass(kind, type):
        if old(vars(holder).get(key)):
            type.__setattr__(holder, key, new)
    elif kind is list:
        if key < len(holder) and old(holder[key]):
            holder[key] = new
    elif issubclass(kind, dict):
        if old(dict.get(holder, key)):
            dict.__setitem__(holder, key, new)
    elif old((slot := slots_of(kind)[key]).__get__(holder)):
        slot.__set__(holder, new)


class ScalarGuards:
    """Its methods take the numbers that a call's guards reach, and the call's `Invocation.ahead` as a memo."""

    def __init__(
        self, scalars: Sequence[Scalar], formulas: Formulas | None, device: torch.device, is_for_backward: bool
    ) -> None:
        """Backward that is traced again finds ordinary numbers, and has the dynamic ones that forward left for it."""
        self._traced, self._device, self._is_for_backward = [repr(each[3]) for each in scalars], device, is_for_backward
        self._traced_values = [each[3] for each in scalars]
        self.cause = formulas.cause if formulas else None
        self._formulas, self._steps = formulas, list(formulas.steps) if formulas else []
        self._arguments = list(formulas.arguments) if formulas else []
        self._groups: list[list[int]] = []
        if formulas and not is_for_backward:
            places = [(id(holder), key) for _, holder, key, _ in scalars]
            for group in formulas.groups:
                own = {(id(holder), key) for _, holder, key, _ in group}
                self._groups.append([index for index, place in enumerate(places) if place in own])
            if any(not self._groups[number] for number in formulas.used if number < len(self._groups)):
                raise Error("it reads a number in a way that no guard follows")
        self._dynamic = {index for group in self._groups for index in group}

    def hold(self, scalars: Sequence[Scalar], memo: dict[Any, Any]) -> bool:
        if len(scalars) != len(expected := self._traced):
            return False
        traced = zip(scalars, self._traced_values, expected)
        texts = [text if each[3] is value else repr(each[3]) for each, value, text in traced]
        if self._dynamic:
            expected = expected.copy()
            for group in self._groups:
                for index in group:
                    expected[index] = texts[group[0]]
        if texts != expected:
            return False
        if self._formulas is None:
            return True
        numbers = [scalars[group[0]][3] if group else None for group in self._groups]
        at_the_call = memo.setdefault(self._formulas, numbers)
        if not self._is_for_backward and at_the_call is not numbers and repr(at_the_call) != repr(numbers):
            return False
        if self not in memo:
            memo[self] = self._values(at_the_call)
        return memo[self] is not None

    def _values(self, numbers: Sequence[Any]) -> dict[Any, Any] | None:
        if (values := evaluate(self._steps, numbers)) is None:
            return None
        given = (values[each.ref.number] for each in self._arguments)
        return None if any(type(each) is int and abs(each) >= 2**62 for each in given) else dict(enumerate(values))

    def value(self, ref: Ref, memo: dict[Any, Any]) -> Any:
        return memo[self][ref.number]

    def shapes(self, memo: dict[Any, Any]) -> list[tuple[int, ...]]:
        return [each.shape(self.value(each.ref, memo)) for each in self._arguments if each.size]

    def tensor(self, argument: Argument, memo: dict[Any, Any]) -> torch.Tensor:
        if argument not in (made := memo[self]):
            made[argument] = argument.tensor(made[argument.ref.number], self._device)
        return made[argument]

    def describe(self, memo: dict[Any, Any]) -> str:
        """The numbers that the program is given. They must be equal on all ranks."""
        return "".join(f", {self.value(each.ref, memo)!r}" for each in self._arguments)

    def changing(self, scalars: Sequence[Scalar]) -> list[Group]:
        """The numbers that are dynamic, or are not what they were."""
        groups: dict[Any, list[Scalar]] = {}
        for index, (scalar, before) in enumerate(zip(scalars, self._traced)):
            if (now := repr(scalar[3])) != before or index in self._dynamic:
                groups.setdefault((before, now), []).append(scalar)
        return list(groups.values())
