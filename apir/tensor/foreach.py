"""Foreach and fused ops, as one call of the kernel on all of this process's pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.dialect.aten import aten_op
from apir.dialect.torch_internals import OpOverload, kernel_of, schema_of
from apir.tensor.norms import any_rank, foreach_norm
from apir.tensor.pointwise import stand_in
from apir.tensor.sharded import Handler, ShardedTensor, adopt, distinct_in, first_sharded, type_of, wrap
from apir.tensor.shards import Base, Layout, layout_of
from apir.tensor.whole import run_whole

aten = torch.ops.aten

_FUSED = {aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_}
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_NOT_POINTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


def handler_for(op: OpOverload) -> Handler | None:
    name = op.overloadpacket.__name__
    if op is aten._foreach_norm.Scalar:
        return foreach_norm
    if op is _UNSCALE:
        return partial(_unscale, Foreach(op))
    if op.namespace != "aten" or not (name.startswith("_foreach_") or op.overloadpacket in _FUSED):
        return None
    if name in _NOT_POINTWISE or any(argument.is_out for argument in schema_of(op).arguments):
        return partial(run_whole, op)
    return Foreach(op)


class Foreach:
    """The op's lists are the columns of a table. Each row becomes as many rows as it has distinct pieces here."""

    def __init__(self, op: OpOverload) -> None:
        self.kernel, self.what = kernel_of(op), str(op)
        arguments = aten_op(op).schema.arguments
        # Step counts are one number for all the pieces of a row, and the kernels only read them.
        self.lists = [i for i, a in enumerate(arguments) if a.kind == "list" and a.name != "state_steps"]
        self.written = [i for i in self.lists if arguments[i].is_written]
        self.per_row = [
            index
            for index, argument in enumerate(schema_of(op).arguments)
            if argument.name in ("state_steps", "scalars") or str(argument.type) == "List[number]"
        ]

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor] | None:
        count = len(args[self.lists[0]])
        present = [index for index in self.lists if args[index]]
        if any(len(args[index]) != count for index in present):
            raise RuntimeError(f"{self.what}: its lists of tensors must have the same length")
        layouts = _own_layouts(args[present[0]])
        if self.written and count > 1 and _ODD in layouts and any(map(_may_overlap, args[present[0]])):
            for row in range(count):
                of_row = {index: args[index][row : row + 1] for index in (*present, *self.per_row)}
                self([of_row.get(index, arg) for index, arg in enumerate(args)], kwargs)
            return None
        columns = {index: list(args[index]) for index in present}
        odd_rows = {row for row, layout in enumerate(layouts) if layout is _ODD}
        for index in present[1:]:
            if (others := _own_layouts(args[index])) != layouts:
                odd_rows.update(row for row in range(count) if others[row] is not layouts[row])
        write_backs = [step for row in sorted(odd_rows) for step in self._align(columns, layouts, row)]

        local = [self._plain(arg) for arg in args]
        rows = [row for row, layout in enumerate(layouts) for _ in (layout.groups if layout else [0])]
        for index, column in columns.items():
            local[index] = _pieces(column, layouts)
        for index in self.per_row:
            if isinstance(given := local[index], Tensor):
                local[index] = given[rows]
            else:
                given = list(map(self._plain, given)) if ShardedTensor in map(type, given) else given
                local[index] = [given[row] for row in rows]
        kwargs = {name: self._plain(value) for name, value in kwargs.items()}
        results = self.kernel(*local, **kwargs) if rows else []
        if not self.written:
            return self._wrap(iter(results), layouts, args, kwargs)
        for index in self.written:
            for tensor, layout in zip(columns.get(index, ()), layouts):
                if layout:
                    tensor._shards.version += 1
            torch.autograd.graph.increment_version(args[index])
        for write_back in write_backs:
            write_back()
        return None

    def _plain(self, arg: Any) -> Any:
        return arg._shards.gather(self.what) if type(arg) is ShardedTensor else arg

    def _align(self, columns: dict[int, list[Any]], layouts: list[Any], row: int) -> list[Callable[[], Any]]:
        """Bring a row to one layout, in contiguous pieces as fused kernels need. Returns what then writes it back."""
        items = [column[row] for column in columns.values()]
        sharded = [item for item in items if isinstance(item, ShardedTensor)]
        world, leader = sharded[0].world, items[0] if self.written else sharded[0]
        if isinstance(leader, ShardedTensor) and all(item.shape == leader.shape for item in items):
            layouts[row] = None if leader._shards.layout.is_replicated else leader._shards.layout
        else:
            layouts[row] = None
        write_backs: list[Callable[[], Any]] = []
        for (index, column), item in zip(columns.items(), items):
            if _own_layouts([item])[0] is layouts[row] and item.is_contiguous():
                continue
            layout = layouts[row] or layout_of(world, type_of(item).replicated)
            pieces = distinct_in(layout, item, self.what)
            pieces = [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]
            column[row] = wrap(world, layout.type(item.dtype), layout.spread(pieces), item.device)
            if index in self.written:
                write_backs.append(partial(item.copy_, column[row]))
        return write_backs

    def _wrap(self, results: Any, layouts: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        wrapped = []
        for row, layout in enumerate(layouts):
            if layout is None:
                wrapped.append(next(results))
                continue
            distinct = [next(results) for _ in layout.groups]
            wrapped.append(adopt(layout, distinct, distinct[0] if distinct else self._dry_run(row, args, kwargs)))
        return wrapped

    def _dry_run(self, row: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        local = [stand_in(arg) if isinstance(arg, ShardedTensor) else arg for arg in args]
        for index in self.lists:
            local[index] = [stand_in(args[index][row])]
        for index in self.per_row:
            local[index] = args[index][row : row + 1]
        return self.kernel(*local, **kwargs)[0]


_ODD: Any = object()


def _own_layouts(tensors: Sequence[Tensor]) -> list[Layout | None]:
    """None for a plain tensor. An alias is odd: its pieces may be stale, or not contiguous."""
    return [
        (held.layout if type(held := tensor._shards) is Base and held.source is None else _ODD)
        if type(tensor) is ShardedTensor
        else None
        for tensor in tensors
    ]


def _may_overlap(tensor: Tensor) -> bool:
    """With another row, whose write it must see. Rows are otherwise all read before any is written back."""
    return isinstance(tensor, ShardedTensor) and ((held := tensor._shards) is not held.base or bool(held.base.source))


def _pieces(column: list[Any], layouts: list[Any]) -> list[Tensor]:
    pieces: list[Tensor] = []
    for tensor, layout in zip(column, layouts):
        if layout:
            pieces += tensor._shards.distinct
        else:
            pieces.append(tensor)
    return pieces


def _unscale(foreach: Foreach, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """`GradScaler` must skip the step on every rank if one of them finds an overflow."""
    foreach(args, kwargs)
    found = args[1]
    found.copy_(any_rank(first_sharded(args, kwargs).world, found, foreach.what))
