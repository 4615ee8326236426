"""Weights that are tied in a model and differ in a file. `from_pretrained` unties them, as T5 needs."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from apir.checkpoint.conversion import is_pretrained
from apir.checkpoint.reader import Reader
from apir.errors import Error
from apir.materialize.slots import Slot
from apir.storage.boxes import Box, split

_ELEMENTS_COMPARED = 2**12


def differing_ties(reader: Reader, own: Sequence[tuple[str, Slot]]) -> dict[str, str]:
    """Each name whose stored tensor differs from that of the first name of its slot, with that name."""
    firsts: dict[Slot, str] = {}
    pairs = [(name, firsts.setdefault(slot, name)) for name, slot in own if name in reader.tensors]
    return {name: first for name, first in pairs if name != first and not _begin_alike(reader, name, first)}


@contextlib.contextmanager
def untied(model: Any, name: str, problem: str) -> Iterator[None]:
    """If the body raises, the weight is tied again."""
    path, _, attribute = name.rpartition(".")
    tied = getattr(module := model.get_submodule(path), attribute)
    if not is_pretrained(model):
        raise Error(f"{problem}. Give one of them a Parameter of its own")
    if is_optimized([tied]):
        raise Error(f"{problem}. Load the weights before making the optimizer, which would miss the new parameter")
    setattr(module, attribute, copy.deepcopy(tied))
    try:
        yield
    except BaseException:
        setattr(module, attribute, tied)
        raise
    getattr(model, "all_tied_weights_keys", {}).pop(name, None)


def is_optimized(parameters: Iterable[nn.Parameter]) -> bool:
    """Whether any optimizer has one of them."""
    if not (ids := set(map(id, parameters))):
        return False
    gc.collect()
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return any(id(each) in ids for group in groups for each in group["params"])


def _begin_alike(reader: Reader, *keys: str) -> bool:
    starts = []
    for key in keys:
        stored = reader.tensors[key]
        whole = Box(stored.chunks[0].offsets, torch.empty(stored.shape, device="meta"))
        start = torch.empty(next(split(whole, _ELEMENTS_COMPARED)).values.shape, dtype=torch.cdouble, device="cpu")
        reader.read(key, stored.chunks[0], [Box(whole.offsets, start)])
        starts.append(start)
    return starts[0].shape == starts[1].shape and torch.allclose(starts[0], starts[1], 0, 0, equal_nan=True)
