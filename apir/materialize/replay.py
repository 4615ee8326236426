"""Giving the parameters from `apir.deferred_init` their shards, one storage at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Set

import torch
from torch import Tensor, nn

from apir.comm import World
from apir.errors import Error
from apir.materialize.deferred import defer
from apir.materialize.op_log import Memory, View, contents_of, plain_ops
from apir.materialize.recorded import RecordedTensor, become, realize
from apir.materialize.slots import Slot, slots_of
from apir.strategy import BUILT_FOR

_WHAT = "replaying the model's constructor"


def request_replay(model: nn.Module) -> None:
    """Move the model's recorded parameters to the meta device, with a request for their values."""
    slots = [(slot, tensor) for slot in slots_of(model) if isinstance(tensor := slot.tensor, RecordedTensor)]
    parameters = {id(tensor) for slot, tensor in slots if slot.is_parameter}
    attributes = (each for module in model.modules() for each in vars(module).values())
    groups: dict[Memory, dict[int, RecordedTensor]] = {}
    for tensor in (*(tensor for _, tensor in slots), *attributes):
        if isinstance(tensor, RecordedTensor):
            groups.setdefault(tensor._view.memory, {})[id(tensor)] = tensor
    views: dict[int, View] = {}
    with plain_ops():
        for memory, group in groups.items():
            tensors = list(group.values())
            # Shards could not follow each other's writes, so these are as in any other model.
            is_shared = not parameters.issuperset(group) or _overlap(each._view for each in tensors)
            if is_shared or memory.storage is not None or any(each.grad is not None for each in tensors):
                realize(memory)
                continue
            memory.is_handed_over = True
            for tensor in tensors:
                views[id(tensor)] = tensor._view
                become(tensor, torch.empty_like(tensor._view.on(memory.on_meta)))
                vars(tensor)[BUILT_FOR] = memory.device
    if views:
        defer(model, [Replay({slot: views[id(tensor)] for slot, tensor in slots if id(tensor) in views})])


def _overlap(views: Iterable[View]) -> bool:
    spans = sorted(each.span for each in views)
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


class Replay:
    """A `FillRequest`. As for any model, rank 0's values count, so only rank 0 computes them."""

    def __init__(self, views: dict[Slot, View]) -> None:
        self._views, self.identity = views, f"apir.deferred_init of {len(views)} tensors"
        self.slots = self.overwrites = list(views)
        self.world: World | None = None

    def run(self, blank: set[int], needless: Set[int]) -> list[Slot]:
        groups: dict[Memory, dict[int, tuple[Tensor, View]]] = {}
        for slot, view in self._views.items():
            if id(tensor := slot.tensor) not in needless and not tensor.is_meta:
                groups.setdefault(view.memory, {})[id(tensor)] = tensor, view
        for memory, group in groups.items():
            self._fill(memory, group.values())
            blank.difference_update(group)
        return []

    def _fill(self, memory: Memory, targets: Iterable[tuple[Tensor, View]]) -> None:
        world, failure = self.world, None
        try:
            with plain_ops():
                storage = contents_of(memory) if world is None or 0 in world.ranks else memory.allocate()
        except Exception as error:
            failure = repr(error)
            raise
        finally:
            failures = [] if world is None else world.gather_objects(failure, _WHAT)
        for rank, problem in enumerate(failures):
            if problem is not None:
                raise Error(f"{_WHAT} failed on rank {rank}: {problem}")
        for tensor, view in targets:
            values = view.on(storage).to(tensor.device).contiguous()
            if world is not None:
                world.broadcast([values], _WHAT)
            tensor.copy_(values)
