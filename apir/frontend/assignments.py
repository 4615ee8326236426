"""What a trace assigns to a module's attributes, other threads do not see: it has no data, and will be undone."""

from __future__ import annotations

import contextlib
import inspect
import threading
from typing import Any

from torch import nn

from apir.frontend.places import MISSING, Veil
from apir.frontend.sources import Unwatched
from apir.frontend.stand_ins import StandIns
from apir.frontend.torch_internals import members_of


class Assignments(contextlib.ExitStack):
    def __init__(self, stand_ins: StandIns, modules: dict[int, str]) -> None:
        """`modules` has the ids of the model's."""
        super().__init__()
        self._stand_ins, self._modules = stand_ins, modules

    def __call__(self, module: nn.Module, name: str, value: Any) -> Any:
        """Returns what to assign."""
        with Unwatched():
            if (decoy := self._stand_ins.decoy_for(module, name, value)) is not value:
                return decoy
            if id(module) in self._modules and not isinstance(value, nn.Module | nn.Parameter):
                self._hide(module, name)
            return value

    def _hide(self, module: nn.Module, name: str) -> None:
        kind, buffers = type(module), members_of(vars(module))[1]
        if not isinstance(veil := vars(kind).get(name), _Veil):
            if hasattr(type(inspect.getattr_static(kind, name, None)), "__get__"):
                return
            veil = _Veil(kind, name)
            setattr(kind, name, veil)
            self.callback(veil.lift)
        veil.before.setdefault(id(module), vars(module).get(name, buffers.get(name, MISSING)))


class _Veil(Veil):
    """A descriptor, which Python asks before it looks into the module."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name, self._thread = kind, name, threading.get_ident()
        self.covered, self._inherited = vars(kind).get(name, MISSING), getattr(kind, name, MISSING)
        self.before: dict[int, Any] = {}
        """By the `id` of a module, what other threads find."""
        self._set_by_others: list[tuple[nn.Module, Any]] = []

    def lift(self) -> None:
        for module, value in self._set_by_others:
            vars(module)[self._name] = value
        delattr(self._kind, self._name) if self.covered is MISSING else setattr(self._kind, self._name, self.covered)

    def __get__(self, module: Any, _: Any = None) -> Any:
        value = MISSING if module is None else vars(module).get(self._name, MISSING)
        if threading.get_ident() != self._thread:
            value = self.before.get(id(module), value)
        if (value := self._inherited if value is MISSING else value) is MISSING:
            raise AttributeError(self._name)
        return value

    def __set__(self, module: Any, value: Any) -> None:
        if threading.get_ident() != self._thread and id(module) in self.before:
            self.before[id(module)] = value
            self._set_by_others.append((module, value))
        else:
            vars(module)[self._name] = value

    def __delete__(self, module: Any) -> None:
        del vars(module)[self._name]
