"""Where a model keeps its tensors, and the shards of them that this process holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor, nn

from apir.frontend.inner_tensors import flattened, is_table
from apir.frontend.structure import tensor_attributes
from apir.frontend.torch_internals import members_of
from apir.ir.mesh import Coordinates
from apir.tensor import ShardedTensor

NAMES_SHOWN = 5


@dataclass(frozen=True)
class Slot:
    """One parameter or buffer of one module. It outlasts the tensor, which `model.half()` may replace."""

    module: nn.Module
    attribute: str
    is_parameter: bool
    name: str = field(compare=False)
    within: tuple[str, ...] = ()
    """For an inner tensor, as of a quantized weight: the attributes that lead from the module to its owner."""

    @property
    def entries(self) -> dict[str, Tensor]:
        if self.within:
            return vars(reduce(getattr, self.within, self.module))
        return members_of(vars(self.module))[0 if self.is_parameter else 1]

    @property
    def tensor(self) -> Tensor:
        return self.entries[self.attribute]


def slots_of(model: nn.Module, prefix: str = "", recurse: bool = True) -> list[Slot]:
    """A tied tensor has several."""
    slots = []
    for path, module in model.named_modules(prefix=prefix) if recurse else [(prefix, model)]:
        if isinstance(module, torch.jit.ScriptModule):
            continue  # Its tensors are held in C++.
        for are_parameters, entries in zip((True, False), members_of(vars(module))[:2]):
            for name, tensor in flattened(item for item in entries.items() if item[1] is not None):
                *within, attribute = [name] if name in entries else name.split(".")
                is_parameter = are_parameters and not (within and is_table(tensor))
                slots.append(Slot(module, attribute, is_parameter, f"{path}.{name}".lstrip("."), tuple(within)))
    return slots


@contextlib.contextmanager
def hidden(slots: Iterable[Slot]) -> Iterator[None]:
    """Put meta tensors in the slots for a while, so that writes to them do nothing."""
    originals = {slot: slot.tensor for slot in slots}
    try:
        for slot, tensor in originals.items():
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            blank = nn.Parameter(blank, tensor.requires_grad) if slot.is_parameter else blank
            vars(blank).update(tensor_attributes(tensor))  # They lead to the slots of its inner tensors.
            slot.entries[slot.attribute] = blank
        yield
    finally:
        for slot, tensor in originals.items():
            slot.entries[slot.attribute] = tensor


def local_shards(tensor: Tensor) -> list[tuple[Coordinates, Tensor]]:
    """This process's distinct shards, each with a holder's coordinates. After a write, call `written`."""
    if not isinstance(tensor, ShardedTensor):
        return [({}, tensor.detach())]
    shards = tensor._shards
    places = [tensor.world.mesh.coordinates(group[0]) for group in shards.layout.groups]
    return list(zip(places, shards.read("setting weights")))


def written(tensor: Tensor) -> None:
    if isinstance(tensor, ShardedTensor):
        tensor._shards.written("setting weights")
        torch.autograd.graph.increment_version(tensor)


def listed(names: Iterable[str]) -> str:
    every = list(names)
    rest = len(every) - NAMES_SHOWN
    return ", ".join(every[:NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
