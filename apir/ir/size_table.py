"""The symbols of one module, and the conditions on them under which it is right."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from apir.ir.mesh import MICROBATCH_AXIS, Axis
from apir.ir.sizes import NeedsValue, Size, Symbol, Values, divides, from_terms, hint, terms_of, value_of

RELATIONS: dict[str, Callable[[int, int], bool]] = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


class Condition(NamedTuple):
    """How a size compares with zero."""

    size: Size
    relation: str

    def holds(self, values: Values) -> bool:
        return RELATIONS[self.relation](value_of(self.size, values), 0)

    def __str__(self) -> str:
        constant = self.size.terms.get((), 0)
        if next(iter(self.size.terms.values())) < 0:
            return f"{constant - self.size} {self.relation.replace('>', '<')} {constant}"
        return f"{self.size - constant} {self.relation} {-constant}"


class SizeTable:
    """A call's shapes give the values of `free`. Each of `pieces` is the length of a rank's piece of a split size."""

    def __init__(self) -> None:
        self.free: list[Symbol] = []
        self.pieces: dict[Symbol, int] = {}
        self.microbatch = Symbol(MICROBATCH_AXIS, 0, self, least=0)
        """The number of the running micro-batch. Only the lengths of pieces depend on it."""
        self.conditions: dict[Condition, None] = {}
        self.needed: set[Symbol] = set()
        """The symbols whose values something has asked for, so that the module cannot be trusted."""
        self.too_small: set[Symbol] = set()
        """Those of `needed` that a larger value would not put there."""
        self.is_recording = True
        self.bridge: Any = None
        """The same symbols as PyTorch knows them, which the dialect sets up."""
        self._piece_for: dict[int, int] = {}

    def add_symbol(self, name: str, value: int) -> int:
        self.free.append(Symbol(name, value, self))
        return from_terms({(self.free[-1],): 1})

    def add_piece(self, name: str, length: int) -> int:
        """A symbol of its own keeps PyTorch from asking whether a piece has one item, on which no code depends."""
        self.pieces[symbol := Symbol(name, hint(length), self)] = length
        return self._piece_for.setdefault(length, from_terms({(symbol,): 1}))

    def piece(self, size: Size, axis: Axis, index: int) -> int:
        """The length of one piece. All micro-batches get one symbol, so that they share their code."""
        if divides(axis.size, size):
            return size // axis.size
        position = from_terms({(self.microbatch,): 1}) if axis.name == MICROBATCH_AXIS else index
        length = (size + axis.size - 1 - position) // axis.size
        return self._piece_for[length] if length in self._piece_for else self.add_piece(f"p{len(self.pieces)}", length)

    def demand_at_least(self, size: Size, least: int) -> None:
        if self.pieces.keys().isdisjoint(size.symbols) and size < least:
            self.too_small |= size.symbols
            raise self.needs_value(size)

    def needs_value(self, size: Size) -> NeedsValue:
        self.needed |= size.symbols
        return NeedsValue(f"the value of the symbolic size {size} is needed")

    def decide(self, size: Size, relation: str) -> bool:
        """Whether `size >= 0` or `size == 0` now. Unless that is always so or never, it becomes a condition."""
        for sign, least in ((1, _least(size)), (-1, _least(-size))):
            if least is not None and least >= (relation == "==" or sign < 0):
                return relation == ">=" and sign > 0
        holds = RELATIONS[relation](size.hint, 0)
        if not holds:
            size, relation = (size, "!=") if relation == "==" else (-size - 1, ">=")  # type: ignore[assignment]
        if self.is_recording:
            self.conditions[Condition(_reduced(size, relation), relation)] = None
        return holds

    @contextmanager
    def not_recording(self) -> Iterator[None]:
        was, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = was

    def solve(self, pairs: Iterable[tuple[Sequence[int], Sequence[int]]]) -> dict[Symbol, int] | None:
        """The values for which each symbolic shape is the one beside it, or None if the conditions allow none."""
        dims = [pair for shapes in pairs for pair in zip(*shapes)]
        values: dict[Symbol, int] = {}
        for size, number in dims:
            match [(atoms, count) for atoms, count in terms_of(size).items() if atoms]:
                case [((Symbol() as symbol,), count)] if symbol not in values:
                    values[symbol] = (number - terms_of(size).get((), 0)) // count
        if any(values.get(symbol, 0) < symbol.least for symbol in self.free):
            return None
        if any(value_of(size, values) != number for size, number in dims):
            return None
        complete = self.with_pieces(values, 0)
        return values if all(condition.holds(complete) for condition in self.conditions) else None

    def with_pieces(self, values: Values, microbatch: int) -> dict[Symbol, int]:
        complete = {**values, self.microbatch: microbatch}
        for symbol, length in self.pieces.items():
            complete[symbol] = value_of(length, complete)
        return complete

    @property
    def hints(self) -> dict[Symbol, int]:
        return {symbol: symbol.hint for symbol in self.free}


def _least(size: int) -> int | None:
    """A lower bound, if the size only grows with its symbols."""
    terms = terms_of(size)
    if any(count < 0 for atoms, count in terms.items() if atoms):
        return None
    total = 0
    for atoms, count in terms.items():
        bounds = [atom.least if isinstance(atom, Symbol) else _least_quotient(*_sides(atom)) for atom in atoms]
        if None in bounds:
            return None
        total += count * math.prod(bounds)  # type: ignore[arg-type]
    return total


def _sides(quotient: Any) -> tuple[int, int]:
    return quotient.numerator, quotient.denominator


def _least_quotient(numerator: int, denominator: int) -> int | None:
    least = None if isinstance(denominator, Size) else _least(numerator)
    return None if least is None or least < 0 else least // denominator


def _reduced(size: Size, relation: str) -> Any:
    """The same condition with the smallest coefficients."""
    common = math.gcd(*(count for atoms, count in size.terms.items() if atoms or relation != ">="))
    if relation != ">=" and next(iter(size.terms.values())) < 0:
        common = -common
    return from_terms({atoms: count // common for atoms, count in size.terms.items()})
