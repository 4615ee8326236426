"""Running Python that uses a model's weights on rank 0 alone, which fetches those that it needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from apir.comm import World
from apir.containers import map_tensors, tensors_in
from apir.driver.fallback.rerun import swapped
from apir.errors import Error
from apir.frontend.capture import ALONE
from apir.frontend.inner_tensors import flattened, map_inner
from apir.materialize.slots import Slot, slots_of
from apir.storage.fetched import Fetching, fetching, lazy_of
from apir.storage.gathering import on_first_rank
from apir.storage.lazy import LazyTensor
from apir.tensor import ShardedTensor

T = TypeVar("T")


class _Outcome(NamedTuple):
    """What has become of a slot. Slots go by their numbers."""

    first: int
    """The first slot that now has the same tensor."""
    origin: int | None
    """The slot that had that tensor before. None for a new parameter."""
    dtype: torch.dtype | None
    """None if the values are as they were."""
    requires_grad: bool


def with_weights_on_first_rank(
    model: nn.Module, arguments: Any, work: Callable[[Any], T], world: World, what: str
) -> T | None:
    """Every rank calls it. `work` gets the arguments, and what it does to the weights is then done on all ranks."""
    slots = [slot for slot in slots_of(model) if not slot.tensor.is_meta]
    own = [slot.tensor for slot in slots]
    given = flattened((f"argument {index}", each) for index, each in enumerate(tensors_in(arguments)))
    named = {id(x): (name, x) for name, x in (*given, *((s.name, s.tensor) for s in slots)) if not x.is_meta}
    outcomes, written, modules = list[_Outcome](), dict[int, Tensor](), list(model.modules())

    def run_with(made: Fetching, lazy: dict[int, LazyTensor]) -> T:
        swaps: dict[int, Tensor] = {key: made.tensor(lazy[key], each) for key, (_, each) in named.items()}
        # A state dict among the arguments follows the weights.
        by_memory = {_memory_of(each): id(each) for each in own if each.layout is torch.strided}
        for key in named.keys() - map(id, own):
            if (alias := by_memory.get(_memory_of(named[key][1]))) is not None:
                swaps[key] = swaps[alias].detach()
        with contextlib.ExitStack() as stack:
            fetched = map_tensors(lambda x: map_inner(lambda each: swaps.get(id(each), each), x), arguments)
            stack.enter_context(swapped(model, swaps))
            for slot, tensor in (each for each in zip(slots, own) if each[0].within):
                stack.enter_context(mock.patch.dict(slot.entries, {slot.attribute: swaps[id(tensor)]}))
            before = [slot.tensor for slot in slots]
            stack.callback(ALONE.reset, ALONE.set(True))
            result = work(fetched)
            outcomes.extend(_outcomes(slots, before, [lazy[id(each)] for each in own], written, what))
        return result

    def run(lazy: dict[str, LazyTensor]) -> T:
        with fetching() as made:
            return run_with(made, {key: lazy[name] for key, (name, _) in named.items()})

    result = on_first_rank(world, dict(named.values()), run, what)
    outcomes, modes = world.gather_objects((outcomes, [each.training for each in modules]), what)[0]
    with torch.inference_mode(False), torch.no_grad():
        _repeat(slots, outcomes, written, world, what)
    for module, is_training in zip(modules, modes):
        module.training = is_training
    return result


def _memory_of(tensor: Tensor) -> Hashable:
    """Equal for a tensor and its `detach()`."""
    if isinstance(tensor, ShardedTensor):
        return id(tensor._shards)
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _outcomes(
    slots: list[Slot], before: list[Tensor], values: list[LazyTensor], written: dict[int, Tensor], what: str
) -> list[_Outcome]:
    """It puts the values that have changed into `written`."""
    packed = {(slot.module, slot.within[0]) for slot in slots if slot.within}
    origins, firsts, outcomes = {id(each): number for number, each in enumerate(before)}, dict[int, int](), []
    for number, slot in enumerate(slots):
        if (tensor := slot.entries.get(slot.attribute)) is None or tensor.shape != values[number].shape:
            raise Error(f"{what} runs on rank 0 alone, and has removed or resized {slot.name}; do that outside it")
        # Only an ordinary parameter is known by its identity, to an optimizer or a tie.
        is_known = slot.is_parameter and not slot.within and (slot.module, slot.attribute) not in packed
        origin = origins.get(id(tensor)) if is_known else number
        first = firsts.setdefault(id(tensor), number) if is_known else number
        old = values[number if origin is None else origin]
        if first == number and (lazy := lazy_of(tensor)) is not old and not _are_equal(new := lazy.full(), old.full()):
            written[number] = new
        outcomes.append(_Outcome(first, origin, tensor.dtype if number in written else None, tensor.requires_grad))
    return outcomes


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(*(each.flatten().view(torch.uint8) for each in (first, second)))


def _repeat(slots: list[Slot], outcomes: list[_Outcome], written: dict[int, Tensor], world: World, what: str) -> None:
    before = [slot.tensor for slot in slots]
    tensors = {
        number: nn.Parameter(before[number].detach().clone(), False) if each.origin is None else before[each.origin]
        for number, each in enumerate(outcomes)
        if each.first == number
    }
    for number, (slot, outcome) in enumerate(zip(slots, outcomes)):
        slot.entries[slot.attribute] = tensor = tensors[outcome.first]
        if outcome.dtype is not None:
            for each in (tensor, tensor.grad):
                if each is not None and each.dtype != outcome.dtype:
                    each.data = each.data.to(outcome.dtype)
            values = written.get(number)
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if values is None else values
            world.broadcast([values := values.to(tensor.device)], what)
            tensor.copy_(values)
        if tensor.requires_grad != outcome.requires_grad:
            tensor.requires_grad = outcome.requires_grad
