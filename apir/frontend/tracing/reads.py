"""The functions of PyTorch that read values without an op that the recorder could answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from apir.containers import tree_leaves
from apir.frontend import torch_internals as internals
from apir.frontend.guards.watcher import CodeWatcher
from apir.frontend.tracing.ahead import AheadFunctions
from apir.frontend.tracing.control_flow import ControlFlow
from apir.frontend.tracing.dependence import On
from apir.frontend.tracing.packed_sequences import with_masks
from apir.frontend.tracing.split_by_counts import SplitByCounts
from apir.frontend.tracing.values import ValueRecorder
from apir.frontend.user_code import Unwatched


class ValueReads(ControlFlow):
    _recorder: ValueRecorder

    def __init__(self, recorder: ValueRecorder, watcher: Callable[[], CodeWatcher], functions: AheadFunctions) -> None:
        super().__init__(recorder, watcher)
        self._functions, self._splits = functions, SplitByCounts(recorder, self.hooked)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._functions.is_running:
            return self._functions.call(function, args, kwargs or {})
        if self._recorder.first_postponed is not None:
            with Unwatched(), internals.without_function_modes():
                if self._splits.is_involved(args, kwargs):
                    return self._splits.call(function, args, kwargs or {})
        if function in _READERS and not self._depth:
            with Unwatched(), internals.without_function_modes():
                tensor = self._fake_args.swap(args[0])
                if (result := _READERS[function](self._recorder, tensor, *args[1:], **kwargs or {})) is not None:
                    return result
        elif function in _FROM_LISTS and len(args) > (at := int(function is Tensor.new_tensor)):
            if (stacked := self._stacked(args[at])) is not None:
                options = {name: value for name, value in (kwargs or {}).items() if name in ("dtype", "device")}
                like = {"dtype": args[0].dtype, "device": args[0].device} if at else {"device": torch.empty(0).device}
                if len(options) == len(kwargs or {}) and len(args) == at + 1:
                    return stacked.to(**like | {name: value for name, value in options.items() if value is not None})
        elif function in (Tensor.__getitem__, Tensor.__setitem__):
            args = (args[0], self._with_numbers(args[1]), *args[2:])
        return super().__torch_function__(function, types, args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in (torch.ctc_loss, torch.nn.functional.ctc_loss):
            args = [torch.tensor(each) if type(each) in (tuple, list) else each for each in args]
        return super()._call(function if kwargs or self._depth else with_masks(function, args), args, kwargs)

    def _with_numbers(self, index: Any) -> Any:
        """PyTorch would take the bounds of a slice as `int`s, which no symbol can be."""
        if type(index) is tuple:
            return tuple(map(self._with_numbers, index))
        if type(index) is not slice or self._depth:
            return index
        bounds = index.start, index.stop, index.step
        if not any(map(torch.is_tensor, bounds)):
            return index
        return slice(*(each.item() if _is_whole_number(each) else each for each in self._fake_args.swap(bounds)))

    def _stacked(self, data: Any) -> Tensor | None:
        """`torch.tensor([a, b])` of tensors without dimensions, which needs no values."""
        if type(data) not in (list, tuple) or self._depth:
            return None
        with Unwatched():
            leaves = self._fake_args.swap(tree_leaves(data))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        is_number = [type(each) in (bool, int, float) for each in leaves]
        if not tensors or len(tensors) + sum(is_number) < len(leaves) or any(each.dim() for each in tensors):
            return None
        dtypes = (each.dtype if isinstance(each, Tensor) else torch.result_type(each, each) for each in leaves)
        dtype, device = reduce(torch.promote_types, dtypes), tensors[0].device

        def stack(item: Any) -> Tensor:
            if type(item) in (list, tuple):
                return torch.stack([stack(each) for each in item])
            if isinstance(item, Tensor):
                return self._fake_args.swap(item).detach().to(device, dtype)
            return torch.full((), item, dtype=dtype, device=device)

        # A float would be rounded before a wider `dtype=` could keep it.
        return None if any(type(each) is float for each in leaves) else stack(data)


def _is_whole_number(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.int32, torch.int64) and not item.dim()


def symbolic_int(otherwise: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Python's `int` must give a number."""
    if len(args) == 1 and not kwargs and (type(args[0]) is torch.SymInt or _is_whole_number(args[0])):
        return args[0].item() if isinstance(args[0], Tensor) else args[0]
    return otherwise(*args, **kwargs)


def _nested(flat: Sequence[Any], shape: Sequence[int]) -> Any:
    if not shape:
        return flat[0]
    step = math.prod(shape[1:])
    return [_nested(flat[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0])]


def _tolist(recorder: ValueRecorder, tensor: Tensor) -> Any:
    if not tensor.dim():
        return tensor.item()
    shape = [int(size) for size in tensor.shape]
    return recorder.counts_in(tensor) or _nested(recorder.values_of(tensor) if all(shape) else [], shape)


def _format(recorder: ValueRecorder, tensor: Tensor, spec: str) -> str | None:
    if tensor.dim():
        return None
    if (traced := recorder.traced(tensor)) and traced.on & On.META and not traced.on & On.PROGRAM:
        return "?"  # A capture of meta inputs is only for planning, and text is mostly for an error that never comes.
    return format(recorder.values_of(tensor, as_text=True)[0], spec)


def _numpy(recorder: ValueRecorder, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or tensor.device.type != "cpu" or tensor.requires_grad:
        return None
    shape, numbers = [int(size) for size in tensor.shape], recorder.values_of(tensor, as_text=True)
    with internals.untraced():
        real = torch.tensor(numbers, dtype=tensor.dtype, device="cpu")
        recorder.note_shared_memory(real, tensor)
        return real.view(shape).numpy()


_READERS: dict[Any, Callable[..., Any]] = {
    Tensor.tolist: _tolist,
    Tensor.__format__: _format,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
}
"""Each gives None where reading is a graph break."""
_FROM_LISTS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
