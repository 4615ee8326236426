"""What `kernel.update` runs: ATen's ops of these names, written into `x`.

Each first adds to the log what would undo it, if the run may be dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

aten = torch.ops.aten
UndoLog = list[Callable[[], object]]


def index_copy(log: UndoLog | None, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if log is not None:
        log.append(partial(x.index_copy_, dim, index, x.index_select(dim, index)))
    return x.index_copy_(dim, index, source)


def index_put(
    log: UndoLog | None, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    if log is not None:
        log.append(partial(aten.index_put_.default, x, indices, aten.index.Tensor(x, indices)))
    return aten.index_put_.default(x, indices, values, accumulate)


def slice_scatter(
    log: UndoLog | None,
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    _fill(log, aten.slice.Tensor(x, dim, start, end, step), source)
    return x


def select_scatter(log: UndoLog | None, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    _fill(log, x.select(dim, index), source)
    return x


def _fill(log: UndoLog | None, view: Tensor, source: Tensor) -> None:
    if log is not None:
        log.append(partial(view.copy_, view.clone()))
    view.copy_(source)
