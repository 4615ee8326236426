"""What the user's backward code works with.

What forward hands to it, in `ctx` or a closure, stays whatever takes its old place. The rest it looks up when it runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import CellType, FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction

from apir.frontend.fingerprint import Fingerprint, cell_contents
from apir.frontend.stand_ins import StandIn, StandIns
from apir.frontend.torch_internals import untraced


def handed_to(frame: FrameType, state: Fingerprint) -> list[Any]:
    """For a function that autograd has just called. It does not look into the objects of `state`."""
    lasting = {id(cell_contents(each).get("value")) for each in state.objects if type(each) is CellType}
    given = frame.f_locals.items()
    values = [value for name, value in given if name not in frame.f_code.co_freevars or id(value) not in lasting]
    with untraced():
        values += [(vars(each), each.saved_tensors) for each in values if isinstance(each, BackwardCFunction)]
        reached = Fingerprint(state)
        reached.add(values)
    return [*(reached.objects[number] for number in reached.revisited), *reached.objects[len(state.objects) :]]


class Handover:
    """For one capture. Its methods take the objects of a call's state, in the order of `numbers`, which is by `id`."""

    def __init__(
        self, ir: str, arguments: Sequence[StandIn], stand_ins: StandIns, handed: list[Any], numbers: Mapping[int, int]
    ) -> None:
        self.keys = list(map(id, arguments))
        """One for each argument, and the same in every trace of backward for one of forward."""
        self.late = [number for number, each in enumerate(arguments) if each in stand_ins.late.values()]
        """The arguments that backward looks up."""
        self.early = [number for number, each in enumerate(arguments) if each in stand_ins.early]
        """Those that it is handed. It may look these up too, and then finds the same tensors."""
        early = [arguments[number].real for number in self.early]
        self._in_place = [(numbers[id(each)], each) for each in early if id(each) in numbers]
        self._handed = [(numbers[id(each)], each) for each in handed if id(each) in numbers]
        is_looked_up = [number in self.late and id(each.real) in numbers for number, each in enumerate(arguments)]
        self.computation = ir, [key for key, is_late in zip(self.keys, is_looked_up) if not is_late]
        """Equal where one program will do for both."""

    def confuses_tensors(self, objects: Sequence[Any]) -> bool:
        """Whether an early argument, which was still in its place when backward was traced, has been replaced."""
        return any(objects[number] is not each for number, each in self._in_place)

    def substitutes(self, objects: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Each object that this call would hand over, with the equal one that the trace has in its place."""
        return [(objects[number], each) for number, each in self._handed if objects[number] is not each]
