"""Tensors for code that runs on rank 0 alone. They fetch their values from the ranks when that code uses them.

Values that are only read are dropped again. Those that are written to, viewed or handed to native code are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from apir.containers import map_tensors
from apir.dialect.torch_internals import schema_of
from apir.frontend.structure import tensor_attributes
from apir.frontend.torch_internals import mark_as_parameter
from apir.storage.gathering import lazy_here
from apir.storage.lazy import LazyTensor
from apir.tensor import torch_internals


@dataclass
class _Values:
    """What a tensor shares with its aliases."""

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
        keeps = op.is_view or schema_of(op).is_mutable

        def fetch(tensor: Tensor) -> Tensor:
            return tensor._shared.get(keeps) if isinstance(tensor, FetchedTensor) else tensor

        return op(*map_tensors(fetch, args), **map_tensors(fetch, kwargs or {}))

    @property
    def data(self) -> Tensor:
        return torch_internals.untracked_alias(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        values = new._shared if isinstance(new, FetchedTensor) else _Values(lazy_here(new), new.detach().contiguous())
        torch_internals.copy_metadata(self, _wrapping(values))
        self._shared = values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self._shared
        return fetched(values.lazy if values.kept is None else lazy_here(values.kept.clone()), self)


def _on_values(name: str, keeps: bool) -> Callable[..., Any]:
    def method(self: FetchedTensor, *args: Any, **kwargs: Any) -> Any:
        values = self._shared.get(keeps).detach()
        ordinary = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        return getattr(ordinary, name)(*args, **kwargs)

    return method


for _name in ("numpy", "data_ptr", "untyped_storage", "apply_", "__dlpack__", "__reduce_ex__"):
    setattr(FetchedTensor, _name, _on_values(_name, keeps=True))
for _name in ("tolist", "__repr__", "__format__"):
    setattr(FetchedTensor, _name, _on_values(_name, keeps=False))


def _wrapping(values: _Values) -> FetchedTensor:
    tensor = torch_internals.make_wrapper(FetchedTensor, values.lazy.shape, values.lazy.dtype, torch.device("cpu"))
    torch_internals.refuse_address(tensor)
    tensor._shared = values
    return tensor


def fetched(lazy: LazyTensor, like: Tensor) -> FetchedTensor:
    """With the attributes of `like`, and a parameter if that is one."""
    with torch.inference_mode(False):
        tensor = _wrapping(_Values(lazy))
        tensor.requires_grad = like.requires_grad
    vars(tensor).update(tensor_attributes(like))
    if isinstance(like, nn.Parameter):
        mark_as_parameter(tensor)
    return tensor


def lazy_of(tensor: Tensor) -> LazyTensor:
    """Of a fetched tensor or an ordinary one, as it is now."""
    if not isinstance(tensor, FetchedTensor):
        return lazy_here(tensor)
    return tensor._shared.lazy if (kept := tensor._shared.kept) is None else lazy_here(kept)
