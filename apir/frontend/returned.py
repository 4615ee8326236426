"""Returned tensors that share memory with an argument or with each other, as they must in the compiled model too."""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import fx

from apir.dialect.torch_sizes import from_torch
from apir.ir.binding import bind
from apir.ir.sizes import Values

aten = torch.ops.aten


class Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    number: int
    """Which of the op's results is meant."""

    def settled(self) -> Step:
        return Step(self.op, *fx.node.map_aggregate((self.args, self.kwargs), from_torch), self.number)

    def __call__(self, tensor: torch.Tensor, sizes: Values) -> torch.Tensor:
        args, kwargs = bind((self.args, self.kwargs), sizes) if sizes else (self.args, self.kwargs)
        result = self.op(tensor, *args, **kwargs)
        return result if isinstance(result, torch.Tensor) else result[self.number]


def view_of(
    node: fx.Node, tensor: torch.Tensor, outputs: Container[fx.Node], has_custom_backward: bool
) -> tuple[fx.Node, tuple[Step, ...]]:
    """The argument or output that `node` is a view of, and the steps from there; or else `node`, and no steps."""
    found: tuple[fx.Node, tuple[Step, ...]] = node, ()
    # Made again from its base, a view would bypass the user's own backward code.
    if tensor.requires_grad and (has_custom_backward or tensor.grad_fn is None):
        return found
    steps: tuple[Step, ...] = ()
    while node.target is operator.getitem:
        call: Any = node.args[0]
        op = call.target
        if not op.is_view or op is aten.as_strided.default or "layout" in call.meta:
            break
        if tensor.requires_grad and op is aten.detach.default:
            break
        steps = (Step(op, call.args[1:], call.kwargs, node.args[1]), *steps)  # type: ignore[arg-type]
        node = call.args[0]
        # A result with one element has to be plain, and a view of a larger tensor might not be.
        stays_plain = tensor.numel() != 1 or all(size == 1 for size in node.meta["geometry"].shape)
        if stays_plain and (node in outputs or "stand_in" in node.meta):
            found = node, steps if tensor.requires_grad else (Step(aten.detach.default, (), {}, 0), *steps)
    return found
