"""FSDP: store parameters as shards, and gather them in buckets, each started one bucket ahead of its use.

func @step(%w: f32[64, 16] {rests_over = fsdp}) {         func @step(%w: f32[64@fsdp, 16]) {
                                                    =>      %0 = dist.all_gather_start %w {axis = fsdp}
                                                            %1 = dist.wait %0 : f32[64, 16]
  %y = aten.mm %x, %w                                       %y = aten.mm %x, %1

At stage 3 each direction and each micro-batch gathers for itself. At stages 1 and 2 the runtime keeps what was
gathered until the parameter changes. A weight that is used in a lower precision travels in that. A loop's weights are
gathered ahead of it. At stage 3 a branch gathers its own, so that those of the branch not taken stay where they are.
In one of several `parts` of a model, each direction's first gather takes what the part before has gathered ahead.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from apir.analysis.microbatches import is_local_to_microbatch
from apir.analysis.routes import route, shard_bytes
from apir.dialect.control import Cond
from apir.errors import Error
from apir.ir import facts
from apir.ir.builder import Builder, Rebuild
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.mesh import Axis
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait
from apir.ir.types import Stages, TensorType, covers
from apir.passes.buckets import bucket_bytes, fill_buckets, state_bucket_bytes
from apir.passes.options import option
from apir.schedule.steps import planned_stage

DEFAULT_ZERO_STAGE = 3
UNEVENNESS_FOR_NO_COPY = 1.1


@dataclass
class GatherParameters(Pass):
    """Store parameters as shards over fsdp, and gather them ahead of their use."""

    name = "gather-parameters"
    needs = (facts.LAYOUTS_MATCH,)
    precedes = (facts.COLLECTIVES_EXPLICIT,)

    zero_stage: int | None = None

    def run(self, module: Module) -> None:
        function, stage = module.entry, zero_stage_of(self, module)
        if not (stored := stored_types(function)):
            return
        limit = state_bucket_bytes(module, bucket_bytes(module), [arg.type for arg in stored])
        repeats = module.microbatches > 1 and stage == 3
        module.entry = _Gatherer(function, stored, keeps=stage < 3, repeats=repeats).run(
            limit, "parts" in module.options
        )


def zero_stage_of(a_pass: Pass, module: Module) -> int:
    stage = option(a_pass, module, "zero_stage", DEFAULT_ZERO_STAGE)
    if stage not in (1, 2, 3):
        raise Error(f"zero_stage={stage!r}: give 1, 2 or 3")
    return stage


def stored_types(function: Function) -> dict[Value, TensorType]:
    """For each parameter that is stored in a finer layout than it is used in, the type that it is stored in."""
    stored = {arg: _stored_type(arg) for arg in function.args if "rests_over" in arg.attrs}
    return {arg: held for arg, held in stored.items() if held != arg.type}


def _stored_type(arg: Value) -> TensorType:
    """The most even split. One of the outermost factor is gathered with no copy, so it may be a little less even."""
    held, axis = arg.type, arg.attrs["rests_over"]
    if "rests" in arg.attrs:
        return held.with_dims(arg.attrs["rests"])
    choices = [held.with_dim(index, finer) for index, dim in enumerate(held.dims) for finer in dim.refinements(axis)]

    def cost(choice: TensorType) -> float:
        outer = choice.dims[0].segments
        return shard_bytes(choice) / (UNEVENNESS_FOR_NO_COPY if len(outer) == 1 and axis in outer[0][0].axes else 1)

    return min(choices, key=cost, default=held) if axis not in held.axes and held.numel else held


class _Need(NamedTuple):
    """One gathered copy of a parameter."""

    arg: Value
    dtype: torch.dtype
    is_backward: bool
    stages: Stages


class _Gatherer:
    def __init__(self, function: Function, stored: dict[Value, TensorType], keeps: bool, repeats: bool) -> None:
        self.old, self.stored, self.keeps, self.repeats = function, stored, keeps, repeats
        self.rebuild = Rebuild(self.old, stored)
        self.numbers = {arg: number for number, arg in enumerate(self.old.args)}
        self.first_user: dict[_Need, Op] = {}
        self.started: dict[_Need, Value] = {}
        self.gathered: dict[_Need, Value] = {}
        self.prefetched: set[_Need] = set()

    def run(self, limit: float, is_part: bool = False) -> Function:
        ops = self.old.ops
        for op in ops:
            for arg in self._gathered_for(op):
                self.first_user.setdefault(self._need(op, arg), op)
        needs = [need for need in self.first_user if self._is_one_gather(need.arg)]
        buckets = fill_buckets(needs, self._kind, lambda need: shard_bytes(self._used_type(need)), limit)
        following, latest = {}, dict[Any, _Need]()
        for bucket in buckets:
            if (kind := self._kind(bucket[0])[:2]) in latest:
                following[latest[kind]] = bucket
            elif is_part:
                self.prefetched.add(bucket[0])
            latest[kind] = bucket[0]
        by_first_need = {bucket[0]: bucket for bucket in buckets}

        values, builder = self.rebuild.values, self.rebuild.builder
        for op in ops:
            used = {arg: self._need(op, arg) for arg in self._gathered_for(op)}
            for need in (need for need in used.values() if need not in self.gathered):
                if need in by_first_need:
                    self._wait(by_first_need[need])
                    self._start(following.get(need, []))
                else:
                    self.gathered[need] = self._resharded(need)
            if self._takes_shard(op):
                values[op.result] = values[op.operands[0]]
            elif _narrowed_dtype(op) and used:
                values[op.result] = self.gathered[used[op.operands[0]]]
            else:
                operands = [self.gathered[used[each]] if each in used else values[each] for each in op.operands]
                attrs = self._with_own_gathers(op, limit) if self._gathers_inside(op) else op.attrs
                values.update(zip(op.results, builder.like(op).create(op.definition, operands, attrs).results))
        return self._finish()

    def _gathers_inside(self, op: Op) -> bool:
        return isinstance(op.definition, Cond) and not self.keeps

    def _gathered_for(self, op: Op) -> list[Value]:
        is_needed = not self._gathers_inside(op) and not self._takes_shard(op)
        return [arg for arg in op.operands if arg in self.stored and is_needed]

    def _takes_shard(self, op: Op) -> bool:
        """Whether the op asks for a parameter as it is stored."""
        stored = self.stored.get(op.operands[0]) if op.has_trait(Trait.RESHARD) else None
        return stored is not None and stored.dims == op.result.type.dims and covers(stored.stages, op.stages)

    def _with_own_gathers(self, op: Op, limit: float) -> dict[str, Any]:
        assert isinstance(op.definition, Cond)
        attrs = dict(op.attrs)
        for name, region, takes, _ in op.definition.wires(op.attrs, len(op.operands)):
            stored = {}
            for arg, operand in zip(region.args, (op.operands[index] for index in takes)):
                if operand in self.stored:
                    stored[arg], arg.attrs["rests_over"] = self.stored[operand].on(None), operand.attrs["rests_over"]
            attrs[name] = _Gatherer(region, stored, keeps=False, repeats=self.repeats).run(limit)
        return attrs

    def _finish(self) -> Function:
        """A parameter that is returned as it is keeps the type that its incoming gradient has."""
        new, builder = self.rebuild.new, Builder(self.rebuild.new)
        for result, attrs in zip(self.old.results, self.old.result_attrs):
            value = self.rebuild.values[result]
            if result in self.stored and attrs.get("role") != Role.UPDATE:
                builder.stages, builder.is_backward = result.type.stages, attrs.get("role") == Role.GRADIENT
                value = builder.create("dist.reshard", [value], {"to": result.type.on(None)}).result
            new.add_result(value, attrs)
        for arg in new.args:
            arg.attrs.pop("rests", None)
        return new

    def _need(self, op: Op, arg: Value) -> _Need:
        stages = op.stages if not op.has_trait(Trait.RESHARD) or is_local_to_microbatch(op) else arg.type.stages
        need = _Need(arg, _narrowed_dtype(op) or arg.type.dtype, op.is_backward, stages)
        forward = need._replace(is_backward=False)
        return forward if self.keeps and forward in self.first_user else need

    def _used_type(self, need: _Need) -> TensorType:
        return TensorType(need.dtype, need.arg.type.dims)

    def _is_one_gather(self, arg: Value) -> bool:
        return [hop.op for hop in route(self.stored[arg], arg.type)] == ["dist.all_gather"]

    def _kind(self, need: _Need) -> tuple[bool, Stages, torch.dtype, Axis, int | None]:
        where = planned_stage(self.old, self.first_user[need])
        return need.is_backward, need.stages, need.dtype, need.arg.attrs["rests_over"], where

    def _builder(self, need: _Need) -> Builder:
        builder = self.rebuild.builder.like(self.first_user[need])
        builder.stages = need.stages
        return builder

    def _shard(self, need: _Need, builder: Builder) -> Value:
        shard = self.rebuild.values[need.arg]
        return shard if need.dtype == shard.type.dtype else builder.aten._to_copy(shard, dtype=need.dtype)

    def _resharded(self, need: _Need) -> Value:
        builder = self._builder(need)
        return builder.create("dist.reshard", [self._shard(need, builder)], {"to": self._used_type(need)}).result

    def _start(self, bucket: list[_Need]) -> None:
        if bucket and bucket[0] not in self.started:
            builder = self._builder(bucket[0])
            attrs: dict[str, Any] = {"axis": bucket[0].arg.attrs["rests_over"]}
            if self.keeps or bucket[0] in self.prefetched:
                attrs["keep"] = tuple(self.numbers[need.arg] for need in bucket)
            attrs |= {"repeat": True} if self.repeats else {}
            shards = [self._shard(need, builder) for need in bucket]
            self.started.update(zip(bucket, builder.create("dist.all_gather_start", shards, attrs).results))

    def _wait(self, bucket: list[_Need]) -> None:
        self._start(bucket)
        waited = self._builder(bucket[0]).create("dist.wait", [self.started[need] for need in bucket])
        self.gathered.update(zip(bucket, waited.results))


def _narrowed_dtype(op: Op) -> torch.dtype | None:
    """The dtype that the op narrows its operand to, if that is all it does."""
    if not op.has_trait(Trait.CAST) or op.result.type.dtype.itemsize >= op.operands[0].type.dtype.itemsize:
        return None
    return op.result.type.dtype if op.result.type.dims == op.operands[0].type.dims else None
