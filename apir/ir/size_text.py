"""Reading symbolic sizes from a syntax tree."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from lark import Token

from apir.ir.module import Module
from apir.ir.size_table import Condition, SizeTable
from apir.ir.sizes import Size, from_terms, hint
from apir.ir.syntax import Source

MAX_SYMBOLS = 2**16
MAX_NESTING = 16
MAX_LENGTH = 1000
"""Of a size's text, once it is multiplied out."""
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "floordiv": operator.floordiv}


class SizeReader:
    def __init__(self, source: Source, count: Callable[[Token], int], number: Callable[[Token], Any]) -> None:
        self._source, self._count, self._number = source, count, number
        self.table = SizeTable()
        self._known: dict[str, int] = {}
        self._declared: Any = None

    def declare(self, symbols: Any, conditions: Any) -> None:
        self._declared = symbols
        if len(symbols.children) > MAX_SYMBOLS:
            raise self._source.error(symbols, f"a module has at most {MAX_SYMBOLS} symbolic sizes")
        self._known[repr(self.table.microbatch)] = from_terms({(self.table.microbatch,): 1})
        for name, value in (each.children for each in symbols.children):
            if name in self._known:
                raise self._source.error(name, f"there is a size called {name} already")
            if isinstance(size := self.length(value), Size):
                self._known[name] = self.table.add_piece(name[1:], size)
            elif size < 2:
                raise self._source.error(value, "the example value of a symbolic size is at least 2")
            else:
                self._known[name] = self.table.add_symbol(name[1:], size)
        del self._known[repr(self.table.microbatch)]
        for written, relation, bound in (each.children for each in conditions.children) if conditions else ():
            gap: Any = self.size(written) - self.size(bound)
            condition = Condition(-gap, ">=") if relation == "<=" else Condition(gap, str(relation))
            if not isinstance(condition.size, Size) or not condition.holds(self.table.with_pieces(self.table.hints, 0)):
                raise self._source.error(
                    written, "a condition is on symbolic sizes, and holds for their example values"
                )
            self.table.conditions[condition] = None

    def check_arguments(self, module: Module) -> None:
        shapes = [arg.type.shape for arg in module.entry.args]
        sizes = [size for shape in shapes for size in shape if isinstance(size, Size)]
        is_free = all(size.symbols <= set(self.table.free) for size in sizes)
        if self._declared and not (is_free and self.table.solve((each, list(map(hint, each))) for each in shapes)):
            raise self._source.error(
                self._declared, "the shapes of the first function's arguments must give each value"
            )

    def length(self, node: Any) -> int:
        if isinstance(node, Token) and node.type == "NUMBER":
            return self._count(node)
        if hint(size := self.size(node)) < 0:
            raise self._source.error(node, "this size is negative")
        return size

    def size(self, node: Any, depth: int = 0) -> int:
        if isinstance(node, Token):
            size = self._known.get(node) if node.type == "SIZE" else self._number(node)
            if not isinstance(size, int | Size):
                problem = f"{node} is not declared after `sizes`" if size is None else "expected a whole number"
                raise self._source.error(node, problem)
            return size
        if depth > 2 * MAX_NESTING:
            raise self._source.error(node, f"sizes nest at most {MAX_NESTING} deep")
        total = self.size(node.children[0], depth + 1)
        for sign, operand in zip(node.children[1::2], node.children[2::2]):
            other = self.size(operand, depth + 1)
            if sign == "floordiv" and hint(other) <= 0:
                raise self._source.error(operand, "a divisor is positive")
            if len(repr(total := _OPERATORS[sign](total, other))) > MAX_LENGTH:
                raise self._source.error(node, f"multiplied out, a size has at most {MAX_LENGTH} characters")
        return total
