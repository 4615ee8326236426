"""Which sizes and Python numbers of a family of calls become dynamic, and compiling with as many of them as works."""

from __future__ import annotations

import zlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from apir.comm import World
from apir.driver.program import Program
from apir.frontend.guards.invocation import Invocation
from apir.frontend.guards.scalars import Group
from apir.frontend.tracing.dynamic_shapes import DynamicShapes, SymbolNames

MAX_DYNAMIC_ATTEMPTS = 12
"""Since a dynamic program was last used again."""
MAX_FAILURES = 2
"""One may be an accident of the value."""
_SHAPES_REMEMBERED = 16

Compile = Callable[[DynamicShapes | None], Program]
Shapes = tuple[tuple[int, ...], ...]


@dataclass(eq=False)
class Dynamism:
    """What the compiles of a family have found out."""

    shapes: deque[Shapes] = field(default_factory=lambda: deque(maxlen=_SHAPES_REMEMBERED))
    is_step: bool = False
    """Whether the calls change their arguments, as the steps of a loop do, in which those go on growing."""
    attempts: int = 0
    ranks_differ: bool = False
    failures: Counter[tuple[int, int]] = field(default_factory=Counter)
    proven: set[tuple[int, int]] = field(default_factory=set)
    """The dimensions that have been dynamic in a program. Where one fails, that is down to its size."""
    too_small: dict[tuple[int, int], int] = field(default_factory=dict)
    failures_of_numbers: int = 0
    cause: str | None = None
    """Why a size or a number has stayed static."""

    def note_shapes(self, invocation: Invocation) -> bool:
        """Returns whether they are new."""
        shapes = tuple(tuple(each.shape) for each in invocation.inputs)
        if not (is_new := shapes not in self.shapes):
            self.shapes.remove(shapes)
        self.shapes.append(shapes)
        return is_new

    def compile(
        self, invocation: Invocation, numbers: Sequence[Group], world: World, build: Compile
    ) -> tuple[Program, bool] | None:
        """A program, and whether the shapes of its inputs are dynamic. What is needed as it is drops out, in turn."""
        names, may_be_sizes = self._varying(), True
        numbers = wanted = numbers if self.failures_of_numbers < MAX_FAILURES else ()
        program = None
        while (names or numbers) and self.attempts < MAX_DYNAMIC_ATTEMPTS and not self.ranks_differ:
            symbols = DynamicShapes(names, invocation.inputs, numbers, may_be_sizes)
            if (program := self._attempt(symbols, bool(names), world, build)) is not None:
                self.proven.update(names)
                break
            if blamed := {place for place, name in names.items() if name in symbols.needed}:
                names, may_be_sizes = self._without(blamed, names, symbols, invocation), True
            elif symbols.scalars and symbols.scalars.has_symbols:
                may_be_sizes = False
            elif numbers:
                numbers = ()
                self.failures_of_numbers += 1
            else:
                names = self._without(set(names), names, symbols, invocation)
                # The numbers were not to blame.
                numbers, may_be_sizes = wanted, True
                self.failures_of_numbers -= bool(wanted)
        return None if program is None else (program, bool(names))

    def _attempt(self, symbols: DynamicShapes, has_names: bool, world: World, build: Compile) -> Program | None:
        self.attempts += 1
        program, cause = None, "a pass or a rule needs the size as a number"
        try:
            program = build(symbols)
        except Exception as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        symbols.forget_groups()
        program = None if symbols.needed else program
        # A number that the program does not take may have changed on this rank alone.
        has_symbols = has_names or bool(symbols.scalars and symbols.scalars.has_symbols)
        if has_symbols and not ranks_agree(world, symbols, program is not None):
            self.cause, self.ranks_differ = "the ranks arrive at different conditions on them", True
            return None
        if program is None:
            self.cause = cause
        elif has_symbols:
            self.cause = f"each program holds only for some, such as where {_conditions(symbols)}"
        return program

    def _without(
        self, blamed: set[tuple[int, int]], names: SymbolNames, symbols: DynamicShapes, invocation: Invocation
    ) -> SymbolNames:
        small = {symbol.name for symbol in symbols.table.too_small}
        for number, dim in blamed:
            if names[number, dim] in small:
                self.too_small[number, dim] = invocation.inputs[number].shape[dim]
            elif (number, dim) not in self.proven:
                self.failures[number, dim] += 1
        return {place: name for place, name in names.items() if place not in blamed}

    def _varying(self) -> SymbolNames:
        """Dimensions that have always changed alike share a symbol."""
        if len(self.shapes) == 2 and not self.is_step and _is_short_batch(*self.shapes):
            return {}
        # Two lengths that differ may well change alike once.
        may_differ = self.is_step or len(self.shapes) > 2
        names: dict[tuple[int, ...], str] = {}
        found = {}
        for number, shape in enumerate(self.shapes[-1]):
            for dim, size in enumerate(shape):
                history = tuple(shapes[number][dim] - size for shapes in self.shapes)
                is_possible = self.failures[number, dim] < MAX_FAILURES and size > self.too_small.get((number, dim), 1)
                if any(history) and is_possible:
                    found[number, dim] = names.setdefault((*history, 0 if may_differ else size), f"s{len(names)}")
        return found


def _is_short_batch(first: Shapes, second: Shapes) -> bool:
    """As the last of an epoch is. That is no reason for dynamic shapes, with which compiling is slower."""
    return all(new[1:] == old[1:] and new[:1] <= old[:1] for old, new in zip(first, second))


def _conditions(symbols: DynamicShapes) -> str:
    return ", ".join(sorted(map(str, symbols.table.conditions)))


def ranks_agree(world: World, symbols: DynamicShapes, has_program: bool) -> bool:
    """They must, to go on choosing the same program."""
    outcome = _conditions(symbols) if has_program else f"failed {sorted(symbols.needed)}"
    return not world.handshake("compiling for dynamic shapes", "", zlib.crc32(outcome.encode())).differing
