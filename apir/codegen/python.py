"""Python source for a rank's functions: straight-line generators that free each value at its last use."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from apir.codegen.expressions import IMPORTS, Expressions
from apir.dialect.kernels import is_over_microbatches
from apir.errors import Error
from apir.ir import facts
from apir.ir.definition import Attrs
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module


def functions_of(module: Module, rank: int) -> list[Function]:
    if facts.LOWERED not in module.guarantees:
        raise Error("there is no program for each rank until lower-to-ranks has run")
    if rank not in module.options.get("ranks", range(module.mesh.size)):
        raise Error(f"rank {rank} of {module.mesh!r} was not lowered")
    return [function for function in module.functions[1:] if function.attrs.get("rank") == rank]


def python_source(module: Module, rank: int) -> str:
    return generate(functions_of(module, rank))


def python_name(function: Function) -> str:
    return "run_" + re.sub(r"\W", "_", function.name, flags=re.ASCII)


def generate(functions: Sequence[Function]) -> str:
    expressions = Expressions()
    # Writing a function adds its regions to the list.
    written = itertools.chain(functions, expressions.regions)
    bodies = ["\n    ".join(_FunctionWriter(function, expressions).lines) for function in written]
    constants = "\n".join(f"{name} = {code}" for code, name in expressions.constants.items())
    return "\n\n\n".join([f"{IMPORTS}\n{constants}", *bodies]) + "\n"


class _FunctionWriter:
    def __init__(self, function: Function, expressions: Expressions) -> None:
        self.lines = [f"def {python_name(function)}(rank, slots, saved):", "device = rank.device"]
        self._expressions = expressions
        self._names: dict[Value, str] = {}
        self._totals: set[Value] = set()
        """The values that only the last micro-batch has."""
        self._stores: dict[Value, list[Attrs]] = {}
        for result, attrs in zip(function.results, function.result_attrs):
            self._stores.setdefault(result, []).append(attrs)
        ops = function.ops
        self._last_use = {value: op for op in ops for value in (*op.operands, *op.results)}

        for arg in (arg for arg in function.args if arg in self._stores):
            self.lines += self._load(arg) + self._store(arg)
        combined = 0
        for op in ops:
            combined += is_over_microbatches(op)
            self._write(op, f"{function.attrs['phase']}{function.attrs.get('virtual', '')}.{combined}")
        self.lines.append("yield from ()")

    def _write(self, op: Op, key: str) -> None:
        for operand in op.operands:
            self.lines += self._load(operand)
        code, items = self._expressions.of(op, [self._names[operand] for operand in op.operands], key)
        names = [self._name(result) for result in op.results]
        if items is not None:
            results = iter(names)
            code = f"[{', '.join(next(results) if is_result else '_' for is_result in items)}] = {code}"
        elif names:
            code = f"{names[0]} = {code}"
        comment = f"  # {str(op.location)!a}" if op.location.file else ""
        only_last = not self._totals.isdisjoint(op.operands)
        self.lines += _guarded([code + comment], only_last)
        if only_last or is_over_microbatches(op):
            self._totals.update(op.results)
        for result in op.results:
            self.lines += _guarded(self._store(result), result in self._totals)
        dead = [value for value in dict.fromkeys((*op.operands, *op.results)) if self._last_use[value] is op]
        for guard in (False, True):
            if names := [self._names[value] for value in dead if (value in self._totals) == guard]:
                self.lines += _guarded([f"del {', '.join(names)}"], guard)

    def _name(self, value: Value) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def _load(self, value: Value) -> list[str]:
        if value in self._names:
            return []
        is_last_reader = "saved" in value.attrs and not value.attrs.get("shared")
        place = f"saved.pop({value.attrs['saved']!r})" if is_last_reader else _place(value.attrs)
        return [f"{self._name(value)} = {place}"]

    def _store(self, value: Value) -> list[str]:
        return [f"{_place(attrs)} = {self._names[value]}" for attrs in self._stores.get(value, ())]


def _place(attrs: Attrs) -> str:
    return f"saved[{attrs['saved']!r}]" if "saved" in attrs else f"slots[{attrs['slot']!r}]"


def _guarded(lines: list[str], only_last: bool) -> list[str]:
    return [f"if rank.is_last: {line}" for line in lines] if only_last else lines
