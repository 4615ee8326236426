"""Tensors without data, which take the place of the real ones while the model is traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from apir.frontend.invocation import strides_of
from apir.frontend.torch_internals import FakeTensor, FakeTensorMode, mark_as_parameter, untraced
from apir.ir.module import Role


@dataclass(eq=False)
class StandIn:
    real: torch.Tensor
    fake: torch.Tensor
    role: str
    names: list[str]
    needs_gradient: bool


class StandIns:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.by_fake: dict[int, StandIn] = {}
        self._by_real: dict[int, StandIn] = {}

    def make(self, real: torch.Tensor, role: str, names: list[str]) -> StandIn:
        """A new one, even for a tensor that has one: two inputs may be one tensor now and two in the next call."""
        # Code may count on a constant's being on the CPU; it cannot know where the others will be.
        device = real.device if role == Role.CONSTANT and not real.is_meta and not names else self.device
        with untraced(), self.fake_mode:
            fake = torch.empty_strided(real.shape, strides_of(real), dtype=real.dtype, device=device)
            fake.requires_grad_(real.requires_grad)
            if isinstance(real, nn.Parameter):
                mark_as_parameter(fake)
            stand_in = self.by_fake[id(fake)] = StandIn(real, fake, role, names, real.requires_grad)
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
            return value if isinstance(value, FakeTensor) else self.of(value).fake
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        return {key: self.swap(item) for key, item in value.items()} if type(value) is dict else value


_READS_DATA = "it reads a tensor's values in Python. Compute with tensors, or return the tensor and read it outside"
_REFUSED: dict[Any, str] = {
    torch.Tensor.numpy: _READS_DATA,
    torch.Tensor.__array__: _READS_DATA,
    torch.Tensor.backward: "it calls backward() inside forward. Call it on the model's result",
    torch.autograd.backward: "it calls backward() inside forward. Call it on the model's result",
    torch.Tensor.data.__set__: "it assigns to a tensor's .data. Use copy_() under torch.no_grad()",  # type: ignore[attr-defined]
}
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

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._stand_ins.swap((args, kwargs or {}))
        stand_in = self._stand_ins.by_fake.get(id(args[0])) if args else None
        if problem := _REFUSED.get(function) or (stand_in and _REFUSED_ON_STATE.get(function)):
            raise self._refuse(problem)
        if function is torch.Tensor.__format__ and args[1]:
            raise self._refuse(_READS_DATA)
        if function is torch.Tensor.register_hook:
            if stand_in and stand_in.role != Role.INPUT:
                raise self._refuse("it adds a hook to a parameter on each call. Add it once, outside the model")
            self.saw_tensor_hook = True
        result = function(*args, **kwargs)
        if stand_in and stand_in.role != Role.INPUT and stand_in.fake.requires_grad != stand_in.needs_gradient:
            raise self._refuse(
                "it changes whether a parameter or buffer requires a gradient. Call requires_grad_() outside the "
                "model, and detach() what is stored in a buffer"
            )
        return result
