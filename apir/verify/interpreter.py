"""Running a module on full tensors, at any point of the pipeline, with every rank in this process."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apir.analysis.gradients import all_tangents
from apir.codegen.expressions import control_call
from apir.comm import Steps, sequence
from apir.comm.embedded import EmbeddedWorld
from apir.comm.resharding import LocalShards
from apir.dialect import experts
from apir.dialect.aten import AtenOp
from apir.dialect.base import without_layout
from apir.dialect.collectives import Cast
from apir.dialect.experts import ExpertCall, Reordering, Routed
from apir.dialect.local import run_on_shards
from apir.dialect.pipe import Join
from apir.dialect.rng import Fill, RandomCall
from apir.dialect.sequence import ToHeads, ToSequence
from apir.dialect.tiles import TileOp, Tiles
from apir.errors import Error
from apir.ir import facts
from apir.ir.binding import bind, bind_module, values_for
from apir.ir.definition import Attrs, Site, Types
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op
from apir.ir.interface import Role
from apir.ir.module import Module
from apir.ir.pass_manager import Pipeline
from apir.ir.shards import assemble, points, shard_of
from apir.ir.sizes import Values
from apir.ir.types import Partial
from apir.kernels import randomness
from apir.passes.lowering.lower_to_ranks import LowerToRanks
from apir.runtime import control
from apir.runtime.executable import BACKWARD, BOTH, FORWARD, Executable
from apir.runtime.torch_internals import bare_kernels

MAX_REGION_RUNS = 20_000
Watch = Callable[[Op, Sequence[Tensor]], None]


def evaluate(module: Module, inputs: Sequence[Tensor], watch: Watch | None = None) -> tuple[Tensor, ...]:
    """The full results for one tensor per argument. Until the pipeline is split, `watch` sees each op's results."""
    args = module.entry.args
    if len(inputs) != len(args):
        raise Error(f"@{module.entry.name} takes {len(args)} tensors, not {len(inputs)}")
    sizes = values_for(module, [arg.type for arg in args], inputs)
    for index, (arg, given) in enumerate(zip(args, inputs)):
        if not isinstance(given, Tensor) or (given.dtype, given.shape) != (arg.type.dtype, bind(arg.type.shape, sizes)):
            found = f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
            raise Error(f"argument {index} (%{arg.name or index}) must be {arg.type.replicated}, not {found}")
    device = next((t.device for t in inputs if t.device.type == module.entry.device), torch.device(module.entry.device))
    tensors = [given.detach() for given in inputs]
    with bare_kernels():
        if facts.PIPELINE_SPLIT in module.guarantees:
            return _run_ranks(module, tensors, sizes, device)
        bound = bind_module(module, sizes)
        originals = dict(zip(bound.walk(), module.walk()))
        seen = watch and (lambda op, results: watch(originals[op], results))
        results = _Interpreter(device, facts.LAYOUTS_MATCH in module.guarantees, seen).run(bound.entry, tensors)
    if not all(map(torch.is_tensor, results)):
        raise Error(f"@{module.entry.name} returns a stack, which only control.while_backward may read")
    return tuple(results)


class _Interpreter:
    """Values are kept full. Once layouts are settled, each op runs on its shards, so that a wrong rule shows."""

    def __init__(self, device: torch.device, in_shards: bool, watch: Watch | None) -> None:
        self.device, self._in_shards, self._watch = device, in_shards, watch
        self._calls = 0

    def run(self, function: Function, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(function.args, inputs))
        last_use = {value: op for op in (*function.ops, function.terminator) for value in (*op.operands, *op.results)}
        for op in function.ops:
            values.update(zip(op.results, self._results(op, [values[operand] for operand in op.operands])))
            for value in (value for value in {*op.operands, *op.results} if last_use[value] is op):
                del values[value]
        return [values[result] for result in function.results]

    def call(self, region: Function, args: Sequence[Any]) -> Steps[list[Any]]:
        self._calls += 1
        if self._calls > MAX_REGION_RUNS and region.owner is not None:
            where = f"{region.owner.name} at {region.owner.location}"
            raise Error(f"{where} goes on too long: module.run and checks run at most {MAX_REGION_RUNS} regions")
        yield from ()
        return self.run(region, args)

    def decide(self, predicate: Tensor) -> Steps[bool]:
        yield from ()
        return bool(predicate)

    def _results(self, op: Op, operands: list[Any]) -> list[Any]:
        if isinstance(op.definition, Tiles):
            return self.run(op.attrs["body"], operands)
        if op.definition.regions:
            name, options = control_call(op)
            try:
                next(getattr(control, name)(self, operands, *op.regions, **options))
            except StopIteration as end:
                return end.value
        if not all(map(torch.is_tensor, operands)):
            raise Error(f"{op.name} at {op.location} takes a stack, which only control.while_backward may read")
        results = _apply(op, operands, self.device, self._in_shards)
        if self._watch is not None:
            self._watch(op, results)
        return results


def _apply(op: Op, operands: list[Tensor], device: torch.device, in_shards: bool) -> list[Tensor]:
    full, attrs = tuple(each.replicated for each in op.operand_types), without_layout(op.attrs)
    match op.definition:
        case AtenOp() as definition:
            types, attrs = (op.operand_types, dict(op.attrs)) if in_shards else (full, attrs)
            return _run_op(definition, types, attrs, operands, device)
        case Fill():
            return randomness.fill(operands[0], device, **attrs)
        case RandomCall() as call:
            inner, inner_attrs = call.inner(attrs)

            def draw(*tensors: Tensor) -> Any:
                args, kwargs = inner.schema.call_arguments(tensors, inner_attrs, device)
                return inner.op(*args, **kwargs)

            arguments = operands[0], device, attrs.get("draw"), draw, operands[1:]
            if count := call.independent_dims(full, attrs):
                return randomness.call_on_shard(*arguments, count, op.result.type.replicated, {}, draws_full=True)
            return randomness.call(*arguments, attrs.get("strides"))
        case ExpertCall() | Routed():
            inner, inner_attrs = experts.inner(attrs)
            first = isinstance(op.definition, Routed)
            return _run_op(inner, full[first:], inner_attrs, operands[first:], device)
        case Reordering():
            return operands[:1]
        case ToHeads() | ToSequence():
            return [_exchange(op, operands[0])]
        case Cast() | TileOp():
            return [operands[0].to(op.result.type.dtype)]
        case Join():
            return [sum(operands[1:], operands[0])]
    if not op.name.startswith("dist.") or len(op.results) != len(operands):
        raise Error(f"{op.name} at {op.location} can run only in the function of a stage or a rank")
    return operands


def _exchange(op: Op, operand: Tensor) -> Tensor:
    """As if the tokens were not split."""
    source, target, axis, dim = op.operands[0].type, op.result.type, op.attrs["axis"], op.attrs["dim"]
    source, target = (held.with_dim(dim, Dim.unsharded(held.shape[dim])).with_partials(()) for held in (source, target))
    run: Callable[..., Tensor] = sequence.take_heads
    if isinstance(op.definition, ToSequence):
        target = target.with_partials([Partial(axis)])
        run = functools.partial(sequence.place_heads, layout=target.dims[dim])
    attrs = {name: value for name, value in op.attrs.items() if name != "layout"}
    shards = [(at, run(shard_of(operand, source, at), at[axis.name], **attrs)) for at in points(target.axes)]
    return assemble(shards, target)


def _run_op(
    definition: AtenOp, types: Types, attrs: Attrs, operands: list[Tensor], device: torch.device
) -> list[Tensor]:
    placement = definition.place(types, attrs, Site(device=device.type))
    by_point = []
    for at in points({axis for held in (*placement.operands, *placement.results) for axis in held.axes}):
        shards = []
        for operand, held in zip(operands, placement.operands):
            # Any shares that add up to the value stand for a partial sum.
            shard = shard_of(operand, held, at)
            shards.append(torch.zeros_like(shard) if any(at[each.axis.name] for each in held.partials) else shard)
        by_point.append((at, run_on_shards(definition, placement, attrs, shards, at, device)))
    return [
        assemble([(at, each[index]) for at, each in by_point], held) for index, held in enumerate(placement.results)
    ]


def absent_tangents(module: Module) -> frozenset[int]:
    """Those that `prune-backward` has taken out of the program. They count as zeros."""
    tangents = all_tangents(module)
    return tangents.difference(module.options.get("tangents", tangents))


def _run_ranks(module: Module, inputs: Sequence[Tensor], sizes: Values, device: torch.device) -> tuple[Tensor, ...]:
    if facts.LOWERED not in module.guarantees:
        module = copy.copy(module)
        module.functions, module.options = list(module.functions), module.options.copy()
        LowerToRanks(tuple(range(module.mesh.size))).run(module)
        module.guarantees = [*module.guarantees, facts.LOWERED]
    updated = {attrs["of"] for attrs in module.entry.result_attrs if attrs.get("role") == Role.UPDATE}
    inputs = [each.clone() if index in updated else each for index, each in enumerate(inputs)]
    world = EmbeddedWorld(module.mesh)
    places = {rank: module.mesh.coordinates(rank) for rank in world.ranks}
    absent = absent_tangents(module)
    args: dict[int, LocalShards] = {index: {} for index in range(len(inputs)) if index not in absent}
    for index, shards in args.items():
        held = module.entry.args[index].type
        for rank, at in places.items():
            if held.is_held_at(at):
                shard = shard_of(inputs[index], bind(held, sizes), at)
                is_zero = any(at[each.axis.name] for each in held.partials if each.reduction == "sum")
                shards[rank] = torch.zeros_like(shard) if is_zero else shard
    executable = Executable(module, world, device, Pipeline(), draws_full=True)
    memories = executable.new_memories(None, sizes)
    results: dict[int, LocalShards] = {}
    for directions in [BOTH] if "loss" in executable.run_attrs else [FORWARD, BACKWARD]:
        results |= executable.run(memories, args, directions)
    types = [bind(result.type, sizes) for result in module.entry.results]
    return tuple(
        assemble([(places[rank], shard) for rank, shard in results[index].items()], held)
        if index in results
        else torch.zeros(held.shape, dtype=held.dtype, device=device)
        for index, held in enumerate(types)
    )
