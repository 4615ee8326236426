"""What a trace finds in the place of a number that differs from call to call, while its value is not needed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any, NoReturn

from torch import Tensor

Refuse = Callable[[], NoReturn]


class UnknownNumber:
    """To compute with it, compare it or show it calls `refuse`."""

    kind: type
    refuse: Refuse

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.kind


def _refuse(number: UnknownNumber, *_: Any) -> NoReturn:
    number.refuse()


for _kind in (int, float):
    for _name in {*vars(_kind), "__str__", "__reduce_ex__"} - {"__new__", "__getattribute__", "__doc__"}:
        setattr(UnknownNumber, _name, _refuse if callable(getattr(_kind, _name)) else property(_refuse))


class Count(UnknownNumber):
    """The element `number` of `counts`, which only the program can compute."""

    kind = int

    def __init__(self, counts: Tensor, number: int, refuse: Refuse) -> None:
        self.counts, self.number, self.refuse = counts, number, refuse


class Draw(UnknownNumber):
    """A random number. It can be compared with one outside its range, as LayerDrop does when it is off."""

    kind = float

    def __init__(self, ends: tuple[float, float], refuse: Refuse) -> None:
        self._ends, self.refuse = ends, refuse

    def _compare(self, compare: Callable[[Any, Any], bool], bound: Any) -> bool:
        outcomes = {compare(end, bound) for end in self._ends} if type(bound) in (int, float) else set()
        return outcomes.pop() if len(outcomes) == 1 else self.refuse()

    __lt__, __le__ = partialmethod(_compare, operator.lt), partialmethod(_compare, operator.le)
    __gt__, __ge__ = partialmethod(_compare, operator.gt), partialmethod(_compare, operator.ge)
