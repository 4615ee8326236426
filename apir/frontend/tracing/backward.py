"""The autograd graph of a trace, and the inputs of the user's backward code.

What forward hands to that code, in `ctx` or a closure, is fixed at the call. The rest it looks up when it runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import CellType, FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from apir.frontend.graph_break import GraphBreak
from apir.frontend.guards.fingerprint import Fingerprint, cell_contents
from apir.frontend.torch_internals import base_of, is_real, untraced
from apir.frontend.tracing.fake_tensors import FakeArg, FakeArgs


def takes_gradient(tensor: torch.Tensor) -> bool:
    """A view made under `no_grad` says that it requires a gradient, but passes none on."""
    return tensor.requires_grad and (tensor.grad_fn is not None or base_of(tensor) is None)


def has_custom_function(roots: Iterable[torch.Tensor]) -> bool:
    """Whether backward runs an `autograd.Function`. Only those can lead it to a real tensor, which is a graph break."""
    seen = nodes_behind(roots)
    for node in seen:
        if hasattr(node, "variable") and is_real(node.variable):
            raise GraphBreak(
                "cannot capture the model: it gives an autograd.Function a tensor that needs a gradient but is not "
                "the model's own. Make that tensor a parameter, or pass it to forward"
            )
    return any(isinstance(node, BackwardCFunction) and not hasattr(node, "is_control_flow") for node in seen)


def leaves_behind(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The leaves that a gradient for the tensor would reach."""
    if tensor.grad_fn is None:
        return [tensor] if takes_gradient(tensor) else []
    return [node.variable for node in nodes_behind([tensor]) if hasattr(node, "variable")]


def nodes_behind(roots: Iterable[torch.Tensor]) -> set[Any]:
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        following = {each for each, _ in pending.pop().next_functions if each is not None} - seen
        seen |= following
        pending += following
    return seen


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


class BackwardInputs:
    """For one capture. Its methods take the objects of a call's state, in the order of `numbers`, which is by `id`."""

    def __init__(
        self, ir: str, arguments: Sequence[FakeArg], fake_args: FakeArgs, handed: list[Any], numbers: Mapping[int, int]
    ) -> None:
        self.keys = list(map(id, arguments))
        """One for each argument, and the same in every trace of backward for one of forward."""
        self.late = [number for number, each in enumerate(arguments) if each in fake_args.late.values()]
        """The arguments that backward looks up."""
        self.early = [number for number, each in enumerate(arguments) if each in fake_args.early]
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
