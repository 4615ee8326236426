"""Foreach and fused ops, as one call of the kernel on all local shards, and one collective for all gradients' norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from apir.comm import World
from apir.dialect.aten import aten_op
from apir.dialect.torch_internals import OpOverload, kernel_of, schema_of
from apir.ir.mesh import STAGE_AXIS, Coordinates
from apir.tensor.elementwise import empty_operand
from apir.tensor.gathered import run_gathered
from apir.tensor.sharded import (
    Handler,
    ShardedTensor,
    adopt,
    check_mesh,
    distinct_in,
    first_sharded,
    source_for,
    type_of,
    wrap,
)
from apir.tensor.shards import BaseShards, LocalLayout, layout_of

aten = torch.ops.aten
_FUSED = {aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_}
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_NOT_ELEMENTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_ODD: Any = object()
_NORM = aten._foreach_norm.Scalar
_NORMS = "the norms of a list of tensors"


def handler_for(op: OpOverload) -> Handler | None:
    name = op.overloadpacket.__name__
    if op is _NORM:
        return _norms
    if op is _UNSCALE:
        return partial(_unscale, Foreach(op))
    if op is aten._foreach_copy_.default:
        return partial(_copy, Foreach(op))
    if op.namespace != "aten" or not (name.startswith("_foreach_") or op.overloadpacket in _FUSED):
        return None
    if name in _NOT_ELEMENTWISE or any(argument.is_out for argument in schema_of(op).arguments):
        return partial(run_gathered, op)
    return Foreach(op)


class Foreach:
    """The op's lists are the columns of a table. Each row becomes as many rows as it has distinct shards here."""

    def __init__(self, op: OpOverload) -> None:
        self.kernel, self.what = kernel_of(op), str(op)
        arguments = aten_op(op).schema.arguments
        # Step counts are one number for all the shards of a row, and the kernels only read them.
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

        local = [self._gathered(arg) for arg in args]
        rows = [row for row, layout in enumerate(layouts) for _ in (layout.groups if layout else [0])]
        for index, column in columns.items():
            local[index] = _local_shards(column, layouts)
        for index in self.per_row:
            if isinstance(given := local[index], Tensor):
                local[index] = given[rows]
            else:
                given = list(map(self._gathered, given)) if ShardedTensor in map(type, given) else given
                local[index] = [given[row] for row in rows]
        kwargs = {name: self._gathered(value) for name, value in kwargs.items()}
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

    def _gathered(self, arg: Any) -> Any:
        return arg._shards.gather(self.what) if type(arg) is ShardedTensor else arg

    def _align(self, columns: dict[int, list[Any]], layouts: list[Any], row: int) -> list[Callable[[], Any]]:
        """Bring a row to one layout, in contiguous shards as fused kernels need. Returns what then writes it back."""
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
            shards = distinct_in(layout, item, self.what)
            shards = [shard.clone(memory_format=torch.contiguous_format) for shard in shards]
            column[row] = wrap(world, layout.type(item.dtype), layout.spread(shards), item.device)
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
        local = [empty_operand(arg) if isinstance(arg, ShardedTensor) else arg for arg in args]
        for index in self.lists:
            local[index] = [empty_operand(args[index][row])]
        for index in self.per_row:
            local[index] = args[index][row : row + 1]
        return self.kernel(*local, **kwargs)[0]


def _own_layouts(tensors: Sequence[Tensor]) -> list[LocalLayout | None]:
    """None for a replicated tensor. An alias is odd: its shards may be stale, or not contiguous."""
    return [
        (held.layout if type(held := tensor._shards) is BaseShards and held.source is None else _ODD)
        if type(tensor) is ShardedTensor
        else None
        for tensor in tensors
    ]


def _may_overlap(tensor: Tensor) -> bool:
    """With another row, whose write it must see. Rows are otherwise all read before any is written back."""
    return isinstance(tensor, ShardedTensor) and ((held := tensor._shards) is not held.base or bool(held.base.source))


def _local_shards(column: list[Any], layouts: list[Any]) -> list[Tensor]:
    shards: list[Tensor] = []
    for tensor, layout in zip(column, layouts):
        if layout:
            shards += tensor._shards.distinct
        else:
            shards.append(tensor)
    return shards


def _copy(foreach: Foreach, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    targets, sources, *rest = args
    foreach((targets, [*map(source_for, targets, sources), *sources[len(targets) :]], *rest), kwargs)


def _unscale(foreach: Foreach, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """`GradScaler` must skip the step on every rank if one of them finds an overflow."""
    foreach(args, kwargs)
    found = args[1]
    found.copy_(_from_all(first_sharded(args, kwargs).world, found[None], foreach.what).amax(0))


def _norms(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Replicated norms. A tensor's norm is the norm of its shards' norms."""
    named = aten_op(_NORM).schema.named(args, kwargs)
    tensors, order, dtype = named["self"], named.get("ord", 2), named.get("dtype")
    held: list[Any] = [tensor._shards if type(tensor) is ShardedTensor else None for tensor in tensors]
    kinds = {(each.type.dtype, each.device) if each else (t.dtype, t.device) for each, t in zip(held, tensors)}
    if len(kinds) > 1:
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    ((own_dtype, device),), world = kinds, first_sharded(args, kwargs).world
    if order <= 0 or not (own_dtype.is_floating_point or own_dtype.is_complex):
        return run_gathered(_NORM, args, kwargs)
    for tensor, each in zip(tensors, held):
        if each and each.layout.world is not world:
            check_mesh(world, tensor)

    shards = [each.read(_NORMS) if each else [tensor] for each, tensor in zip(held, tensors)]
    counted, places = _shares(world, tuple(each and each.layout for each in held), device)
    table = torch.zeros(len(world.ranks), len(tensors), dtype=(dtype or own_dtype).to_real(), device=device)
    if counted:
        norms = kernel_of(_NORM)([shards[index][number] for index, number in counted], order, dtype)
        table.view(-1).index_copy_(0, places, torch.stack(norms))
    return list(torch.linalg.vector_norm(_from_all(world, table, _NORMS), order, dim=0).unbind())


def _from_all(world: World, rows: Tensor, what: str) -> Tensor:
    """The rows of every process, given this one's."""
    if world.is_embedded:
        return rows
    (rank,), group = world.ranks, tuple(range(world.mesh.size))
    world.handshake(what, f"{rows.dtype} {list(rows.shape)}")
    steps = world.communicator(rank).stack(rows, group, what)
    return world.run({rank: steps})[rank].flatten(0, 1)


@lru_cache(maxsize=2**6)
def _shares(
    world: World, layouts: tuple[LocalLayout | None, ...], device: torch.device
) -> tuple[list[tuple[int, int]], Tensor]:
    """Which shard of which tensor this process counts, and their places in a table of its ranks by tensors."""
    counted, places = [], []
    for index, layout in enumerate(layouts):
        for number, group in enumerate(layout.groups if layout else [list(world.ranks)]):
            for rank in (rank for rank in group if _counts(world.mesh.coordinates(rank), layout)):
                counted.append((index, number))
                places.append(world.ranks.index(rank) * len(layouts) + index)
    with torch.inference_mode(False):
        return counted, torch.tensor(places, dtype=torch.int64, device=device)


def _counts(coordinates: Coordinates, layout: LocalLayout | None) -> bool:
    """Only the first replica of a shard does, unless it is empty: that has no infinity norm."""
    if layout is None:
        return not any(coordinates.values())
    splitting = {axis.name for dim in layout.dims for axis in dim.axes}
    first = {STAGE_AXIS: layout.stages[0]} if layout.stages else {}
    is_first = all(index == first.get(axis, 0) for axis, index in coordinates.items() if axis not in splitting)
    return is_first and all(layout.type(torch.bool).local_shape(coordinates))
