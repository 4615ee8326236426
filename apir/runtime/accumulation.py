"""`apir.no_sync`: gradients that are summed over several backward passes travel once."""

from __future__ import annotations

from torch import Tensor

from apir.comm import World
from apir.comm.resharding import LocalShards
from apir.ir.types import TensorType
from apir.runtime.torch_internals import after_backward
from apir.tensor.unreduced import UnreducedGradient, reduce_all, unreduced


class Accumulation:
    """One model's gradients that are still partial."""

    def __init__(self) -> None:
        self.depth = 0
        """How many `no_sync` blocks are open."""
        self._is_switched_off = False
        self._parameters: dict[int, Tensor] = {}
        self._is_brief = False
        """Whether they wait only for the end of the running backward pass."""

    def __reduce__(self) -> tuple[type[Accumulation], tuple[()]]:
        return Accumulation, ()

    def switch(self, is_off: bool) -> None:
        """DDP and FSDP also have a switch for the sync. While that is off, it counts as one open block."""
        self.depth += is_off - self._is_switched_off
        self._is_switched_off = is_off

    def defers(self) -> bool:
        """Whether the next call should leave its gradients partial."""
        if self._parameters and not self._pending():
            self.sync()
        return self.depth > 0 or (bool(self._parameters) and not self._is_brief)

    def add(self, world: World, parameter: Tensor, source: TensorType, shares: LocalShards) -> None:
        earlier = unreduced(parameter.grad)
        if earlier is not None and earlier.shares is not None and earlier.shares_type == source:
            earlier.add(shares)
            return
        if earlier is not None:
            self.sync()
        parameter.grad = UnreducedGradient(world, parameter, source, shares, self._pending).tensor()
        self._parameters[id(parameter)] = parameter

    def sync(self) -> None:
        """Leave each `.grad` as it would be without `no_sync`."""
        reduce_all(self._pending())
        for parameter in self._parameters.values():
            if (gradient := unreduced(parameter.grad)) is not None:
                parameter.grad, gradient.is_replaced = gradient.total, True
        self._parameters, self._is_brief = {}, False

    def _pending(self) -> list[UnreducedGradient]:
        gradients = (unreduced(parameter.grad) for parameter in self._parameters.values())
        return [each for each in gradients if each is not None and each.shares is not None]


class AccumulationInParts(Accumulation):
    """The model's, for one of several programs in a backward pass. The others may still have shares to add."""

    def __init__(self, whole: Accumulation) -> None:
        self._whole = whole
        self.shares_weights = False
        """Whether to leave the gradients partial in any case, since other programs add to most of them."""

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self._whole.depth

    def defers(self) -> bool:
        return self._whole.defers() or self.shares_weights

    def add(self, world: World, parameter: Tensor, source: TensorType, shares: LocalShards) -> None:
        self._whole._is_brief |= not self._whole.depth and not self._whole._parameters
        self._whole.add(world, parameter, source, shares)

    def sync(self) -> None:
        if self._whole._parameters:
            after_backward(self._whole.sync)
