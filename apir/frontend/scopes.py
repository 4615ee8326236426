"""The graph that is being recorded: the whole call's, or that of one region of `torch.cond` or `torch.while_loop`."""

from __future__ import annotations

import torch
from torch import fx


class Scope:
    def __init__(self, outer: Scope | None = None) -> None:
        self.outer, self.graph = outer, fx.Graph()
        self.nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        """By the `id` of the tensor."""
        self.lifted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By its `id`, each tensor from outside, with the leaf that takes its place. Autograd stops at those."""

    def is_outside(self, tensor: torch.Tensor) -> bool:
        return self.outer is not None and (id(tensor) in self.outer.nodes or self.outer.is_outside(tensor))
