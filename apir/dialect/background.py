"""Collectives that run in the background, on a bucket of values. Only `dist.wait` may use their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from apir.dialect.base import NativeOp
from apir.dialect.collectives import AllGather, AllReduce, Collective, ReduceScatter
from apir.errors import Error
from apir.ir.definition import Attrs, Site, Types
from apir.ir.mesh import Axis, Coordinates

_FOR_EACH_VALUE = ("dim", "layout", "source_dim", "source", "keep")


class Start(Collective):
    """Begins `single` on each operand. An attribute that describes one value lists an entry for each."""

    single: ClassVar[Collective]
    arity = None

    def infer(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        if not operands or any(len(attrs[name]) != len(operands) for name in _FOR_EACH_VALUE if name in attrs):
            raise Error("it needs operands, and each list among its attributes needs an entry for each")
        pairs = enumerate(operands)
        return tuple(self.single.infer_meta((held,), self._attrs_of(attrs, index), site)[0] for index, held in pairs)

    def local_attrs(self, operands: Types, attrs: Attrs, at: Coordinates) -> dict[str, Any]:
        each = [self.single.local_attrs((held,), self._attrs_of(attrs, i), at) for i, held in enumerate(operands)]
        listed = {name: tuple(local[name] for local in each) for name in each[0] if name in _FOR_EACH_VALUE}
        return {**attrs, **each[0], **listed}

    def _attrs_of(self, attrs: Attrs, index: int) -> Attrs:
        known = {name: value for name, value in attrs.items() if name in self.single.required | Collective.optional}
        return {name: value[index] if name in _FOR_EACH_VALUE else value for name, value in known.items()}


def attrs_for_some(attrs: Attrs, indices: Sequence[int]) -> Attrs:
    """The attributes of a bucket that holds only these of its values."""
    return {**attrs, **{name: tuple(attrs[name][i] for i in indices) for name in _FOR_EACH_VALUE if name in attrs}}


class AllReduceStart(Start):
    """With `hierarchical`, the ranks of each node reduce among themselves first."""

    name = "dist.all_reduce_start"
    single = AllReduce()
    optional: ClassVar[dict[str, Any]] = {"reduction": str, "hierarchical": bool, "overwrites": tuple}


class ReduceScatterStart(Start):
    name = "dist.reduce_scatter_start"
    single = ReduceScatter()
    required: ClassVar[dict[str, Any]] = {"axis": Axis, "dim": tuple, "layout": tuple}
    optional: ClassVar[dict[str, Any]] = {"reduction": str, "hierarchical": bool}


class AllGatherStart(Start):
    """With `repeat` it runs for each micro-batch, though its operands are the same for all.

    With `keep`, each result lasts until the entry function's argument of that number changes.
    """

    name = "dist.all_gather_start"
    single = AllGather()
    optional: ClassVar[dict[str, Any]] = {"source_dim": tuple, "source": tuple, "keep": tuple, "repeat": bool}


class Wait(NativeOp):
    name = "dist.wait"
    arity = None

    def infer(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return operands
