"""Move each run of fusible ops that `fuse` has lined up into a kernel for Inductor.

%s = aten.silu %gate                    %h = kernel.fused %gate, %u {dynamic = false}
%h = aten.mul %s, %u            =>        region body(%0, %1) { %s = aten.silu %0  %h = aten.mul %s, %1 }

Runs end at matmuls and collectives, so repeated layers give equal kernels. A kernel returns no views: those that later
ops need are taken after it, so results share memory exactly where they would without it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from apir.analysis.fusion import is_fusible, is_view, viewed
from apir.dialect.kernels import is_over_microbatches
from apir.ir.builder import Builder, Rebuild
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module
from apir.passes.lowering import late

MAX_OPS = 96
"""In one kernel. Compiling slows down with length, and all operands stay in memory until the kernel ends."""


class OutlineKernels(late.LatePass):
    """After `fuse`, move each run of fusible ops into a kernel that Inductor compiles."""

    name = "outline-kernels"
    guarantees = (late.KERNELS_OUTLINED,)
    precedes = (late.KERNELS_OUTLINED, late.BUFFERS_REUSED)

    def rewrite(self, module: Module) -> None:
        if late.FUSED in module.guarantees:
            is_dynamic = module.sizes is not None
            module.functions[1:] = [_outlined(each, is_dynamic) for each in module.functions[1:]]


def _outlined(function: Function, is_dynamic: bool) -> Function:
    rebuild = Rebuild(function)
    for run in _runs(function):
        inside, results, after = _partition(run)
        if results:
            operands, body = _body(function, inside, results)
            builder = rebuild.builder.like(next(op for op in inside if not is_view(op)))
            taken = [rebuild.values[each] for each in operands]
            made = builder.create("kernel.fused", taken, {"dynamic": is_dynamic, "body": body})
            for old, new in zip(results, made.results):
                rebuild.values[old], new.name = new, old.name
        for op in after if results else run:
            attrs = op.attrs_with(lambda region: _outlined(region, is_dynamic))
            rebuild.builder.like(op).copy(op, rebuild.values, attrs)
    return rebuild.finish()


def _runs(function: Function) -> Iterator[list[Op]]:
    """Any other op is a run by itself."""
    totals: set[Value] = set()

    def kind(op: Op) -> Op | bool:
        # What follows from a sum over micro-batches runs only with the last of them.
        if only_last := is_over_microbatches(op) or not totals.isdisjoint(op.operands):
            totals.update(op.results)
        is_empty = any(0 in value.type.shape for value in (*op.operands, *op.results))
        return only_last if (is_fusible(op) or is_view(op)) and not is_empty else op

    for _, ops in itertools.groupby(function.ops, kind):
        while run := list(itertools.islice(ops, MAX_OPS)):
            yield run


def _partition(run: list[Op]) -> tuple[list[Op], list[Value], list[Op]]:
    """The kernel's ops, its results, and the ops that follow it. A view can be both inside and after."""
    members, computing = set(run), _linked([op for op in run if not is_view(op)])
    inside = set(computing)
    after = {op for op in run if op not in inside and not is_view(op)}

    def is_needed_after(value: Value) -> bool:
        return any(user in after or user not in members for user in value.uses)

    for op in reversed(list(filter(is_view, run))):
        if any(map(is_needed_after, op.results)):
            after.add(op)
        if any(user in inside for result in op.results for user in result.uses):
            inside.add(op)
    results = [result for op in computing for result in op.results if is_needed_after(result)]
    return [op for op in run if op in inside], results, [op for op in run if op in after]


def _linked(ops: list[Op]) -> list[Op]:
    """Those that feed another, or are fed by one. The rest would gain nothing, and make equal kernels differ."""
    pairs = [(viewed(operand).producer, op) for op in ops for operand in op.operands]
    linked = {op for pair in pairs if pair[0] in ops for op in pair}
    return [op for op in ops if op in linked]


def _body(outer: Function, ops: Sequence[Op], results: Sequence[Value]) -> tuple[list[Value], Function]:
    """The values that the ops take from outside, and a function of those."""
    body = Function("body", {"at": outer.attrs["at"]}, outer.device)
    operands = list(dict.fromkeys(each for op in ops for each in op.operands if each.producer not in ops))
    values = {operand: body.add_arg(operand.type, operand.name) for operand in operands}
    for op in ops:
        Builder(body).like(op).copy(op, values)
    for result in results:
        body.add_result(values[result])
    return operands, body
