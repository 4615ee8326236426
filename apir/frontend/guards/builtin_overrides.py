"""Builtins for the user's code that answer as they would in the uncompiled model."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, CodeType
from typing import Any

import torch
from torch import Tensor, nn

from apir.frontend.guards.bytecode import analyze
from apir.frontend.guards.scalars import plain
from apir.frontend.inner_tensors import OWN_CLASS
from apir.frontend.structure import is_internal
from apir.frontend.unknown_numbers import Count, Draw
from apir.frontend.user_code import CodeOrigin, is_installed, origin_of_frame
from apir.overrides import Override, original_of, overridden

_ON_NUMBERS = ("int", "float", "min", "max")
_NUMBERS: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False, Count: 0, Draw: 0.0}


class BuiltinOverrides(contextlib.ExitStack):
    """Globals that hide builtins, for this thread, in the modules whose code turns out to use them."""

    def __init__(self, replacements: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.replacements = dict(replacements)
        self.lift: Callable[[Any], Any] | None = None
        """What replaces the builtins and the functions of `math` that compute with numbers, in the user's own code."""
        self._done: set[tuple[int, str]] = set()
        self._compared: set[tuple[int, str]] = set()

    @property
    def may_confuse_types(self) -> bool:
        """Whether code such as `type(x) is float` may have found a replacement for that class."""
        return not self._compared.isdisjoint(self._done)

    def install_for(self, code: CodeType, namespace: dict[str, Any]) -> None:
        for name, *_ in analyze(code).chains if not self.replacements.keys().isdisjoint(code.co_names) else ():
            is_builtin = name not in namespace or type(namespace[name]) is Override
            if name in self.replacements and is_builtin and (id(namespace), name) not in self._done:
                self._done.add((id(namespace), name))
                self.enter_context(overridden(namespace, name, self.replacements[name]))
        if self.lift and not is_installed(code.co_filename):
            self._lift_for(code, namespace, self.lift)
        if "__class__" in code.co_names and analyze(code).asks_for_a_class and (0, "__class__") not in self._done:
            self._done.add((0, "__class__"))
            replacement = property(_uncompiled_class, vars(object)["__class__"].__set__)
            for kind in filter(is_internal, Tensor.__subclasses__()):
                self.enter_context(overridden(kind, "__class__", replacement))

    def _lift_for(self, code: CodeType, namespace: dict[str, Any], lift: Callable[[Any], Any]) -> None:
        found = analyze(code)
        if "type" in code.co_names or "__class__" in code.co_names:
            self._compared.update((id(namespace), name) for name in ("int", "float") if name in found.passed_on)
        for name, *rest in found.chains:
            holder, name = (vars(math), rest[0]) if rest and namespace.get(name) is math else (namespace, name)
            value, place = holder.get(name), (id(holder), name)
            is_builtin = name in _ON_NUMBERS and name not in holder and name not in found.passed_on
            is_math = type(value) is BuiltinFunctionType and value.__self__ is math
            if (is_builtin or is_math) and place not in self._done and place not in self._compared:
                self._done.add(place)
                self.enter_context(overridden(holder, name, lift(original_of(holder, name))))


def _uncompiled_class(tensor: Tensor) -> type:
    asks = sys._getframe(2)  # Past the override.
    return uncompiled_type(tensor) if origin_of_frame(asks) is CodeOrigin.USER else type(tensor)


def uncompiled_type(*args: Any, **kwargs: Any) -> Any:
    """`type`, for which fake and sharded tensors are ordinary ones, and symbolic sizes are numbers."""
    kind = type(*map(plain, args), **kwargs)
    if issubclass(kind, Tensor) and is_internal(kind):
        if noted := vars(args[0]).get(OWN_CLASS):
            return noted.kind
        return nn.Parameter if isinstance(args[0], nn.Parameter) else Tensor
    return type(_NUMBERS[kind]) if kind in _NUMBERS else kind


def uncompiled_isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(_NUMBERS.get(type(value), value), kinds)


def as_instances_of(classes: Mapping[int, type]) -> dict[str, Callable[..., Any]]:
    """`type` and `isinstance`, for fake tensors of instances of the user's own subclasses of `Tensor`, by `id`."""

    def own_type(first: Any, *rest: Any, **kwargs: Any) -> Any:
        return classes.get(id(first)) or uncompiled_type(first, *rest, **kwargs)

    def own_isinstance(value: Any, kinds: Any) -> bool:
        return uncompiled_isinstance(value, kinds) or issubclass(classes.get(id(value), type(value)), kinds)

    return {"type": own_type, "isinstance": own_isinstance}


def symbolic_len(value: Any) -> Any:
    """Python's `len` must give a number."""
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)
