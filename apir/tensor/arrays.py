"""Finding the NumPy arrays that tensors were made from. Neither a storage nor the collector knows of them."""

from __future__ import annotations

import gc
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

_MOST_OBJECTS, _DEEPEST = 2**16, 8


def in_arrays(tensors: Iterable[Tensor], root: object) -> set[int]:
    """The ids of those that lie in an array which `root` or the calling code can reach."""
    foreign = {
        id(each): each.untyped_storage().data_ptr()
        for each in tensors
        if each.is_cpu and each.layout is torch.strided and not each.untyped_storage().resizable()
    }
    addresses, found = set(foreign.values()), set[int]()
    for array in _arrays_near(root) if addresses else ():
        owner = array.base if isinstance(array.base, numpy.ndarray) else array
        start = owner.__array_interface__["data"][0]
        found.update(address for address in addresses if start <= address < start + owner.nbytes)
        if found == addresses:
            break
    return {key for key, address in foreign.items() if address in found}


def _arrays_near(root: object) -> Iterator[Any]:
    level = [root, *(each for frame, _ in traceback.walk_stack(sys._getframe()) for each in _variables(frame))]
    seen: set[int] = set()
    closed = (type, ModuleType, FunctionType, FrameType, Tensor)
    for _ in range(_DEEPEST):
        new = {id(each): each for each in level[:_MOST_OBJECTS] if id(each) not in seen}
        seen.update(new)
        yield from (each for each in new.values() if issubclass(type(each), numpy.ndarray))
        # Small containers first, so that a dataset does not crowd them out.
        parts = (gc.get_referents(each) for each in new.values() if not issubclass(type(each), closed))
        level = [each for part in sorted(parts, key=len) for each in part[:_MOST_OBJECTS]]


def _variables(frame: FrameType) -> list[Any]:
    if str(frame.f_globals.get("__name__")).partition(".")[0] in ("apir", "torch"):
        return []
    variables = [*(own := frame.f_locals).values(), *frame.f_globals.values()]
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(own) == 3:
        # Before Python 3.13 the frame keeps this copy, which would keep alive what the function deletes.
        own.clear()
    return variables
