"""Tensors without data, which take the place of the real ones while the model is traced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from apir.errors import Error
from apir.frontend.structure import is_opaque, tensor_attributes
from apir.frontend.symbols import Symbols
from apir.frontend.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    is_real,
    mark_as_parameter,
    members_of,
    overrides_ops,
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


class _Decoy(NamedTuple):
    decoy: torch.Tensor
    fake: torch.Tensor
    replaced: torch.Tensor


class StandIns:
    def __init__(self, device: torch.device, symbols: Symbols | None = None) -> None:
        self.device = device
        self.fake_mode = symbols.fake_mode if symbols else FakeTensorMode(allow_non_fake_inputs=True)
        self.by_fake: dict[int, StandIn] = {}
        self._by_real: dict[int, StandIn] = {}
        self._decoys: dict[int, _Decoy] = {}
        self.held_by_backward: set[int] | None = None
        """While backward is traced, the ids of the tensors that forward has handed to its Python."""
        self.early: set[StandIn] = set()
        """Those, and the parameters, that backward's Python has used."""
        self.late: dict[int, StandIn] = {}
        """For each other tensor that backward's Python finds, by `id`: what is in its place when backward runs."""

    def make(self, real: torch.Tensor, role: str, names: list[str], geometry: Any = None) -> StandIn:
        """A new one, even for a tensor that has one: two inputs may be one tensor now and two in the next call."""
        if isinstance(real, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise Error("the model has a lazy module that is not initialized; call the model once before compiling it")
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
            return self._fake_for(value) if is_real(value) else value
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        return {key: self.swap(item) for key, item in value.items()} if type(value) is dict else value

    def decoy_for(self, module: nn.Module, name: str, value: Any) -> Any:
        """What to assign in place of a fake tensor, so that other threads go on finding the old values there."""
        if not isinstance(value, FakeTensor) or isinstance(value, nn.Parameter):
            return value
        old = vars(module).get(name, members_of(vars(module))[1].get(name)) if "_modules" in vars(module) else None
        if not (isinstance(old, torch.Tensor) and is_real(old)):
            return value
        with untraced():
            decoy = old.detach()
        self._decoys[id(decoy)] = _Decoy(
            decoy, value, self._decoys[id(old)].replaced if id(old) in self._decoys else old
        )
        return decoy

    def attributes_added_to(self, fake: torch.Tensor) -> dict[str, Any]:
        if id(fake) in self.by_fake:
            return {}
        with untraced(), self.fake_mode:
            usual = vars(torch.empty(0))
        return {name: value for name, value in tensor_attributes(fake).items() if name not in usual}

    def behind(self, value: Any) -> Any:
        """The fake tensor, for a decoy."""
        return self._decoys[id(value)].fake if id(value) in self._decoys else value

    def _fake_for(self, tensor: torch.Tensor) -> torch.Tensor:
        _, fake, real = self._decoys.get(id(tensor)) or (None, self.of(tensor).fake, tensor)
        if self.held_by_backward is None:
            return fake
        with untraced():
            is_plain = not fake.requires_grad and (fake.shape, fake.dtype) == (real.shape, real.dtype)
        if id(tensor) in self.held_by_backward or isinstance(real, nn.Parameter) or not is_plain:
            self.early.add(self.of(real))
            return fake
        if id(real) not in self.late:
            names = [f"{name}.in_backward" for name in self.of(real).names[:1]]
            self.late[id(real)] = self.make(real, Role.CONSTANT, names)
        return self.late[id(real)].fake
