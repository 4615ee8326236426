"""Returned tensors that share memory with an argument or with each other, as they must in the compiled model too."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction

from apir.dialect.torch_sizes import from_torch
from apir.frontend.graph_break import GraphBreak
from apir.frontend.tracing.backward import takes_gradient
from apir.ir.binding import bind
from apir.ir.sizes import Values

aten = torch.ops.aten


class ViewOp(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    number: int
    """Which of the op's results is meant."""

    def settled(self) -> ViewOp:
        return ViewOp(self.op, *fx.node.map_aggregate((self.args, self.kwargs), from_torch), self.number)

    def __call__(self, tensor: torch.Tensor, sizes: Values) -> torch.Tensor:
        args, kwargs = bind((self.args, self.kwargs), sizes) if sizes else (self.args, self.kwargs)
        result = self.op(tensor, *args, **kwargs)
        return result if isinstance(result, torch.Tensor) else result[self.number]


def lineage(node: fx.Node) -> Iterator[fx.Node]:
    """The tensor, the one that it is a view of, and so on to the owner of the memory."""
    yield node
    while node.target is operator.getitem:
        call: Any = node.args[0]
        if not getattr(call.target, "is_view", False):
            return
        yield (node := call.args[0])


def shared_bases(outputs: Collection[fx.Node]) -> list[fx.Node]:
    """The tensors that are not returned, but have several views that are, and that may overlap."""
    families: dict[fx.Node, list[list[fx.Node]]] = defaultdict(list)
    for line in (list(lineage(node)) for node in outputs):
        if not any(each in outputs or "fake_arg" in each.meta for each in line[1:]):
            families[line[-1]].append(line[::-1])
    found = []
    for lines in (lines for lines in families.values() if len(lines) > 1):
        depth = next(depth for depth, level in enumerate(zip(*lines)) if len(set(level)) > 1)
        parts = [line[depth] for line in lines]
        is_split = len({part.args[0] for part in parts}) == 1 and len(set(parts)) == len(parts)
        found += [] if is_split else [lines[0][depth - 1]]
    return found


class OutputView(NamedTuple):
    steps: tuple[ViewOp, ...]
    has_own_gradient: bool
    """Whether the steps would bypass backward code of the user's, or a `detach()`."""


def view_of(
    node: fx.Node, tensors: Mapping[fx.Node, torch.Tensor], outputs: Container[fx.Node], hooked: Container[int]
) -> tuple[fx.Node, OutputView]:
    """The argument or output that `node` is a view of, or else `node`. `hooked` has the ids of tensors with hooks."""
    line, tensor = list(lineage(node)), tensors[node]
    end = max((index for index, each in enumerate(line) if each in outputs or "fake_arg" in each.meta), default=0)
    steps: list[ViewOp] = []
    is_special = False
    for each in line[:end]:
        call: Any = each.args[0]
        if "layout" in call.meta:  # Uncompiled, `apir.shard` returns the tensor itself.
            continue
        if call.target is aten.as_strided.default:
            raise GraphBreak(
                f"cannot capture the model at {call.meta['location']}: it returns a view that as_strided has made of "
                "an argument or of another result. Return a clone"
            )
        own = tensors.get(each, tensor)
        is_special |= (
            call.target is aten.detach.default or id(own) in hooked or isinstance(own.grad_fn, BackwardCFunction)
        )
        steps.insert(0, ViewOp(call.target, call.args[1:], call.kwargs, each.args[1]))  # type: ignore[arg-type]
    if steps and (is_special or not takes_gradient(tensor)):
        steps.insert(0, ViewOp(aten.detach.default, (), {}, 0))
    return line[end], OutputView(tuple(steps), is_special and takes_gradient(tensor))


class WithGradientOf(torch.autograd.Function):
    """The memory of one tensor, whose gradient goes to another."""

    @staticmethod
    def forward(ctx: Any, receiver: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
        return memory.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
