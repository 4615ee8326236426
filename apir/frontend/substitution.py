"""The mode that puts stand-ins in the place of real tensors. The model itself keeps its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from apir.dialect.checks import restore_skipped_check
from apir.frontend.effects import tensors_in
from apir.frontend.recurrent import lstm
from apir.frontend.sources import Unwatched
from apir.frontend.stand_ins import StandIns
from apir.frontend.symbols import summary
from apir.frontend.torch_internals import ASKS_ABOUT_MEMORY, base_of, restore_forgotten_arguments
from apir.ir.module import Role
from apir.signals import raise_if_interrupted

_READS_DATA = "it reads a tensor's values in Python. Compute with tensors, or return the tensor and read it outside"
_REFUSED: dict[Any, str] = {
    **dict.fromkeys(ASKS_ABOUT_MEMORY, "it asks for a tensor's address, storage or version. Do that outside the model"),
    torch.Tensor.numpy: _READS_DATA,
    torch.Tensor.__array__: _READS_DATA,
    torch.Tensor.__format__: _READS_DATA,
    torch.Tensor.__repr__: _READS_DATA,
    torch.Tensor.backward: "it calls backward() inside forward. Call it on the model's result",
    torch.autograd.backward: "it calls backward() inside forward. Call it on the model's result",
    torch.Tensor.retain_grad: "it calls retain_grad(). Return the tensor, and compute what follows from it outside",
    torch.Tensor.data.__set__: "it assigns to a tensor's .data. Use copy_() under torch.no_grad()",  # type: ignore[attr-defined]
}
_SETS_REQUIRES_GRAD = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_REFUSED_ON_STATE: dict[Any, str] = {
    torch.Tensor.grad.__get__: "it reads the .grad of a parameter or input. Pass that in as an argument",  # type: ignore[union-attr]
    torch.Tensor.grad.__set__: "it sets the .grad of a parameter or input. Do that outside the model",  # type: ignore[union-attr]
    torch.Tensor.register_post_accumulate_grad_hook: "it adds a hook to a parameter. Do that outside the model",
}


class Substitution(TorchFunctionMode):
    """Swaps real tensors before autograd sees them, and refuses what would bypass the recorder."""

    def __init__(self, stand_ins: StandIns, refuse: Callable[[str], Exception]) -> None:
        super().__init__()
        self._stand_ins, self._refuse = stand_ins, refuse
        self.hooked: dict[int, torch.Tensor] = {}
        """By `id`, the tensors that were given hooks."""
        self._used: set[int] = set()
        self.calls: list[Any] | None = None
        """If it is a list, it gets a summary of each call that gives or changes a tensor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with Unwatched():
            raise_if_interrupted()
            restore_forgotten_arguments(function, kwargs)
            given, (args, kwargs) = args, self._stand_ins.swap((args, kwargs or {}))
        stand_in = self._stand_ins.by_fake.get(id(args[0])) if args else None
        if problem := _REFUSED.get(function) or (stand_in and _REFUSED_ON_STATE.get(function)):
            raise self._refuse(problem)
        if function in _FROM_LISTS and any(isinstance(arg, list | tuple) and tensors_in(arg) for arg in args):
            raise self._refuse("it reads a tensor's values to build another from a list. Use torch.stack")
        if function is torch.Tensor.register_hook:
            if stand_in and stand_in.edge:
                raise self._refuse("it adds a hook to a parameter or input. Do that outside the model")
            self.hooked[id(args[0])] = args[0]
        is_input = stand_in is not None and stand_in.role == Role.INPUT
        needed_gradient = is_input and args[0].requires_grad
        is_padded_lstm = function is torch.lstm and not isinstance(args[1], torch.Tensor) and not kwargs
        result = self._call(lstm if is_padded_lstm else function, args, kwargs)
        if function in _SETS_REQUIRES_GRAD:
            if is_input and args[0].requires_grad != needed_gradient and (needed_gradient or id(args[0]) in self._used):
                raise self._refuse("it changes whether an input requires a gradient, after using it. Do that first")
        elif _has_tensor(result):
            self._used.update(map(id, args))
        restore_skipped_check(function, args, kwargs)
        if self.calls is not None and (result is None or _has_tensor(result)):
            self.calls.append((getattr(function, "__name__", None), summary((args, kwargs, result))))
        # A write through a view reaches its base.
        stand_in = stand_in or (self._stand_ins.by_fake.get(id(base_of(args[0]))) if args else None)
        if stand_in and stand_in.role != Role.INPUT and stand_in.fake.requires_grad != bool(stand_in.edge):
            raise self._refuse(
                "it changes whether a parameter or buffer requires a gradient. Call requires_grad_() outside the "
                "model, and detach() what is stored in a buffer"
            )
        return given[0] if args and result is args[0] else result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _has_tensor(result: Any) -> bool:
    return any(isinstance(each, torch.Tensor) for each in (result if isinstance(result, tuple | list) else [result]))
