"""What forward hands to the user's backward code, in `ctx` or a closure. That stays, whatever takes its old place."""

from __future__ import annotations

from types import CellType, FrameType
from typing import Any

from torch.autograd.function import BackwardCFunction

from apir.frontend.fingerprint import Fingerprint, cell_contents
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
