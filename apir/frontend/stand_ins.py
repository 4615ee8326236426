"""Tensors without data, which take the place of the real ones while the model is traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from apir.dialect.checks import restore_skipped_check
from apir.errors import Error
from apir.frontend.effects import tensors_in
from apir.frontend.structure import is_opaque, tensor_attributes
from apir.frontend.symbols import Symbols, summary
from apir.frontend.torch_internals import (
    FakeTensorMode,
    base_of,
    is_real,
    mark_as_parameter,
    overrides_ops,
    restore_forgotten_arguments,
    untraced,
)
from apir.ir.module import Role


@dataclass(eq=False)
class StandIn:
    real: torch.Tensor
    fake: torch.Tensor
    role: str
    names: list[str]
    edge: GradientEdge | None
    """Where its gradient arrives, if it needs one. A later write to the tensor does not move that."""

    @property
    def is_written_with_gradient(self) -> bool:
        return self.fake.grad_fn is not None and (self.edge is None or self.edge.node is not self.fake.grad_fn)


class StandIns:
    def __init__(self, device: torch.device, symbols: Symbols | None = None) -> None:
        self.device = device
        self.fake_mode = symbols.fake_mode if symbols else FakeTensorMode(allow_non_fake_inputs=True)
        self.by_fake: dict[int, StandIn] = {}
        self._by_real: dict[int, StandIn] = {}

    def make(self, real: torch.Tensor, role: str, names: list[str], geometry: Any = None) -> StandIn:
        """A new one, even for a tensor that has one: two inputs may be one tensor now and two in the next call."""
        what = repr(names[0]) if names else "a tensor that the model uses"
        # Code may count on a constant's being on the CPU; it cannot know where the others will be.
        device = real.device if role == Role.CONSTANT and not real.is_meta and not names else self.device
        if real.layout is not torch.strided or real.is_nested:
            raise Error(f"{what} is sparse or nested, which is not supported; give the model a dense tensor")
        if overrides_ops(type(real)) and not is_opaque(type(real)):
            raise Error(f"{what} is a {type(real).__name__}, whose own ops cannot be captured; use a plain tensor")
        with untraced(), self.fake_mode, torch.enable_grad():
            fake = torch.empty_strided(*geometry or (real.shape, real.stride()), dtype=real.dtype, device=device)
            if role == Role.INPUT and not real.is_leaf and 0 not in real.stride():
                # No leaf either, so that the model may write to it.
                fake.copy_(torch.empty_like(fake, requires_grad=True))
            else:
                fake.requires_grad_(real.requires_grad)
            if isinstance(real, nn.Parameter):
                mark_as_parameter(fake)
            vars(fake).update(tensor_attributes(real) | vars(fake))
            edge = get_gradient_edge(fake) if real.requires_grad else None
            stand_in = self.by_fake[id(fake)] = StandIn(real, fake, role, names, edge)
        return stand_in

    def of(self, real: torch.Tensor, role: str = Role.CONSTANT, name: str | None = None) -> StandIn:
        if id(real) not in self._by_real:
            self._by_real[id(real)] = self.make(real, role, [name] if name else [])
        elif name and role == self._by_real[id(real)].role:
            self._by_real[id(real)].names.append(name)
        return self._by_real[id(real)]

    def swap(self, value: Any) -> Any:
        """The arguments of a call, with no real tensor left in them."""
        if isinstance(value, torch.Tensor):
            return self.of(value).fake if is_real(value) else value
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        return {key: self.swap(item) for key, item in value.items()} if type(value) is dict else value


_READS_DATA = "it reads a tensor's values in Python. Compute with tensors, or return the tensor and read it outside"
_REFUSED: dict[Any, str] = {
    torch.Tensor.numpy: _READS_DATA,
    torch.Tensor.__array__: _READS_DATA,
    torch.Tensor.__format__: _READS_DATA,
    torch.Tensor.__repr__: _READS_DATA,
    torch.Tensor.backward: "it calls backward() inside forward. Call it on the model's result",
    torch.autograd.backward: "it calls backward() inside forward. Call it on the model's result",
    torch.Tensor.retain_grad: "it calls retain_grad(). Return the tensor, and compute what follows from it outside",
    torch.Tensor.data.__set__: "it assigns to a tensor's .data. Use copy_() under torch.no_grad()",  # type: ignore[attr-defined]
}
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
        self.saw_tensor_hook = False
        self.calls: list[Any] | None = None
        """If it is a list, it gets a summary of each call that gives or changes a tensor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        restore_forgotten_arguments(function, kwargs)
        args, kwargs = self._stand_ins.swap((args, kwargs or {}))
        stand_in = self._stand_ins.by_fake.get(id(args[0])) if args else None
        if problem := _REFUSED.get(function) or (stand_in and _REFUSED_ON_STATE.get(function)):
            raise self._refuse(problem)
        if function in _FROM_LISTS and any(isinstance(arg, list | tuple) and tensors_in(arg) for arg in args):
            raise self._refuse("it reads a tensor's values to build another from a list. Use torch.stack")
        if function is torch.Tensor.register_hook:
            if stand_in and stand_in.edge:
                raise self._refuse("it adds a hook to a parameter or input. Do that outside the model")
            self.saw_tensor_hook = True
        result = self._call(function, args, kwargs)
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
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _has_tensor(result: Any) -> bool:
    return any(isinstance(each, torch.Tensor) for each in (result if isinstance(result, tuple | list) else [result]))
