"""What each value is computed from, through the regions of control ops too."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from apir.dialect.base import RuledOp
from apir.dialect.collectives import Start, Wait
from apir.dialect.control import Control
from apir.dialect.signature import Signature, Spec, parse_signature
from apir.dialect.tiles import Tiles
from apir.ir.definition import Attrs, Types
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.traits import Trait


def role_of(arg: Value) -> str:
    return arg.attrs.get("role", Role.INPUT)


def args_with(function: Function, *roles: str) -> list[Value]:
    return [arg for arg in function.args if role_of(arg) in roles]


def results_with(function: Function, role: str) -> list[int]:
    return [index for index, attrs in enumerate(function.result_attrs) if attrs.get("role", Role.OUTPUT) == role]


def gradients(function: Function) -> dict[int, Value]:
    """For the number of each result that is a gradient, the argument that it belongs to."""
    return {index: function.args[function.result_attrs[index]["of"]] for index in results_with(function, Role.GRADIENT)}


class _Identity(RuledOp):
    name = full_name = "region_edge"

    def describe(self, operands: Types, attrs: Attrs, device: str) -> tuple[Signature, Types]:
        shapes = [operands[0].shape]
        return parse_signature(Spec("... -> ..."), shapes, shapes), operands


_IDENTITY = _Identity()


class RegionEdge(Op):
    """An identity op that carries a value into or out of a region. Only analyses see it: it is in no function."""

    __slots__ = ()

    def __init__(self, op: Op, source: Value, target: Value) -> None:
        super().__init__(_IDENTITY, (), {}, (), op.location, op.is_backward, op.stages)
        self.operands, self.results, self.function, self.order = (source,), (target,), op.function, op.order


def flatten_regions(ops: Iterable[Op]) -> Iterator[Op]:
    """The ops, with each control op replaced by the ops of its regions, between `RegionEdge`s."""
    for op in ops:
        if not isinstance(op.definition, Control):
            yield op
            continue
        wires = op.definition.wires(op.attrs, len(op.operands))
        for _, region, takes, gives in wires:
            yield from (RegionEdge(op, op.operands[index], arg) for index, arg in zip(takes, region.args))
            yield from flatten_regions(region.ops)
            yield from (RegionEdge(op, result, op.results[index]) for index, result in zip(gives, region.results))
        for wire in wires:
            yield from (RegionEdge(op, op.results[i], wire.region.args[i]) for i in range(op.attrs.get("carried", 0)))


def computed_from(function: Function, sources: Iterable[Value]) -> set[Value]:
    """The sources, and every value that depends on one."""
    found = set(sources)
    for op in function.ops:
        if op.definition.regions:
            _follow_into_regions(op, found)
        if not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def _follow_into_regions(op: Op, found: set[Value]) -> None:
    """A loop's iterations see the results of earlier ones. The op's own results exist together, and count as one."""
    inner, count = list(flatten_regions([op])), -1
    while count < len(found):
        count = len(found)
        for each in inner:
            if not found.isdisjoint(each.operands):
                found.update(each.results)
    if not found.isdisjoint(op.results):
        found.update(op.results)


def args_read_by_backward(function: Function) -> set[int]:
    """The numbers of those that a backward op reads, or reads a view of."""
    read = {operand for op in function.ops if op.is_backward for operand in op.operands}
    for op in reversed(function.ops):
        if op.has_trait(Trait.VIEW) and not read.isdisjoint(op.results):
            read.add(op.operands[0])
    return {index for index, arg in enumerate(function.args) if arg in read}


def parameter_dependent(function: Function) -> set[Value]:
    """The values that depend on a parameter or take part in a gradient. The others follow from the batch alone."""
    return computed_from(function, [*args_with(function, Role.PARAMETER, Role.TANGENT), *gradients(function).values()])


def from_weights_alone(function: Function) -> set[Value]:
    parameters = computed_from(function, args_with(function, Role.PARAMETER))
    return parameters - computed_from(function, args_with(function, Role.INPUT, Role.RANDOM, Role.TANGENT))


def from_quantized_weights(function: Function) -> set[Value]:
    """The frozen parameters of integers or single bytes, and what is computed from them and other frozen ones alone."""
    dtypes = {arg: arg.type.dtype for arg in args_with(function, Role.PARAMETER)}
    narrow = [
        arg for arg, each in dtypes.items() if each.itemsize == 1 or not (each.is_floating_point or each.is_complex)
    ]
    if not narrow:
        return set()
    changing = [*args_with(function, Role.INPUT, Role.RANDOM, Role.TANGENT), *gradients(function).values()]
    return computed_from(function, narrow) - computed_from(function, changing)


def tangents_behind(function: Function) -> dict[Value, frozenset[int]]:
    """For each value that incoming gradients lead to, the numbers of those arguments."""
    behind = {arg: frozenset([index]) for index, arg in enumerate(function.args) if role_of(arg) == Role.TANGENT}
    # Backward is pruned inside a loop over tiles too.
    nested = (flatten_regions([op]) if isinstance(op.definition, Tiles) else [op] for op in function.ops)
    for op in itertools.chain.from_iterable(nested):
        for index, result in enumerate(op.results):
            # The values in a bucket only travel together.
            sources = [op.operands[index]] if isinstance(op.definition, Start | Wait) else op.operands
            if found := frozenset[int]().union(*(behind.get(source, ()) for source in sources)):
                behind[result] = found
    return behind


def is_tensor_sum(op: Op) -> bool:
    """Whether the op adds two tensors of its result's shape and dtype."""
    is_add = op.name == "aten.add" and not op.attrs
    return is_add and all(operand.type.replicated == op.result.type.replicated for operand in op.operands)


def terms_of(total: Value, unshared: bool = False) -> list[Value]:
    """What a tree of sums adds up. With `unshared`, a sum that something else uses too counts as one term."""
    terms, pending = [], [total]
    while pending:
        op = (value := pending.pop()).producer
        if op is not None and is_tensor_sum(op) and not (unshared and value is not total and len(value.uses) > 1):
            pending += reversed(op.operands)
        else:
            terms.append(value)
    return terms
