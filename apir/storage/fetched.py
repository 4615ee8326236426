"""Tensors for code that runs on rank 0 alone. They fetch their values from the ranks when that code uses them.

Values that are only read are dropped again. Those that are written to, viewed or handed to native code are kept.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from apir.containers import map_tensors, tensors_in
from apir.dialect.torch_internals import schema_of
from apir.frontend.inner_tensors import unsharded_class
from apir.frontend.structure import tensor_attributes
from apir.frontend.torch_internals import PARAMETER_MARK, mark_as_parameter
from apir.storage.gathering import lazy_here
from apir.storage.lazy import LazyTensor
from apir.tensor import torch_internals


@dataclass
class _Values:
    """What a tensor shares with its aliases."""

    fetching: Fetching
    lazy: LazyTensor
    kept: Tensor | None = None

    def get(self, keeps: bool) -> Tensor:
        with torch.inference_mode(False):
            values = self.lazy.full() if self.kept is None else self.kept
        self.kept = values if keeps else self.kept
        return values


class FetchedTensor(Tensor):
    """It is on the CPU."""

    _shared: _Values
    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is torch.ops.aten.detach.default:
            return _wrapping(args[0]._shared)
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], FetchedTensor):
            # Its aliases keep their shapes.
            values = op(args[0]._shared.get(True).detach(), *map_tensors(_fetch, args[1:]), **kwargs or {})
            args[0]._shared = _values_of(values, args[0])
            torch_internals.copy_geometry(args[0], values)
            return args[0]
        given = dict(zip((each.name for each in schema_of(op).arguments), args)) | (kwargs or {})
        for each in tensors_in([given.get(each.name) for each in schema_of(op).arguments if each.alias_info]):
            _fetch(each, keeps=True)
        return op(*map_tensors(_fetch, args), **map_tensors(_fetch, kwargs or {}))

    # Those of a parameter's own class would build another of that class around this one.
    to, cpu = Tensor.to, Tensor.cpu

    @property
    def data(self) -> Tensor:
        return torch_internals.untracked_alias(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, FetchedTensor):
            new = _wrapping(_values_of(new.detach(), self))
        torch_internals.copy_metadata(self, new)
        self._shared = new._shared

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self._shared
        return values.fetching.tensor(values.lazy if values.kept is None else lazy_here(values.kept.clone()), self)


def _fetch(tensor: Tensor, keeps: bool = False) -> Tensor:
    return tensor._shared.get(keeps) if isinstance(tensor, FetchedTensor) else tensor


def _values_of(ordinary: Tensor, beside: FetchedTensor) -> _Values:
    return _Values(beside._shared.fetching, lazy_here(ordinary), ordinary)


def _on_values(name: str, keeps: bool) -> Callable[..., Any]:
    def method(self: FetchedTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(_ordinary(self, keeps), name)(*args, **kwargs)

    return method


for _name in ("numpy", "data_ptr", "untyped_storage", "apply_", "__dlpack__", "__reduce_ex__"):
    setattr(FetchedTensor, _name, _on_values(_name, keeps=True))
for _name in ("tolist", "__repr__", "__format__"):
    setattr(FetchedTensor, _name, _on_values(_name, keeps=False))


class Fetching:
    """The fetched tensors of one call."""

    def __init__(self) -> None:
        self.alive: WeakValueDictionary[int, FetchedTensor] = WeakValueDictionary()

    def tensor(self, lazy: LazyTensor, like: Tensor) -> FetchedTensor:
        """With the attributes of `like`. If that is a parameter, so is this, and of its class."""
        kind = _own_class(like)
        tensor = _wrapping(_Values(self, lazy), _with_base(kind) if nn.Parameter in kind.__mro__[1:] else FetchedTensor)
        tensor.requires_grad = like.requires_grad
        vars(tensor).update(tensor_attributes(like))
        if isinstance(like, nn.Parameter):
            mark_as_parameter(tensor)
        return tensor

    def fetch_all(self) -> None:
        """The objects stay the same, and are ordinary tensors from now on."""
        while self.alive:
            _, tensor = self.alive.popitem()
            new = _ordinary(tensor, keeps=True)
            del tensor._shared
            vars(tensor).pop(PARAMETER_MARK, None)
            torch_internals.swap_contents(tensor, new)


@contextlib.contextmanager
def fetching() -> Iterator[Fetching]:
    """Those that outlive the block get their values, since no rank will answer later."""
    made = Fetching()
    # TorchScript would take a tensor without memory for zeros.
    with torch_internals.before_torchscript(made.fetch_all):
        yield made
    if made.alive:
        gc.collect()
        made.fetch_all()


@cache
def _with_base(kind: type) -> type[FetchedTensor]:
    """Libraries tell quantized weights by their class, or by its name."""
    return type(kind.__name__, (FetchedTensor, kind), {})


def _own_class(tensor: Tensor) -> type:
    return type(tensor).__bases__[-1] if isinstance(tensor, FetchedTensor) else unsharded_class(tensor)


def _wrapping(values: _Values, kind: type[FetchedTensor] = FetchedTensor) -> FetchedTensor:
    with torch.inference_mode(False):
        strides = None if values.kept is None else values.kept.stride()
        tensor = torch_internals.make_wrapper(kind, values.lazy.shape, values.lazy.dtype, torch.device("cpu"), strides)
    torch_internals.refuse_address(tensor)
    tensor._shared, values.fetching.alive[id(tensor)] = values, tensor
    return tensor


def _ordinary(tensor: FetchedTensor, keeps: bool) -> Tensor:
    values = tensor._shared.get(keeps).detach()
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
        values.__class__ = nn.Parameter if type(tensor) is FetchedTensor else _own_class(tensor)
    vars(values).update(tensor_attributes(tensor))
    return values


def lazy_of(tensor: Tensor) -> LazyTensor:
    """Of a fetched tensor or an ordinary one, as it is now."""
    if not isinstance(tensor, FetchedTensor):
        return lazy_here(tensor)
    return tensor._shared.lazy if (kept := tensor._shared.kept) is None else lazy_here(kept)
