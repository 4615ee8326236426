"""Dynamic sizes as PyTorch has them, for fake tensors. All of this is PyTorch's private API."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from apir.ir.sizes import Quotient, Size, SizeTable, Symbol, from_terms, terms_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LONG_SHARD = 10_007
"""PyTorch is told that shards are long and all different, so that it takes no short cut for one."""


class Bridge:
    """PyTorch's own record of a table's symbols. `on_number` hears of each that PyTorch has had to make a number."""

    def __init__(self, table: SizeTable, on_number: Callable[[Symbol], None] = lambda symbol: None) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.table, self._on_number = table, on_number
        self._environment: Any = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._replace = self._environment._set_replacement
        vars(self._environment).update(apir_bridge=self, _set_replacement=self._note_replacement)
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._environment, static_shapes=True)
        self._theirs: dict[Any, Any] = {}
        self._symbols: dict[Any, Symbol] = {}
        self.meanings: dict[Symbol, int] = {}
        """What `ours` gives for a symbol, if not the symbol itself."""
        self._guards_seen = 0

    def theirs(self, size: int) -> Any:
        if not isinstance(size, Size):
            return size
        if size not in self._theirs:
            terms = [math.prod(map(self._atom, atoms), start=count) for atoms, count in terms_of(size).items()]
            self._theirs[size] = sum(terms[1:], terms[0])
        return self._theirs[size]

    def constant(self, value: int) -> torch.SymInt:
        from sympy import Integer  # type: ignore[import-untyped]
        from torch.fx.experimental.sym_node import SymNode

        return torch.SymInt(SymNode(Integer(value), self._environment, int, value, constant=value))

    def _atom(self, atom: Symbol | Quotient) -> Any:
        if isinstance(atom, Quotient):
            return self.theirs(atom.numerator) // self.theirs(atom.denominator)
        if atom not in self._theirs:
            from torch._dynamo.source import ConstantSource
            from torch.fx.experimental.symbolic_shapes import DimDynamic

            value = _LONG_SHARD * (len(self._symbols) + 1) if atom in self.table.shard_lengths else atom.hint
            symbol = self._environment.create_symbol(value, ConstantSource(atom.name), DimDynamic.DYNAMIC)
            self._symbols[symbol] = atom
            self._theirs[atom] = self._environment.create_symintnode(symbol, hint=value)
        return self._theirs[atom]

    def _note_replacement(self, symbol: Any, replacement: Any, *rest: Any) -> None:
        self._replace(symbol, replacement, *rest)
        if replacement.is_number and symbol in self._symbols:
            self._on_number(self._symbols[symbol])
            self.table.needed.add(self._symbols[symbol])

    def ours(self, number: Any) -> Any:
        expression = number.node.expr
        if isinstance(number, torch.SymBool):
            return self._truth(expression)
        return number.node.hint if expression.is_number else self._size(expression)

    def _size(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self._symbols:
            symbol = self._symbols[expression]
            return self.meanings[symbol] if symbol in self.meanings else from_terms({(symbol,): 1})
        kind = type(expression).__name__
        if kind not in _ARITHMETIC or not all(each.is_integer for each in expression.args):
            symbols = {self._symbols[each] for each in expression.free_symbols}
            raise self.table.needs_value(from_terms(dict.fromkeys([(symbol,) for symbol in symbols], 1)))  # type: ignore[arg-type]
        return _ARITHMETIC[kind](*map(self._size, expression.args))

    def _truth(self, guard: Any) -> bool:
        """Deciding each comparison makes it a condition of the table."""
        kind = type(guard).__name__
        if kind in _LOGIC:
            return _LOGIC[kind](map(self._truth, guard.args))
        left, right = map(self._size, guard.args)
        return _COMPARISONS[kind](left - right)

    def collect_conditions(self) -> None:
        """Pass on to the table what PyTorch has assumed since the last time."""
        guards, self._guards_seen = self._environment.guards[self._guards_seen :], len(self._environment.guards)
        for guard in guards:
            self._truth(guard.expr)

    def replacements(self) -> dict[Symbol, Any]:
        """The symbols that PyTorch has found to follow from others."""
        replaced = {symbol: self._theirs[symbol] for symbol in self._symbols.values()}
        return {symbol: now for symbol, now in replaced.items() if self._symbols.get(now.node.expr) is not symbol}

    def divisors(self) -> dict[Symbol, int]:
        """For the symbols that PyTorch has assumed to be multiples of a number, that number."""
        found: dict[Symbol, int] = {}
        for guard in (each.expr for each in self._environment.guards if type(each.expr).__name__ == "Equality"):
            for remainder, zero in (guard.args, guard.args[::-1]):
                if zero == 0 and type(remainder).__name__ in ("Mod", "PythonMod") and remainder.args[1].is_Integer:
                    count, rest = self._environment.replace(remainder.args[0]).as_coeff_Mul()
                    if (symbol := self._symbols.get(rest)) is not None:
                        divisor = int(remainder.args[1]) // math.gcd(int(count), int(remainder.args[1]))
                        found[symbol] = math.lcm(found.get(symbol, 1), divisor)
        return found


def kernels_for(mode: FakeTensorMode) -> AbstractContextManager[Any]:
    """Many of the fake kernels in C++ take only numbers, and have twins in Python that take symbols too."""
    return nullcontext() if mode.shape_env is None else torch._C._EnablePythonDispatcher()


@contextmanager
def assuming(bridge: Bridge | None) -> Iterator[None]:
    """Whatever PyTorch assumes of dynamic sizes in here becomes a condition, if the table takes any."""
    with ExitStack() as stack:
        if bridge and bridge.table.is_recording:
            stack.callback(bridge.collect_conditions)
        elif bridge:
            stack.enter_context(bridge._environment.suppress_guards())
        yield


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Identity": lambda size: size,
    "Min": min,
    "Max": max,
    **dict.fromkeys(("Pow", "PowByNatural"), lambda base, power: math.prod([base] * power)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda left, right: left // right),
    **dict.fromkeys(("Mod", "PythonMod"), lambda left, right: left % right),
}
_LOGIC: dict[str, Callable[[Iterator[bool]], bool]] = {
    "And": all, "Or": any, "Not": lambda truths: not any(truths), "BooleanTrue": all, "BooleanFalse": any,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[[int], bool]] = {
    "Equality": lambda gap: gap == 0,
    "Unequality": lambda gap: gap != 0,
    "GreaterThan": lambda gap: gap >= 0,
    "StrictGreaterThan": lambda gap: gap > 0,
    "LessThan": lambda gap: gap <= 0,
    "StrictLessThan": lambda gap: gap < 0,
}


def bridge_for(items: Any) -> Bridge | None:
    """That of the first dynamic size in a tuple, which may be nested."""
    if isinstance(items, Size):
        items.table.bridge = items.table.bridge or Bridge(items.table)
        return items.table.bridge
    return next(filter(None, map(bridge_for, items)), None) if isinstance(items, tuple) else None


def to_torch(item: Any) -> Any:
    if isinstance(item, tuple):
        return tuple(map(to_torch, item))
    return bridge.theirs(item) if (bridge := bridge_for(item)) else item


def from_torch(item: Any) -> Any:
    if isinstance(item, tuple):
        return tuple(map(from_torch, item))
    return item.node.shape_env.apir_bridge.ours(item) if isinstance(item, SYMBOLIC) else item


def same_size(left: Any, right: Any) -> bool:
    """Whether two sizes of tensors are equal for all values of their symbols. Unlike `==`, it assumes nothing."""
    gap = from_torch(left) - from_torch(right)
    return not isinstance(gap, Size) and gap == 0
