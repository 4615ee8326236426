"""Values kept as the ops that compute them. Any one can be replayed, with only the ops that it depends on."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from apir.containers import tree_leaves, tree_map_only
from apir.dialect.torch_internals import OpOverload
from apir.frontend.torch_internals import untraced, without_autocast
from apir.rng import drawing_from

aten = torch.ops.aten
_FILLS = (aten.fill_, aten.zero_, aten.copy_, aten.normal_, aten.uniform_)
"""They do not read what they write to, so earlier writes need not be replayed."""
_numbers = itertools.count()


class Memory:
    """One storage, which all its views share."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.device, self.on_meta = device, UntypedStorage(nbytes, device="meta")
        self.last_write: Step | None = None
        self.storage: UntypedStorage | None = None
        """Its data, once it has had to get them for good. Later writes go there, and are not logged."""
        self.tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.is_in_weight = False
        """Whether it holds an inner tensor of a parameter."""
        self.is_handed_over = False
        """Whether its parameters have left it for a mesh."""

    def keep(self) -> UntypedStorage:
        self.storage, self.last_write = contents_of(self), None
        return self.storage

    def allocate(self) -> UntypedStorage:
        return torch.empty(self.on_meta.nbytes(), dtype=torch.uint8, device=self.device).untyped_storage()


Storages = dict[Memory, UntypedStorage]


@dataclass(frozen=True)
class View:
    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor, memory: Memory) -> View:
        return View(memory, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)

    @property
    def span(self) -> tuple[int, int]:
        """Its first byte, and the one after its last."""
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride))
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    @property
    def is_all_of_memory(self) -> bool:
        is_as_large = math.prod(self.shape) * self.dtype.itemsize == self.memory.on_meta.nbytes()
        return is_as_large and self.on(self.memory.on_meta).is_contiguous()


class Step:
    """One call of an op. `View`s stand for the tensors that have no data."""

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.number, self._default_dtype = next(_numbers), torch.get_default_dtype()
        self.operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, View)]
        is_overwritten = op.overloadpacket in _FILLS and isinstance(args[0], View) and args[0].is_all_of_memory
        self.needs = last_writes(each.memory for each in self.operands[is_overwritten:])
        self.results: dict[int, View] = {}
        """Those that it allocates, by their numbers among the leaves of what it returns."""
        self.generator: torch.Generator | None = None
        """For a random op, a copy of its generator from before the draw."""

    @property
    def memories(self) -> set[Memory]:
        return {each.memory for each in self.operands}

    def call(self, storages: Storages, generator: torch.Generator | None) -> Any:
        storages.update({each: each.allocate() for each in self.memories if each not in storages})
        args, kwargs = tree_map_only(View, lambda view: view.on(storages[view.memory]), (self.args, self.kwargs))
        with contextlib.ExitStack() as stack:
            if generator is not None:
                args, kwargs = tree_map_only(torch.Generator, lambda _: generator, (args, kwargs))
                stack.enter_context(drawing_from(generator))
            if (now := torch.get_default_dtype()) != self._default_dtype:
                stack.callback(torch.set_default_dtype, now)
                torch.set_default_dtype(self._default_dtype)
            return self.op(*args, **kwargs)

    def run_again(self, storages: Storages, wanted: Counter[Memory]) -> None:
        leaves = tree_leaves(self.call(storages, self.generator and self.generator.clone_state()))
        for index, view in self.results.items():
            if wanted[view.memory]:
                storages[view.memory] = storage = leaves[index].untyped_storage()
                # A kernel may lay its result out otherwise than its meta kernel does.
                if View.of(leaves[index], view.memory) != view or storage.nbytes() < view.memory.on_meta.nbytes():
                    storages[view.memory] = storage = view.memory.allocate()
                    view.on(storage).copy_(leaves[index])


def last_writes(memories: Iterable[Memory]) -> list[Step]:
    return [each.last_write for each in memories if each.last_write is not None]


@contextlib.contextmanager
def plain_ops() -> Iterator[None]:
    """Whatever modes the caller is in."""
    with untraced(), without_autocast(), torch.inference_mode(False), torch.no_grad():
        yield


def replay(steps: Iterable[Step], wanted: Iterable[Memory]) -> Storages:
    """New storages with what the memories held after these steps. All else is freed after its last use."""
    pending, needed = list(steps), set[Step]()
    while pending:
        if (step := pending.pop()) not in needed:
            needed.add(step)
            pending += step.needs
    uses, storages = Counter([*wanted, *(each for step in needed for each in step.memories)]), Storages()
    for step in sorted(needed, key=lambda step: step.number):
        step.run_again(storages, uses)
        for memory in step.memories:
            uses[memory] -= 1
            if not uses[memory]:
                del storages[memory]
    return storages


def contents_of(memory: Memory) -> UntypedStorage:
    return replay(last_writes([memory]), [memory])[memory] if memory.storage is None else memory.storage
