"""Compute values that are far larger than what they come from and lead to, such as logits, a tile at a time.

%l = aten.mm %x, %w : f32[96, 1000]                 %s, %dw1 = control.tiles %x, %w, ... {axis = tile4}
%s = aten.logsumexp %l : f32[96]                      region body(...) {
...                                           =>        %l = aten.mm %t, %w : f32[96@tile4, 1000]
%dl = aten.mul %g, %p backward                          ...
%dw = aten.mm %xt, %dl backward                     %dw = aten.mul %dw1, %tangent backward

Where the region's incoming gradient is known up to one scalar, as here, its backward ops join the loop and take that
scalar as 1. Otherwise backward gets a loop of its own, which computes each tile again.

By default a region is a matmul and a loss: what follows the matmul ends in small values, and has no other matmul. With
`tile_mb`, it is also any run of layers that widens and narrows again, or whose values are all above that size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from apir.accelerators import is_accelerator
from apir.analysis.dependence import args_with, computed_from, from_weights_alone
from apir.analysis.gradient_scale import gradient_scales
from apir.analysis.microbatches import crosses_microbatches, is_local_to_microbatch
from apir.analysis.routes import shard_bytes
from apir.analysis.tiling import (
    IsLarge,
    Region,
    TiledOp,
    TileFactor,
    Widening,
    ancestors,
    tile_factors,
    tiled_op,
    uneven_factors,
    widenings,
)
from apir.dialect.decompose import inline
from apir.dialect.tiles import Tiles, summed_in
from apir.errors import Error
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.mesh import Axis
from apir.ir.module import Module, tile_axis
from apir.ir.pass_manager import Pass
from apir.ir.sizes import Size, hint
from apir.ir.traits import Trait
from apir.ir.types import TensorType
from apir.passes.options import option

CPU_TILE_MB, GPU_TILE_MB = 16, 512
"""The least size of a tile's largest value, by default. It keeps matmuls efficient, and small programs as they are."""
CPU_TILE_ROWS, GPU_TILE_ROWS = 512, 4096
"""So many rows are enough to outweigh a trip's passes over the weights and their gradients."""
LOSS_SHRINKS = 8
"""How many times larger a loss's inner values are, at least, than all that it gives."""
DYNAMIC_GROWTH = 4
"""With dynamic shapes, tiles grow with the sizes. Beyond this factor the program is compiled again."""


@dataclass
class TileRegions(Pass):
    """Compute large inner values, such as logits, a tile at a time."""

    name = "tile-regions"
    needs = (facts.LAYOUTS_MATCH,)
    precedes = (facts.COLLECTIVES_EXPLICIT,)

    tile_mb: float | None = None

    def run(self, module: Module) -> None:
        size = option(self, module, "tile_mb")
        if size is not None and not (type(size) in (int, float) and size > 0):
            raise Error(f"tile_mb={size!r}: give a positive number")
        if size != math.inf:
            _Tiler(module, size and size * 2**20).run()


class _Plan(NamedTuple):
    region: Region
    loops: list[dict[Op, TiledOp]]
    scale: Value | None = None
    """The scalar that the only loop takes as 1, if it has backward ops too."""


class _Tiler:
    def __init__(self, module: Module, limit: float | None) -> None:
        self.module, self.function, self.limit = module, module.entry, limit
        on_cpu = not is_accelerator(self.function.device)
        self.least = limit or (CPU_TILE_MB if on_cpu else GPU_TILE_MB) * 2**20
        self.rows = CPU_TILE_ROWS if on_cpu else GPU_TILE_ROWS
        self.weights = from_weights_alone(self.function)
        self.tried: set[Op] = set()
        """The ops of runs of layers that could not be tiled as a whole."""

    @cached_property
    def gradients(self) -> set[Value]:
        return computed_from(self.function, args_with(self.function, Role.TANGENT))

    def run(self) -> None:
        changed = False
        for number, widening in enumerate(widenings(self.function, self.weights)):
            held = widening.op.results[0].type
            # The widest gets a guard, in case its dynamic sizes grow.
            if widening.op.function is None or (_wide_bytes(held) <= self.least and (number or not held.is_dynamic)):
                continue
            plans = (self._plan(widening, *each) for each in self._meanings_of_large(widening))
            if plan := next(filter(None, plans), None):
                self._apply(plan)
                changed = True
        if changed:
            self.function.erase_dead_ops()

    def _meanings_of_large(self, widening: Widening) -> Iterator[tuple[IsLarge, bool]]:
        """Each with whether its region is a run of layers."""

        def is_above_limit(value: Value, tiled: int | None = None) -> bool:
            return widening.is_wide(value, tiled) or shard_bytes(value.type) > self.least

        if self.limit is None:
            users = (user for value in widening.reach() for user in value.uses if not user.is_backward)
            # A contraction of wide values with each other only reduces them.
            if any(op.has_trait(Trait.CONTRACTION) and not all(map(widening.is_wide, op.operands)) for op in users):
                return
        elif widening.op not in self.tried and any(map(is_above_limit, set(widening.op.operands) - self.weights)):
            yield is_above_limit, True
        yield widening.is_wide, False
        if self.limit is not None:
            # The result may be cut into chunks, as a gated MLP's is.
            yield lambda value, tiled: widening.is_wide(value, tiled) or _numel(value) > widening.narrow, False

    def _plan(self, widening: Widening, is_large: IsLarge, is_layers: bool) -> _Plan | None:
        """Along the longest factor that runs through the region, unless another spares backward its own loop."""
        anchor, trial, best = widening.op, self._axis(2), None
        for factor in sorted(tile_factors(anchor.results[0]), key=lambda each: -each.length):
            if (region := self._region(anchor, factor, trial, is_large)) is None:
                continue
            self.tried.update(region.ops if is_layers else ())
            if not self._pays(region, is_layers):
                continue
            wanted, length = self._tiles_wanted(region), factor.length
            if wanted < 2 or (best and length < wanted):
                break
            if is_layers and length < wanted and _is_mostly_one_value(region, widening, length):
                break
            axis = self._axis(_even_count(wanted, length))
            region = self._region(anchor, factor, axis, is_large) if 2 <= axis.size <= length else None
            if region is not None and self._pays(region, is_layers):
                if plan := self._with_backward(region):
                    return plan
                best = best or self._with_recomputation(region)
        return best

    def _axis(self, count: int) -> Axis:
        """The mesh may have an axis with the name of these tiles."""
        return self._axis(count + 1) if tile_axis(count).name in self.module.mesh else tile_axis(count)

    def _region(self, anchor: Op, factor: TileFactor, axis: Axis, is_large: IsLarge) -> Region | None:
        layout = factor.layout(axis)
        if layout is None or (tiled := tiled_op(anchor, len(anchor.operands), layout, axis)) is None:
            return None
        if any(axis in held.axes for each, held in zip(anchor.operands, tiled.operands) if each in self.weights):
            return None
        region = Region([anchor.results[0], *self._gradients_of(anchor)], layout, axis, is_large)
        uneven = uneven_factors((held for each in region.ops.values() for held in each.operands + each.results), axis)
        is_dynamic = any(isinstance(each.size, Size) for each in uneven)
        return region if len(uneven) < (2 if is_dynamic else len(Tiles.regions)) else None

    def _gradients_of(self, anchor: Op) -> list[Value]:
        """What the op's backward ops take for its result."""
        ops = (op for op in self._backward_ops.get(anchor.origin, ()) if op.function is not None)
        return [
            each for op in ops for each in op.operands if _is_backward(each) and each.type == anchor.results[0].type
        ]

    @cached_property
    def _backward_ops(self) -> dict[int | None, list[Op]]:
        by_origin: dict[int | None, list[Op]] = {}
        for op in self.function.ops:
            if op.is_backward and op.origin is not None:
                by_origin.setdefault(op.origin, []).append(op)
        return by_origin

    def _pays(self, region: Region, is_layers: bool) -> bool:
        """Whether the values that are no longer held far outweigh those that leave the region."""
        inner = _inner_values(region)
        leaving = [
            result
            for op, tiled in region.ops.items()
            for result, held in zip(op.results, tiled.results)
            if region.axis in held.split_axes and not all(user in region.ops for user in result.uses)
        ]
        kept = [each for each in leaving if each in region.large or not _is_backward(each)]
        if self.limit is None:
            return LOSS_SHRINKS * sum(map(_numel, kept)) <= max(map(_numel, inner))
        return 2 * (_bytes(kept) + is_layers * _shared_bytes(region)) <= _bytes(inner)

    def _tiles_wanted(self, region: Region) -> int:
        """By default a tile is as large as the weights that each trip reads, or has enough rows."""
        largest, held = max(shard_bytes(each.type) for each in region.large), region.anchor.results[0].type
        rows = shard_bytes(held.with_dims(held.dims[:-1])) // held.dtype.itemsize
        size = self.limit or max(self.least, min(_shared_bytes(region), largest * self.rows / rows))
        if isinstance(numel := held.numel, Size):
            numel.table.decide(int(DYNAMIC_GROWTH * numel.hint * max(size / largest, 1)) - numel, ">=")
        return math.ceil(largest / size)

    def _with_backward(self, region: Region) -> _Plan | None:
        """One loop for both directions."""
        if not any(op.is_backward for op in region.ops) or not self._backward_follows_soon:
            return None
        for scale in gradient_scales(region.ops, self.gradients):
            if (loop := region.loop(region.ops, stops=[scale])) is not None and all(
                not op.definition.regions and is_local_to_microbatch(op) for op in _needed_ahead(loop, scale)
            ):
                return _Plan(region, [loop], scale)
        return None

    @cached_property
    def _backward_follows_soon(self) -> bool:
        """Otherwise each micro-batch would keep gradients of the weights until all have been through forward."""
        if self.module.microbatches == 1:
            return True
        ops = self.function.ops
        totals = [op for op in ops if op.has_trait(Trait.RESHARD) and not op.is_backward]
        late = computed_from(
            self.function, [op.result for op in totals if crosses_microbatches(op.operands[0].type, op.result.type)]
        )
        losses = [arg for arg in args_with(self.function, Role.TANGENT) if arg.type.numel == 1]
        waits = any(op.is_backward and not late.isdisjoint(op.operands) for op in ops)
        return self.module.options.get("schedule") != "gpipe" and len(losses) == 1 and not waits

    def _with_recomputation(self, region: Region) -> _Plan | None:
        loops = [region.loop([op for op in region.ops if not op.is_backward])]
        if backward := [op for op in region.ops if op.is_backward]:
            again = ancestors(backward, lambda value, _: value in region.large)
            loops.insert(0, loop := region.loop(set(again), backward=True))
            # Without its gradients the loop is pruned, so it can give nothing else.
            if loop and not self.gradients.issuperset(_results_of(loop, backward=True)):
                return None
        return _Plan(region, list(filter(None, loops))) if all(loops) else None

    def _apply(self, plan: _Plan) -> None:
        """Backward's loop goes first, after which nothing outside forward's reads the large values."""
        gradients = self.gradients
        for loop in plan.loops:
            for old, new in _LoopBuilder(plan.region, loop, plan.scale).build(gradients):
                gradients.update([new] if old in gradients else [])


class _LoopBuilder:
    """Puts a `control.tiles` in the place of the ops."""

    def __init__(self, region: Region, ops: Mapping[Op, TiledOp], scale: Value | None) -> None:
        assert region.anchor.function is not None
        self.function, self.region, self.axis = region.anchor.function, region, region.axis
        self.ops, self.scale = ops, scale
        self.is_backward = scale is None and any(op.is_backward for op in ops)
        self.body = Function("body", device=self.function.device)
        self.operands: dict[Value, Value] = {}
        """For each of the loop's operands, the body's argument."""
        self.taken: dict[tuple[Value, TensorType], Value] = {}
        self.tiles: dict[Value, Value] = {}

    def build(self, gradients: set[Value]) -> list[tuple[Value, Value]]:
        """Returns each new value outside the loop, after the old one that it stands for."""
        results = _results_of(self.ops, self.is_backward)
        self._fill_body(results)
        own = [op for op in self.ops if op.is_backward == self.is_backward]
        ahead = _needed_ahead(self.ops, self.scale) if self.scale is not None else []
        sources = [each.producer for each in (*self.operands, *(v for op in ahead for v in op.operands))]
        ready = [op for op in (*own, *sources) if op and op.is_backward == self.is_backward]
        last = max(ready, key=lambda op: op.order)
        builder, values = Builder.after(last), dict[Value, Value]()
        if self.scale is not None:
            builder.like(self.region.anchor).stages = self.scale.type.stages
            values[self.scale] = builder.aten.full((), 1, dtype=self.scale.type.dtype)
        for op in ahead:
            builder.like(op).is_backward = False
            made = builder.create(op.definition, [values.get(each, each) for each in op.operands], op.attrs)
            values.update(zip(op.results, made.results))
        builder.like(own[0] if self.is_backward else self.region.anchor)
        operands = [values.get(each, each) for each in self.operands]
        loop = builder.create(Tiles(), operands, {"axis": self.axis, "body": self.body})
        _move_users_after(loop, results, self.ops)
        replaced = []
        for old, new in zip(results, loop.results):
            assert old.producer is not None
            scale = self.scale if old in gradients else None
            place = loop if old.producer.is_backward == loop.is_backward else old.producer
            replaced += [(old, each) for each in _replace(old, new, scale, place)]
        for op in reversed([*self.ops]):
            if op.is_dead and op.is_backward >= self.is_backward:
                op.erase()
        return replaced

    def _fill_body(self, results: list[Value]) -> None:
        """Tiles are taken first and small results put away last, so that the ops between them can be fused."""
        sources = [each.producer for each in results if each.producer]
        ops = ancestors(sources, lambda value, producer: producer in self.ops and self._is_inside(value))
        builder, totals = Builder(self.body), dict[Value, Value]()
        for op in ops:
            builder.like(op).stages = None
            for operand, held in zip(op.operands, self.ops[op].operands):
                if not self._is_inside(operand) and (operand, held) not in self.taken:
                    self.taken[operand, held] = self._take(builder, operand, held)
        for op in ops:
            builder.like(op).stages = None
            tiled = self.ops[op]
            pairs = zip(op.operands, tiled.operands)
            operands = [self.tiles[each] if self._is_inside(each) else self.taken[each, held] for each, held in pairs]
            if tiled.expansion is not None:
                made = inline(tiled.expansion, builder, operands)
            else:
                made = list(builder.create(op.definition, operands, tiled.attrs).results)
            for old, new in zip(op.results, made):
                self.tiles[old], new.name = new, old.name
                if op.has_trait(Trait.CONTRACTION) and old in results:
                    totals[old] = self._total(builder, new)
        for result in results:
            assert result.producer is not None
            builder.like(result.producer).stages = None
            self.body.add_result(totals.get(result) or self._total(builder, self.tiles[result]))

    def _is_inside(self, value: Value) -> bool:
        """Backward's loop reads the small values that forward's has kept."""
        is_kept = self.is_backward and not _is_backward(value) and value not in self.region.large
        return value.producer in self.ops and value is not self.scale and not is_kept

    def _take(self, builder: Builder, value: Value, tile: TensorType) -> Value:
        index = tile.dim_of(self.axis)
        if index is None and (op := value.producer) and not op.operands and len(op.results) == 1:
            # Patterns in the body can see that it is a constant or a range.
            return builder.create(op.definition, (), op.attrs).result
        if value not in self.operands:
            self.operands[value] = self.body.add_arg(value.type.on(None), value.name)
        if index is None:
            return self.operands[value]
        attrs = {"axis": self.axis, "dim": index, "layout": tile.dims[index]}
        return builder.create("tile.take", [self.operands[value]], attrs).result

    def _total(self, builder: Builder, tile: Value) -> Value:
        name = "tile.concat" if self.axis in tile.type.split_axes else "tile.sum"
        return builder.create(name, [tile], {"axis": self.axis}).result


def _results_of(loop: Mapping[Op, TiledOp], backward: bool) -> list[Value]:
    """What other ops read. Backward's loop gives nothing that forward's does."""
    results = (result for op in loop if op.is_backward or not backward for result in op.results)
    return [result for result in results if not all(user in loop for user in result.uses)]


def _needed_ahead(loop: Mapping[Op, TiledOp], scale: Value) -> list[Op]:
    """The backward ops that forward has to run, for a loop with both directions."""
    found = ancestors(loop, lambda value, producer: producer.is_backward and value is not scale)
    return [op for op in found if op not in loop]


def _move_users_after(loop: Op, values: Iterable[Value], inside: Mapping[Op, TiledOp]) -> None:
    assert loop.function is not None
    early, pending = set[Op](), list(values)
    while pending:
        for user in pending.pop().uses:
            if user.order and user.order < loop.order and user not in early and user not in inside:
                early.add(user)
                pending += user.results
    following = loop._next
    for op in sorted(early, key=lambda op: op.order):
        loop.function.move(op, following)


def _replace(old: Value, new: Value, scale: Value | None, after: Op) -> list[Value]:
    """Sums and scaling are done in float32, and what widens the old value again gets them without its rounding."""
    assert old.producer is not None
    builder, made = Builder.after(after).like(old.producer), [new]

    def cast(dtype: object) -> None:
        if made[-1].type.dtype != dtype:
            name = "dist.cast" if made[-1].type.partials else "aten._to_copy"
            made.append(builder.create(name, made[-1:], {"dtype": dtype}).result)

    if scale is not None:
        cast(summed_in(old.type.dtype))
        made.append(builder.aten.mul(made[-1], scale))
    pairs = [(old, made[-1])] if made[-1].type.dtype != old.type.dtype else []
    cast(old.type.dtype)
    for narrow, wide in pairs:
        for user in dict.fromkeys(narrow.uses):
            if user.has_trait(Trait.CAST) and user.result.type == wide.type:
                _redirect(user.result, wide)
            elif user.has_trait(Trait.RESHAPE, Trait.TRANSPOSE):
                made.insert(0, Builder.before(user).create(user.definition, [wide], user.attrs).result)
                pairs.append((user.result, made[0]))
    _redirect(old, made[-1])
    return made


def _redirect(old: Value, new: Value) -> None:
    """Unlike `replace_uses_with`, it does not search for the ops between them, which may be far apart."""
    for user in old.uses:
        user.set_operand(user.operands.index(old), new)


def _is_mostly_one_value(region: Region, widening: Widening, count: int) -> bool:
    """Whether a tile of the widest value would outweigh all narrow ones, so that finer tiles of it alone save more."""
    inner = _inner_values(region)
    narrow = _bytes(each for each in inner if not widening.is_wide(each))
    return max(shard_bytes(each.type) for each in inner) > count * narrow


def _inner_values(region: Region) -> list[Value]:
    """The large values that forward allocates."""
    return [each for each in region.large if not each.producer_with(Trait.VIEW) and not _is_backward(each)]


def _even_count(wanted: int, length: int) -> int:
    """Tiles of one size share their code."""
    return next((count for count in range(wanted, 3 * wanted // 2 + 1) if length % count == 0), min(wanted, length))


def _shared_bytes(region: Region) -> int:
    """Of the values that every trip of forward reads in full."""
    pairs = (
        pair for op, tiled in region.ops.items() if not op.is_backward for pair in zip(op.operands, tiled.operands)
    )
    shared = {value for value, held in pairs if region.axis not in held.axes}
    return sum(_wide_bytes(each.type) for each in shared)


def _wide_bytes(held: TensorType) -> int:
    """Of a shard, in float32 if it is narrower."""
    return shard_bytes(held) * max(4 // held.dtype.itemsize, 1)


def _bytes(values: Iterable[Value]) -> int:
    return sum(shard_bytes(value.type) for value in values)


def _numel(value: Value) -> int:
    return hint(value.type.numel)


def _is_backward(value: Value) -> bool:
    return value.producer is not None and value.producer.is_backward
