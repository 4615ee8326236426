"""Making every write to a tensor that awaits its values count in its version, where the first call looks for it.

PyTorch does not count those through `.data`, and some of `nn.init`'s functions skip the meta device. So the tensor has
a subclass for as long as it waits.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import increment_version

from apir.comm.handshake import user_line
from apir.errors import Error

_VIEWS = (
    "__getitem__", "chunk", "detach", "diagonal", "flatten", "narrow", "permute", "reshape", "select", "split",
    "squeeze", "t", "transpose", "unbind", "unflatten", "unsqueeze", "view", "view_as",
)  # fmt: skip
_HARMLESS = ("__get__", "__hash__", "__len__", "__repr__", "dim", "element_size", "is_floating_point", "numel", "size")
_WRITES = (
    *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_") and name != "requires_grad_"),
    "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__",
)  # fmt: skip
_lines: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()
_views: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class LeftOnMeta(Tensor):
    """A view of a tensor that has got its values since."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _HARMLESS:
            raise Error(
                "this tensor was taken from a model on the meta device, and does not follow its weights; take it "
                "again after the model's first call"
            )
        return super().__torch_function__(func, types, args, kwargs)


def views_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those that were taken while the tensors were watched, and are still alive."""
    storages = {each.untyped_storage() for each in tensors} if _views else set()
    return [view for view in list(_views.values()) if is_watched(view) and view.untyped_storage() in storages]


def watch(tensor: Tensor) -> None:
    tensor.__class__ = _WATCHED.get(type(tensor), type(tensor))


def unwatch(tensor: Tensor) -> None:
    if is_watched(tensor):
        tensor.__class__ = type(tensor).__base__  # type: ignore[assignment]


def is_watched(tensor: Tensor) -> bool:
    return type(tensor) in _WATCHED.values()


def line_of_write(tensor: Tensor) -> str | None:
    """Of the last one that a method made, to the tensor or a view of it."""
    return _lines.get(tensor.untyped_storage()) if is_watched(tensor) else None


def _note_line(tensor: Tensor) -> None:
    _lines[tensor.untyped_storage()] = user_line()


def _with_line_noted(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        _note_line(tensor)
        return method(tensor, *args, **kwargs)

    return call


def _is_meta(tensor: Tensor) -> bool:
    if _is_called_from(nn.init.__name__):
        increment_version(tensor)
        _note_line(tensor)
    return tensor.device.type == "meta"


def _set_data(tensor: Tensor, new: Tensor) -> None:
    is_conversion = new is tensor or new.dtype != tensor.dtype or _is_called_from(nn.Module.__module__)
    Tensor.data.__set__(tensor, new)  # type: ignore[attr-defined]
    if not is_conversion:
        increment_version(tensor)
        _note_line(tensor)


def _is_called_from(module: str) -> bool:
    return sys._getframe(2).f_globals.get("__name__") == module


def _with_views_watched(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(tensor, *args, **kwargs)
        for view in result if isinstance(result, tuple) else [result]:
            if view.is_meta and view is not tensor:
                watch(_views.setdefault(id(view), view))
        return result

    return call


def _unwatched(name: str) -> Callable[..., Any]:
    def call(tensor: Tensor, *args: Any) -> Any:
        unwatch(tensor)
        try:
            return getattr(tensor, name)(*args)
        finally:
            watch(tensor)

    return call


_MEMBERS = {
    "__torch_function__": nn.Parameter.__torch_function__,
    "data": property(_with_views_watched(Tensor.detach), _set_data),
    "is_meta": property(_is_meta),
    "T": property(_with_views_watched(Tensor.T.__get__)),  # type: ignore[attr-defined]
    **{name: _with_views_watched(getattr(Tensor, name)) for name in _VIEWS},
    **{name: _with_line_noted(getattr(Tensor, name)) for name in _WRITES},
    **{name: _unwatched(name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")},
}
_WATCHED: dict[type, type] = {each: type(each.__name__, (each,), dict(_MEMBERS)) for each in (Tensor, nn.Parameter)}
