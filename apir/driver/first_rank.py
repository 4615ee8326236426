"""Running Python that uses a model's weights on rank 0 alone, which fetches those that it needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from apir.comm import World
from apir.containers import map_tensors, tensors_in
from apir.driver.fallback.rerun import swapped
from apir.errors import Error
from apir.frontend.inner_tensors import flattened, map_inner
from apir.materialize.slots import Slot, slots_of
from apir.storage.fetched import fetched, lazy_of
from apir.storage.gathering import on_first_rank
from apir.storage.lazy import LazyTensor

T = TypeVar("T")


def with_weights_on_first_rank(
    model: nn.Module, arguments: Any, work: Callable[[Any], T], world: World, what: str
) -> T | None:
    """Every rank calls it. `work` gets the arguments, and what it writes to the weights goes to all ranks."""
    slots = [slot for slot in slots_of(model) if not slot.tensor.is_meta]
    own = {slot.name: slot.tensor for slot in slots}
    given = flattened((f"argument {index}", each) for index, each in enumerate(tensors_in(arguments)))
    named = {id(each): (name, each) for name, each in (*given, *reversed(own.items())) if not each.is_meta}
    changed, trained = dict[str, Tensor](), dict[str, bool]()

    def run(lazy: dict[str, LazyTensor]) -> T:
        swaps = {key: fetched(lazy[name], each) for key, (name, each) in named.items()}
        with contextlib.ExitStack() as stack:
            swapped_arguments = map_tensors(lambda x: map_inner(lambda each: swaps.get(id(each), each), x), arguments)
            stack.enter_context(swapped(model, swaps))
            for slot in (slot for slot in slots if slot.within):
                stack.enter_context(mock.patch.dict(slot.entries, {slot.attribute: swaps[id(own[slot.name])]}))
            result = work(swapped_arguments)
            changed.update(_changes({slot: lazy[named[id(own[slot.name])][0]] for slot in slots}, what))
            trained.update((slot.name, slot.tensor.requires_grad) for slot in slots)
        return result

    result = on_first_rank(world, dict(named.values()), run, what)
    dtypes, trained = world.gather_objects(({name: each.dtype for name, each in changed.items()}, trained), what)[0]
    for name, dtype in dtypes.items():
        _write(own[name], changed.pop(name, None), dtype, world, what)
    for name in (name for name in own if own[name].requires_grad != trained[name]):
        own[name].requires_grad = trained[name]
    return result


def _changes(before: Mapping[Slot, LazyTensor], what: str) -> dict[str, Tensor]:
    changed = {}
    for slot, old in before.items():
        tensor = slot.entries.get(slot.attribute)
        if tensor is None or tensor.shape != old.shape:
            raise Error(f"{what} runs on rank 0 alone, and has removed or resized {slot.name}; do that outside it")
        if (lazy := lazy_of(tensor)) is not old and not _are_equal(new := lazy.full(), old.full()):
            changed[slot.name] = new
    return changed


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(*(each.flatten().view(torch.uint8) for each in (first, second)))


def _write(tensor: Tensor, values: Tensor | None, dtype: torch.dtype, world: World, what: str) -> None:
    with torch.inference_mode(False), torch.no_grad():
        if dtype != tensor.dtype:
            tensor.data = tensor.data.to(dtype)
        values = torch.empty(tensor.shape, dtype=dtype, device="cpu") if values is None else values
        world.broadcast([values := values.to(tensor.device)], what)
        tensor.copy_(values)
