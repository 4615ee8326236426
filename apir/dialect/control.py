"""Ops that run functions of their own, their regions. A region sees only its arguments, and names no stages.

The op runs as one, on one set of stages. Its predicate is replicated, so that every rank can read it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from apir.dialect.base import NativeOp
from apir.errors import Error
from apir.ir.definition import Attrs, Site, Types
from apir.ir.graph import Function
from apir.ir.types import TensorType

COUNT = TensorType.of(torch.int64, ())


class Wire(NamedTuple):
    """Which of an op's operands a region takes, and which of its results the region gives."""

    name: str
    region: Function
    takes: Sequence[int]
    gives: Sequence[int]


class Control(NativeOp):
    arity = None

    def wires(self, attrs: Attrs, count: int) -> list[Wire]:
        """`count` is the number of operands. The one that no region takes, if any, is a single replicated number."""
        raise NotImplementedError

    def saved_operands(self, attrs: Attrs, count: int) -> range:
        """The operands that another op's region has kept for this op. They cannot be moved."""
        return range(0)

    def infer(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        wires, given = self.wires(attrs, len(operands)), dict[int, TensorType]()
        for wire in wires:
            takes = [arg.type.replicated for arg in wire.region.args]
            passed = [operands[index].replicated for index in wire.takes]
            if takes != passed:
                raise Error(f"its region {wire.name!r} takes {takes}, but gets {passed}")
            for index, result in zip(wire.gives, wire.region.results):
                other = given.get(index, result.type)
                given[index] = other if other == result.type else other.replicated
        for what, first, second in self._agreements(operands, attrs):
            if first.replicated != second.replicated:
                raise Error(f"{what} is both {first.replicated} and {second.replicated}")
        taken = {index for wire in wires for index in wire.takes}
        if any(held.numel != 1 for index, held in enumerate(operands) if index not in taken):
            raise Error("its predicate or count must have one element")
        return tuple(given[index] for index in sorted(given))

    def operand_types(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        for what, first, second in self._agreements(operands, attrs):
            if first != second:
                raise Error(f"{what} is both {first} and {second}; reshard it in the region")
        needed = [held.replicated for held in operands]
        for wire in self.wires(attrs, len(operands)):
            for index, arg in zip(wire.takes, wire.region.args):
                needed[index] = arg.type
        return tuple(held.on(site.stages) for held in needed)

    def _agreements(self, operands: Types, attrs: Attrs) -> Iterator[tuple[str, TensorType, TensorType]]:
        """Pairs of types that stand for one value."""
        first: dict[str, TensorType] = {}
        for wire in self.wires(attrs, len(operands)):
            named = [(f"operand {index}", arg) for index, arg in zip(wire.takes, wire.region.args)]
            named += [
                (f"{'operand' if index < attrs.get('carried', 0) else 'result'} {index}", result)
                for index, result in zip(wire.gives, wire.region.results)
            ]
            for what, value in named:
                yield what, first.setdefault(what, value.type), value.type


class Cond(Control):
    """Runs `then` if the first operand is true, and `else` otherwise.

    Both take the other operands and give the results, but for the last ones: `own_operands` and `own_results` say how
    many of those belong to `then` alone, and to `else` alone. Those of the region that did not run are zeros.
    """

    name = "control.cond"
    regions = ("then", "else")
    required: ClassVar[dict[str, Any]] = dict.fromkeys(regions, Function)
    optional: ClassVar[dict[str, Any]] = {"own_operands": tuple, "own_results": tuple}

    def wires(self, attrs: Attrs, count: int) -> list[Wire]:
        takes, gives = (_pair(attrs, name) for name in self.optional)
        shared = {len(attrs[name].results) - own for name, own in zip(self.regions, gives)}
        if len(shared) > 1 or min(shared) < 0:
            raise Error("its regions must return equally many results, beside their own")
        if count <= sum(takes):
            raise Error("it needs a predicate, and then the operands of its regions")
        operands, results = _branch_indices(1, count - sum(takes), takes), _branch_indices(0, min(shared), gives)
        return [Wire(name, attrs[name], *indices) for name, *indices in zip(self.regions, operands, results)]

    def saved_operands(self, attrs: Attrs, count: int) -> range:
        return range(count - sum(_pair(attrs, "own_operands")), count)


class While(Control):
    """Runs `body` for as long as `condition` is true. It renews the first `carried` operands, which become results.

    Each further result of `body` becomes a stack, with an item for each trip. A stack has the type of one item, and
    only `control.while_backward` may read it. The op's last result is the number of trips.
    """

    name = "control.while"
    regions = ("condition", "body")
    required: ClassVar[dict[str, Any]] = {"carried": int, **dict.fromkeys(regions, Function)}

    def wires(self, attrs: Attrs, count: int) -> list[Wire]:
        condition, body = attrs["condition"], attrs["body"]
        if [result.type.numel for result in condition.results] != [1]:
            raise Error("its region 'condition' must return one value with one element")
        return [Wire("condition", condition, range(count), ()), _body(body, attrs["carried"], count)]

    def infer(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return (*super().infer(operands, attrs, site), COUNT)

    def _agreements(self, operands: Types, attrs: Attrs) -> Iterator[tuple[str, TensorType, TensorType]]:
        yield from super()._agreements(operands, attrs)
        held = attrs["condition"].results[0].type
        yield "its condition", held, held.replicated


class WhileBackward(Control):
    """Runs `body` as often as the last operand says, on the items of the `stacks` operands before that, last first.

    It renews the first `carried` operands, which become results. Each further result of `body` is summed.
    """

    name = "control.while_backward"
    regions = ("body",)
    required: ClassVar[dict[str, Any]] = {"carried": int, "stacks": int, "body": Function}

    def wires(self, attrs: Attrs, count: int) -> list[Wire]:
        if not 0 <= attrs["stacks"] < count - attrs["carried"]:
            raise Error("it needs the carried values, any others, the stacks and then the number of trips")
        return [_body(attrs["body"], attrs["carried"], count - 1)]

    def saved_operands(self, attrs: Attrs, count: int) -> range:
        return range(count - 1 - attrs["stacks"], count - 1)

    def _agreements(self, operands: Types, attrs: Attrs) -> Iterator[tuple[str, TensorType, TensorType]]:
        yield from super()._agreements(operands, attrs)
        for held in (result.type for result in attrs["body"].results[attrs["carried"] :]):
            yield "a term of a sum", held, held.with_partials(p for p in held.partials if p.reduction == "sum")


def _body(body: Function, carried: int, count: int) -> Wire:
    if not 0 <= carried <= min(count, len(body.results)):
        raise Error(f"its region 'body' must take and return the {carried} carried values")
    return Wire("body", body, range(count), range(len(body.results)))


def _pair(attrs: Attrs, name: str) -> tuple[int, int]:
    pair = attrs.get(name, (0, 0))
    if len(pair) != 2 or not all(type(each) is int and each >= 0 for each in pair):
        raise Error(f"its attribute {name!r} must list two counts")
    return pair


def _branch_indices(start: int, end: int, own: tuple[int, int]) -> list[list[int]]:
    """For each branch, the shared numbers from `start` to `end`, and then its own."""
    middle = end + own[0]
    return [[*range(start, end), *rest] for rest in (range(end, middle), range(middle, middle + own[1]))]
