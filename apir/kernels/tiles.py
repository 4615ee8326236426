"""What `control.tiles` and the `tile` ops do in a rank's generated code."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from apir.ir.dims import Dim
from apir.ir.mesh import Axis
from apir.ir.shards import COMBINE, put, take
from apir.kernels.fused import LazyMatmul


class Trip:
    """The running tile, and the loop's results so far, by number."""

    def __init__(self) -> None:
        self.at: dict[str, int] = {}
        self.results: dict[int, Tensor] = {}

    def take(self, x: Tensor, dim: int, layout: Dim) -> Tensor:
        return take(x, dim, layout, self.at)

    def sum(self, term: Tensor | LazyMatmul, number: int, reduction: str, dtype: torch.dtype) -> None:
        if (total := self.results.get(number)) is None:
            first = term.dense() if isinstance(term, LazyMatmul) else term
            self.results[number] = first.to(dtype, copy=first is term, memory_format=torch.contiguous_format)
        elif isinstance(term, LazyMatmul):
            term.add_to(total)
        else:
            COMBINE[reduction](total, term, out=total)

    def concat(self, tile: Tensor, number: int, source_dim: int, source: Dim) -> None:
        self.results[number] = put(self.results.get(number), tile, source_dim, source, self.at)


def loop(
    rank: Any, operands: Sequence[Tensor], *bodies: Callable[..., Any], axis: Axis, starts: Sequence[int] = (0,)
) -> Generator[Any, None, list[Tensor]]:
    """A body is a generated function, which takes its arguments from `saved`."""
    trip, args = Trip(), {f"arg{index}": operand for index, operand in enumerate(operands)}
    for body, start, end in zip(bodies, starts, (*starts[1:], axis.size)):
        for trip.at[axis.name] in range(start, end):
            yield from body(rank, {}, {"trip": trip, **args})
    return [trip.results[number] for number in sorted(trip.results)]
