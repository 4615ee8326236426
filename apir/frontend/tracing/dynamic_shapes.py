"""Dynamic shapes: tracing with symbols for the sizes of inputs, and with proxies for numbers that change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from apir.dialect.torch_sizes import SYMBOLIC, Bridge
from apir.frontend.guards.fingerprint import arrangement_of
from apir.frontend.guards.scalars import Group, plain
from apir.frontend.tracing.dynamic_scalars import DynamicScalars
from apir.frontend.user_code import running_line
from apir.ir.graph import Location
from apir.ir.sizes import NeedsValue, SizeTable, hint

SymbolNames = Mapping[tuple[int, int], str]
"""The symbol for a dimension of an input, by their numbers. Dimensions that share one differ by a constant."""


class DynamicShapes:
    def __init__(
        self,
        names: SymbolNames,
        inputs: Sequence[torch.Tensor],
        groups: Sequence[Group] = (),
        may_be_sizes: bool = True,
    ) -> None:
        """`groups` are the dynamic numbers. Without `may_be_sizes`, one that is used as a size is needed as it is."""
        self._names, self._groups, self._may_be_sizes = names, groups, may_be_sizes
        self._hints = sorted((name, inputs[number].shape[dim]) for (number, dim), name in names.items())
        self.restart()

    def restart(self) -> None:
        """Forget all that a trace has added or assumed."""
        self._traced, self.table = SizeTable(), SizeTable()
        self._sizes: dict[str, int] = {}
        for name, value in self._hints:
            if name not in self._sizes:
                self._sizes[name] = self._traced.add_symbol(name, value)
        self._bridge = Bridge(self._traced, lambda symbol: self._lines.setdefault(symbol.name, running_line()))  # type: ignore[arg-type]
        self._lines: dict[str, Location] = {}
        self.fake_mode = self._bridge.fake_mode
        self.scalars = DynamicScalars(self._groups, self, self._may_be_sizes) if self._groups else None

    def forget_groups(self) -> None:
        """After the last trace. What holds the numbers may hold a batch or a key-value cache too."""
        self._groups = ()
        if self.scalars:
            self.scalars.groups = ()

    def add(self, name: str, value: int) -> torch.SymInt:
        """A new symbol, in the middle of a trace. Its value is at least 2."""
        return self._bridge.theirs(self._traced.add_symbol(name, value))

    def constant(self, value: int) -> torch.SymInt:
        return self._bridge.constant(value)

    def geometry(self, number: int, real: torch.Tensor) -> tuple[list[Any], list[Any]]:
        """The shape and the strides of an input's fake tensor."""
        symbols = [self._sizes.get(self._names.get((number, dim), ""), 0) for dim in range(real.dim())]
        shape = [self._bridge.theirs(symbol - hint(symbol) + size) for symbol, size in zip(symbols, real.shape)]
        strides, following = [1] * real.dim(), 1
        for dim, step in arrangement_of(real):
            strides[dim] = {"dense": following, "gap": 2 * following, "repeat": 0}[step]
            following = following if step == "repeat" else strides[dim] * shape[dim]
        for dim in reversed(range(real.dim() - 1)):
            strides[dim] = strides[dim] if real.shape[dim] > 1 else strides[dim + 1] * shape[dim + 1]
        return shape, strides

    def settle(self) -> None:
        """After the trace: keep only the symbols that follow from no others, and pass on what the trace assumed."""
        if self._traced.needed:
            raise NeedsValue(f"the code at {next(iter(self._lines.values()))} needs the size as a number")
        bridge, self.table = self._bridge, SizeTable()
        bridge.meanings.clear()
        replaced, divisors = bridge.replacements(), bridge.divisors()
        for symbol in (symbol for symbol in self._traced.free if symbol not in replaced):
            # With `2*$s` for an even size, its half is `$s`, and two halves are the whole again.
            divisor = divisors.get(symbol, 1) if symbol.hint > divisors.get(symbol, 1) else 1
            bridge.meanings[symbol] = divisor * self.table.add_symbol(symbol.name, symbol.hint // divisor)
        bridge.meanings |= {symbol: bridge.ours(now) for symbol, now in replaced.items()}
        bridge.collect_conditions()

    @property
    def needed(self) -> set[str]:
        """The symbols that turned out to be needed as numbers."""
        return {symbol.name for symbol in self._traced.needed | self.table.needed}


def summary(value: Any) -> Any:
    """What a traced call's argument or result is for the sizes at hand, without asking for any symbol's value."""
    value = plain(value)
    if isinstance(value, torch.Tensor):
        return value.dtype, summary(tuple(value.shape))
    if isinstance(value, SYMBOLIC):
        return value.node.hint
    if isinstance(value, slice):
        return summary((value.start, value.stop, value.step))
    if isinstance(value, dict):
        return summary(tuple(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(summary, value))
    return value if isinstance(value, int | float | str | torch.dtype) and value == value else None
