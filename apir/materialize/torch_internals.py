"""The uses of PyTorch's private API by `apir.deferred_init`."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from apir.overrides import overridden


def subclasses_made_from(convert: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """On this thread, the data of each new instance of a subclass, such as of `nn.Parameter`, go through `convert`."""
    importlib.import_module("torch._dynamo")  # It keeps the function that it finds, and the first op would import it.
    make = Tensor._make_subclass

    def make_subclass(kind: Any, data: Tensor, *args: Any, **kwargs: Any) -> Any:
        return make(kind, convert(data), *args, **kwargs)

    return overridden(Tensor, "_make_subclass", staticmethod(make_subclass))


@cache
def written_by(op: OpOverload) -> dict[int, str]:
    """The arguments that it may write to, by position. It knows of batch norm, whose schema does not say."""
    info: Any = torch._C._SchemaInfo(op._schema)
    return {index: each.name for index, each in enumerate(op._schema.arguments) if info.is_mutable(each.name)}


@contextlib.contextmanager
def modes_enabled() -> Iterator[None]:
    """`torch.tensor` turns dispatch modes off while it reads a list's items, and a replay needs one to draw again."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.Python, False), guard(keys.PythonTLSSnapshot, False):
        yield
