"""Tracing with proxies in the places of the Python numbers that change from call to call.

Arithmetic on a proxy is noted as a step, and gives another. A comparison gives its answer, which becomes a guard. A
tensor meets a proxy as an argument of the graph, and a size as a symbol. Whatever else wants the number gets it, and
the program then holds for that value alone. A proxy is no subclass of its type, or C would read it unseen.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, Protocol

import numpy
import torch
from torch.overrides import TorchFunctionMode

from apir.dialect.torch_sizes import SYMBOLIC, from_torch
from apir.errors import Error
from apir.frontend.guards.fingerprint import SCALARS
from apir.frontend.guards.scalars import (
    Argument,
    Formulas,
    Group,
    Proxy,
    Ref,
    Step,
    evaluate,
    is_proxy,
    plain,
    replace_scalar,
)
from apir.frontend.torch_internals import untraced
from apir.frontend.tracing.scalar_ops import mapped, with_tensors
from apir.frontend.user_code import Unwatched, running_line
from apir.ir.interface import Role

_OF_SIZES = (operator.add, operator.sub, operator.mul, operator.neg)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


class Symbols(Protocol):
    def add(self, name: str, value: int) -> torch.SymInt: ...

    def constant(self, value: int) -> torch.SymInt: ...


class DynamicScalars(Formulas):
    def __init__(self, groups: Sequence[Group], symbols: Symbols, may_be_sizes: bool) -> None:
        super().__init__(groups)
        self.symbols, self._may_be_sizes = symbols, may_be_sizes
        self._values = [group[0][3] for group in groups]
        self._known: dict[Any, int] = {}
        """For each step, the number of its result."""
        self._sizes: dict[Ref, Any] = {}
        self.traced_shapes: list[tuple[int, ...]] = []
        """Those of the arguments that carry a size, before the trace has assumed anything of them."""
        self._thread: int | None = None
        self._fake_args: Any = None
        self._forward_steps: int | None = None

    @property
    def has_symbols(self) -> bool:
        return bool(self.traced_shapes)

    @property
    def is_tracing(self) -> bool:
        """To other threads, and afterwards, a proxy is as good as its number."""
        return self._thread == threading.get_ident()

    @contextlib.contextmanager
    def substituted(self, fake_args: Any) -> Iterator[None]:
        places = [(x, number) for number, group in enumerate(self.groups) for x in group]
        self._fake_args, self._thread = fake_args, threading.get_ident()
        try:
            for scalar, number in places:
                replace_scalar(scalar, lambda old: type(old) in SCALARS, self._proxy(number))
            yield
        finally:
            self._fake_args = self._thread = None
            for scalar, _ in places:
                replace_scalar(scalar, is_proxy, scalar[3])

    def end_forward(self, results: Sequence[Any]) -> None:
        self.returned = {each._ref for each in results if is_proxy(each)}
        self._forward_steps = len(self.steps)

    def return_to_backward(self, numbers: Sequence[Any]) -> None:
        """For another call, with these numbers."""
        self.groups, self.steps = (), self.steps[: self._forward_steps]
        values = evaluate(self.steps, numbers)
        assert values is not None
        self._values = values
        self._known = {key: number for key, number in self._known.items() if number < len(values)}
        self._sizes = {ref: size for ref, size in self._sizes.items() if ref.number < len(values)}
        self.arguments = {each: fake for each, fake in self.arguments.items() if each.ref.number < len(values)}

    def value_of(self, ref: Ref) -> Any:
        return self._values[ref.number]

    def apply(self, function: Callable[..., Any], *operands: Any, keeps_value: bool = False) -> Any:
        """With `keeps_value` the result is no proxy, even if it is a number."""
        if not self.is_tracing:
            return function(*map(plain, operands))
        own = tuple(x._ref if is_proxy(x) and x._scalars is self else plain(x) for x in operands)
        if (key := (function, repr(own), keeps_value)) not in self._known:
            try:
                value = function(*map(plain, operands))
            except Exception:
                mapped(self.pin, operands)  # The model may catch it.
                raise
            self._known[key] = len(self._values)
            self._values.append(value)
            is_dynamic = type(value) in SCALARS and not keeps_value
            self.steps.append(Step(function, own, type(value) if is_dynamic else repr(value)))
        value = self._values[number := self._known[key]]
        return self._proxy(number) if type(value) in SCALARS and not keeps_value else value

    def pin(self, proxy: Any) -> Any:
        """The number itself, for which alone the program then holds."""
        if self.is_tracing and self.cause is None:
            self.cause = f"the code at {running_line()} needs it as a Python number"
        return self.apply(operator.pos, proxy, keeps_value=True)

    def _proxy(self, number: int) -> Any:
        return (_Int if type(self._values[number]) is int else _Number)(self, Ref(number))

    def size(self, proxy: Any) -> Any:
        """An `int` as a size of PyTorch's. Sums and products stay such, so that `(n + 1) - n` is 1."""
        if not self.is_tracing or not self._may_be_sizes or type(proxy._value) is not int:
            return self.pin(proxy)
        if (ref := proxy._ref) not in self._sizes:
            at = ref.number - len(self._values) + len(self.steps)
            if at >= 0 and (step := self.steps[at]).function in _OF_SIZES and {*map(type, step.operands)} <= {Ref, int}:
                sizes = (self.size(self._proxy(x.number)) if type(x) is Ref else x for x in step.operands)
                self._sizes[ref] = step.function(*sizes)
            else:
                sign, shift = -1 if proxy._value < 0 else 1, 2 if abs(proxy._value) < 2 else 0
                with Unwatched():
                    symbol = self.symbols.add(f"n{len(self.arguments)}", sign * proxy._value + shift)
                    self.traced_shapes.append((0, from_torch(symbol)))
                    self._add_argument(Argument(ref, (sign, shift)), ((0, symbol), (symbol, 1)))
                    self._sizes[ref] = sign * (symbol - shift)
        return self._sizes[ref]

    def _tensor(self, proxy: Any) -> torch.Tensor:
        if (argument := Argument(proxy._ref)) not in self.arguments:
            with Unwatched():
                self._add_argument(argument, None)
        return self.arguments[argument].fake

    def _add_argument(self, argument: Argument, geometry: Any) -> None:
        with untraced():
            real = argument.tensor(self.value_of(argument.ref), torch.device("cpu"))
        name = f"number{argument.ref.number}{'.size' if argument.size else ''}"
        self.arguments[argument] = self._fake_args.make(real, Role.CONSTANT, [name], geometry)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], is_outermost: bool) -> Any:
        """A function of PyTorch's, among whose arguments are proxies."""
        if self.is_tracing:
            if (result := with_tensors(function, args, kwargs, self._tensor)) is not NotImplemented:
                return result
            if is_outermost and type(function) is FunctionType:
                return function(*args, **kwargs)
        return function(*mapped(self.size, args), **mapped(self.size, kwargs))

    def lifted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For `float`, `max`, `math.exp` and the like, which do not leave it to their arguments what they give."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs or not any(map(is_proxy, args)) or not all(map(_is_number, args)):
                return function(*args, **kwargs)
            return self.apply(function, *args)

        return call


class ScalarMode(TorchFunctionMode):
    """PyTorch asks a proxy itself only where it takes it for a tensor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with Unwatched():
            proxy = _first_proxy((args, kwargs))
        if proxy is None:
            return function(*args, **kwargs or {})
        return proxy._scalars.call(function, args, kwargs or {}, True)


def _first_proxy(arguments: Any) -> Any:
    found: list[Any] = []
    mapped(found.append, arguments)
    return found[0] if found else None


def _is_number(value: Any) -> bool:
    return isinstance(plain(value), numbers.Number | numpy.bool_)


def _binary(function: Any, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Number, other: Any, *rest: Any) -> Any:
        scalars, own = self._scalars, self
        if not is_proxy(other) and isinstance(other, SYMBOLIC):
            is_whole = type(self._value) is int and type(other) is torch.SymInt
            if is_whole and function in (*_OF_SIZES, *_COMPARISONS, operator.floordiv, operator.mod):
                own = scalars.size(self)
                return function(other, own) if is_reflected else function(own, other)
            other = other.node.pytype(other)
        if not _is_number(other):
            return NotImplemented
        return scalars.apply(function, *((other, own) if is_reflected else (own, other)), *rest)

    return method


def _unary(function: Any) -> Callable[..., Any]:
    return lambda self, *rest: self._scalars.apply(function, self, *rest)


def _with_value(function: Any) -> Callable[..., Any]:
    return lambda self, *rest, **options: function(self._scalars.pin(self), *rest, **options)


class _Number(Proxy):
    def __init__(self, scalars: DynamicScalars, ref: Ref) -> None:
        self._scalars, self._ref = scalars, ref

    @property
    def _value(self) -> Any:
        return self._scalars.value_of(self._ref)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(name)
        return getattr(self._scalars.pin(self), name)

    def __deepcopy__(self, _: Any = None) -> _Number:
        return self

    def __int__(self) -> int:
        """Unlike the number, its whole part may stay the same for long."""
        return self._scalars.pin(self._scalars.apply(int, self))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (proxy := _first_proxy((args, kwargs))) is None:
            raise Error("a number that changes is given to PyTorch in a container of another kind than tuple or list")
        return proxy._scalars.call(function, args, kwargs or {}, False)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_number, operands)):
            return self._scalars.apply(function, *operands)
        return getattr(function, method)(*mapped(self._scalars.pin, operands), **mapped(self._scalars.pin, options))

    __copy__ = __deepcopy__
    __hash__, __repr__, __str__, __format__ = map(_with_value, (hash, repr, str, format))
    __float__, __complex__, __array__ = map(_with_value, (float, complex, numpy.array))
    __reduce_ex__ = _with_value(lambda value, _: (type(value), (value,)))
    __bool__, __neg__, __pos__, __abs__, __invert__ = map(_unary, (bool, operator.neg, operator.pos, abs, operator.inv))
    __round__, __floor__, __ceil__, __trunc__ = map(_unary, (round, math.floor, math.ceil, math.trunc))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_binary, _COMPARISONS)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
    "pow",
    "divmod",
):
    _function = {"pow": pow, "divmod": divmod}.get(_name) or getattr(operator, f"__{_name}__")
    setattr(_Number, f"__{_name}__", _binary(_function))
    setattr(_Number, f"__r{_name}__", _binary(_function, is_reflected=True))


class _Int(_Number, torch.SymInt):
    """PyTorch reads any other class with an `__index__` before it asks a mode."""

    __index__ = _with_value(operator.index)

    @property
    def node(self) -> Any:
        size = self._scalars.size(self)
        return (self._scalars.symbols.constant(size) if type(size) is int else size).node
