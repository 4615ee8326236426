"""Questions about the autograd graph that tracing forward has built."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from apir.frontend.refusal import Refusal
from apir.frontend.torch_internals import base_of, is_real


def takes_gradient(tensor: torch.Tensor) -> bool:
    """A view made under `no_grad` says that it requires a gradient, but passes none on."""
    return tensor.requires_grad and (tensor.grad_fn is not None or base_of(tensor) is None)


def has_custom_function(roots: Iterable[torch.Tensor]) -> bool:
    """Whether backward runs an `autograd.Function`. Only those can lead it to a real tensor, which is refused."""
    seen = _nodes_behind(roots)
    for node in seen:
        if hasattr(node, "variable") and is_real(node.variable):
            raise Refusal(
                "cannot capture the model: it gives an autograd.Function a tensor that needs a gradient but is not "
                "the model's own. Make that tensor a parameter, or pass it to forward"
            )
    return any(isinstance(node, BackwardCFunction) and not hasattr(node, "is_control_flow") for node in seen)


def leaves_behind(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The leaves that a gradient for the tensor would reach."""
    if tensor.grad_fn is None:
        return [tensor] if takes_gradient(tensor) else []
    return [node.variable for node in _nodes_behind([tensor]) if hasattr(node, "variable")]


def _nodes_behind(roots: Iterable[torch.Tensor]) -> set[Any]:
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        following = {each for each, _ in pending.pop().next_functions if each is not None} - seen
        seen |= following
        pending += following
    return seen
