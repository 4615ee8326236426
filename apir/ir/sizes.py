"""Dynamic shapes: sizes with symbols, which stand wherever an `int` may, and a module's symbols and guards.

A size is a polynomial in symbols and in rounded-down quotients. Arithmetic is exact. An ordering, or a comparison with
0 or 1, is answered for the sizes at hand, and the answer becomes a condition (a guard) of the program. Any other `==`
asks whether two sizes are the same expression.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from apir.errors import Error
from apir.ir.mesh import MICROBATCH_AXIS, Axis

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object

Values = Mapping["Symbol", int]


@dataclass(frozen=True, eq=False)
class Symbol:
    name: str
    hint: int
    """Its value in the call that is being compiled."""
    table: SizeTable
    least: int = 2

    def at(self, values: Values) -> int:
        return values[self]

    def __repr__(self) -> str:
        return f"${self.name}"


@dataclass(frozen=True)
class Quotient:
    numerator: int
    denominator: int

    @cached_property
    def hint(self) -> int:
        return hint(self.numerator) // hint(self.denominator)

    @property
    def table(self) -> SizeTable:
        return next(side.table for side in (self.numerator, self.denominator) if isinstance(side, Size))

    def at(self, values: Values) -> int:
        return value_of(self.numerator, values) // value_of(self.denominator, values)

    def __repr__(self) -> str:
        return f"({self.numerator} floordiv {self.denominator})"


Atom = Symbol | Quotient
Terms = dict[tuple[Atom, ...], int]


class NeedsValue(Error):
    """Something has to know the value of a dynamic size."""


def _operator(compute: Callable[[Any, Any], Any], otherwise: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection. With a float, the size is needed as a number."""

    def apply(left: Any, right: Any, other: Any) -> Any:
        if isinstance(other, int | Size):
            return compute(left, right)
        return otherwise(float(left), float(right)) if isinstance(other, float) else NotImplemented

    return lambda self, other: apply(self, other, other), lambda self, other: apply(other, self, other)


def _add(left: int, right: int, sign: int = 1) -> int:
    terms = dict(terms_of(left))
    for atoms, count in terms_of(right).items():
        terms[atoms] = terms.get(atoms, 0) + sign * count
    return from_terms(terms)


def _multiply(left: int, right: int) -> int:
    terms: Terms = {}
    for some, first in terms_of(left).items():
        for others, second in terms_of(right).items():
            atoms = _ordered((*some, *others))
            terms[atoms] = terms.get(atoms, 0) + first * second
    return from_terms(terms)


def _floor_divide(left: int, right: int) -> int:
    if (exact := _exact_quotient(left, right)) is not None:
        return exact
    if isinstance(right, Size):
        return from_terms({(Quotient(left, right),): 1})
    if right < 0:
        return _floor_divide(-left, -right)
    for atoms, count in terms_of(left).items():
        match atoms:
            # Rounding down twice is rounding down once.
            case [Quotient(numerator, int(denominator))] if count == 1:
                return _floor_divide(numerator + (left - from_terms({atoms: 1})) * denominator, denominator * right)
    exact_part = from_terms({atoms: count // right for atoms, count in terms_of(left).items()})
    rest = {atoms: count % right for atoms, count in terms_of(left).items()}
    common = math.gcd(right, *(count for atoms, count in rest.items() if atoms))
    inner = from_terms({atoms: count // common for atoms, count in rest.items()})
    return exact_part + from_terms({(Quotient(inner, right // common),): 1}) if isinstance(inner, Size) else exact_part


def _at_least(left: int, right: int) -> bool:
    spare = left - right
    return spare.table.decide(spare, ">=") if isinstance(spare, Size) else spare >= 0


class Size(_Number):
    """It is never a constant: arithmetic whose symbols cancel gives an `int`."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.table: SizeTable = next(iter(terms))[0].table
        self.hint: int = sum(count * math.prod(atom.hint for atom in atoms) for atoms, count in terms.items())
        self._hash = hash(tuple(terms.items()))

    __add__, __radd__ = _operator(_add, operator.add)
    __sub__, __rsub__ = _operator(lambda left, right: _add(left, right, -1), operator.sub)
    __mul__, __rmul__ = _operator(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _operator(lambda left, right: left - left // right * right, operator.mod)
    __divmod__, __rdivmod__ = _operator(lambda left, right: (left // right, left % right), divmod)
    __truediv__, __rtruediv__ = _operator(lambda left, right: int(left) / int(right), operator.truediv)
    __ge__, __le__ = _operator(_at_least, operator.ge)
    __gt__, __lt__ = _operator(lambda left, right: _at_least(left, right + 1), operator.gt)

    def __neg__(self) -> int:
        return 0 - self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            return self._hash == other._hash and self.terms == other.terms
        return type(other) is int and other in (0, 1) and self.table.decide(self - other, "==")

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        raise self.table.needs_value(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Size:
        return self

    @property
    def symbols(self) -> set[Symbol]:
        found: set[Symbol] = set()
        for atom in (atom for atoms in self.terms for atom in atoms):
            if isinstance(atom, Symbol):
                found.add(atom)
            else:
                found.update(*(side.symbols for side in (atom.numerator, atom.denominator) if isinstance(side, Size)))
        return found

    def __repr__(self) -> str:
        """In parentheses unless it is a single atom."""
        match list(self.terms.items()):
            case [((atom,), 1)]:
                return repr(atom)
        text = ""
        for atoms, count in self.terms.items():
            factors = [str(abs(count))] * (abs(count) != 1 or not atoms) + list(map(repr, atoms))
            text += (" - " if count < 0 else " + ") + "*".join(factors)
        return f"({text[3:]})" if text.startswith(" + ") else f"(0{text})"


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def from_terms(terms: Terms) -> int:
    """Higher degrees come first."""
    ordered = sorted((term for term in terms.items() if term[1]), key=lambda term: (-len(term[0]), repr(term[0])))
    return Size(dict(ordered)) if ordered and ordered[0][0] else terms.get((), 0)


def hint(size: int) -> int:
    """The value in the call that is being compiled. Use it for costs, and never for what a program computes."""
    return size.hint if isinstance(size, Size) else size


def value_of(size: int, values: Values) -> int:
    if not isinstance(size, Size):
        return size
    return sum(count * math.prod([atom.at(values) for atom in atoms]) for atoms, count in size.terms.items())


def divides(divisor: int, size: int) -> bool:
    """Whether it does for all values of the symbols."""
    if type(size) is int and type(divisor) is int:
        return size % divisor == 0
    return _exact_quotient(size, divisor) is not None


def common_factor(left: int, right: int) -> int:
    """The greatest common divisor of numbers. For dynamic sizes, a divisor of both that is easy to see."""
    for one, other in ((left, right), (right, left)):
        if divides(one, other):
            return one
    terms = [*terms_of(left).items(), *terms_of(right).items()]
    shared = Counter(terms[0][0])
    for atoms, _ in terms:
        shared &= Counter(atoms)
    return from_terms({_ordered(shared.elements()): math.gcd(*(count for _, count in terms))})


def _ordered(atoms: Iterable[Atom]) -> tuple[Atom, ...]:
    return tuple(sorted(atoms, key=repr))


def _exact_quotient(size: int, divisor: int) -> int | None:
    """Long division, which gives up at the first term that the divisor's leading term does not divide."""
    (lead, lead_count), quotient = next(iter(terms_of(divisor).items())), 0
    while isinstance(size, Size) or size:
        atoms, count = next(iter(terms_of(size).items()))
        if count % lead_count or Counter(lead) - Counter(atoms):
            return None
        step = from_terms({_ordered((Counter(atoms) - Counter(lead)).elements()): count // lead_count})
        size, quotient = size - step * divisor, quotient + step
    return quotient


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
    """A call's shapes give the values of `free`. Each of `pieces` is the length of a rank's shard of a split size."""

    def __init__(self) -> None:
        self.free: list[Symbol] = []
        self.shard_lengths: dict[Symbol, int] = {}
        self.microbatch = Symbol(MICROBATCH_AXIS, 0, self, least=0)
        """The number of the running micro-batch. Only the lengths of shards depend on it."""
        self.conditions: dict[Condition, None] = {}
        self.needed: set[Symbol] = set()
        """The symbols whose values something has asked for, so that the module cannot be trusted."""
        self.too_small: set[Symbol] = set()
        """Those of `needed` that a larger value would not put there."""
        self.is_recording = True
        self.bridge: Any = None
        """The same symbols as PyTorch knows them, which the dialect sets up."""
        self._symbol_for_length: dict[int, int] = {}

    def add_symbol(self, name: str, value: int) -> int:
        self.free.append(Symbol(name, value, self))
        return from_terms({(self.free[-1],): 1})

    def add_shard_length(self, name: str, length: int) -> int:
        """A symbol of its own keeps PyTorch from asking whether a shard has one element, on which no code depends."""
        self.shard_lengths[symbol := Symbol(name, hint(length), self)] = length
        return self._symbol_for_length.setdefault(length, from_terms({(symbol,): 1}))

    def shard_length(self, size: Size, axis: Axis, index: int) -> int:
        """The length of one shard. All micro-batches get one symbol, so that they share their code."""
        if divides(axis.size, size):
            return size // axis.size
        position = from_terms({(self.microbatch,): 1}) if axis.name == MICROBATCH_AXIS else index
        length = (size + axis.size - 1 - position) // axis.size
        if length not in self._symbol_for_length:
            self.add_shard_length(f"p{len(self.shard_lengths)}", length)
        return self._symbol_for_length[length]

    def demand_at_least(self, size: Size, least: int) -> None:
        if self.shard_lengths.keys().isdisjoint(size.symbols) and size < least:
            self.too_small |= size.symbols
            raise self.needs_value(size)

    def needs_value(self, size: Size) -> NeedsValue:
        self.needed |= size.symbols
        return NeedsValue(f"the value of the dynamic size {size} is needed")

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
        """The values for which each dynamic shape is the one beside it, or None if the conditions allow none."""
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
        complete = self.with_shard_lengths(values, 0)
        return values if all(condition.holds(complete) for condition in self.conditions) else None

    def with_shard_lengths(self, values: Values, microbatch: int) -> dict[Symbol, int]:
        complete = {**values, self.microbatch: microbatch}
        for symbol, length in self.shard_lengths.items():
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
        bounds = [atom.least if isinstance(atom, Symbol) else _least_quotient(atom) for atom in atoms]
        if None in bounds:
            return None
        total += count * math.prod(bounds)  # type: ignore[arg-type]
    return total


def _least_quotient(quotient: Quotient) -> int | None:
    numerator, denominator = quotient.numerator, quotient.denominator
    least = None if isinstance(denominator, Size) else _least(numerator)
    return None if least is None or least < 0 else least // denominator


def _reduced(size: Size, relation: str) -> Any:
    """The same condition with the smallest coefficients."""
    common = math.gcd(*(count for atoms, count in size.terms.items() if atoms or relation != ">="))
    if relation != ">=" and next(iter(size.terms.values())) < 0:
        common = -common
    return from_terms({atoms: count // common for atoms, count in size.terms.items()})
