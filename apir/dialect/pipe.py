"""The ops of pipelines."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

from apir.dialect.base import NativeOp, RuledOp
from apir.dialect.placement import Layout, Placement
from apir.dialect.signature import Signature, Spec, parse_signature
from apir.errors import Error
from apir.ir.definition import Attrs, Site, Types
from apir.ir.mesh import Axis
from apir.ir.traits import Trait, trait_set
from apir.ir.types import Partial, TensorType


class Join(RuledOp, NativeOp):
    """The sum of values that lie on different stages, left where they are: it is partial over the stages."""

    name = "pipe.join"
    arity = None
    required: ClassVar[dict[str, Any]] = {"axis": Axis}

    def describe(self, operands: Types, attrs: Attrs, device: str) -> tuple[Signature, Types]:
        self.check_form(operands, attrs)
        if len(set(operands)) != 1:
            raise Error("its operands must have one shape and dtype")
        shapes = [operand.shape for operand in operands]
        signature = parse_signature(Spec(", ".join(["..."] * len(shapes)) + " -> ..."), shapes, shapes[:1])
        return replace(signature, linear=(tuple(range(len(shapes))),)), operands[:1]

    def place(
        self,
        operands: Types,
        attrs: Attrs,
        site: Site,
        wanted: tuple[Layout | None, ...] = (),
        may_stay_partial: tuple[bool, ...] | None = None,
        may_expand: bool = False,
    ) -> Placement:
        placement = super().place(operands, attrs, site, wanted, may_stay_partial)
        total = placement.results[0]
        return replace(placement, results=(total.with_partials(total.partials | {Partial(attrs["axis"])}),))

    def operand_types(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return tuple(t.on(given.stages) for t, given in zip(self.place(operands, attrs, site).operands, operands))


class Share(NativeOp):
    """What one stage contributes to a `pipe.join`. It is zero if only other stages have a gradient."""

    name = "pipe.share"
    required: ClassVar[dict[str, Any]] = {"axis": Axis}
    optional: ClassVar[dict[str, Any]] = {"tangents": tuple}

    def infer(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        if site.coordinates is not None:
            return operands
        return (operands[0].with_partials(operands[0].partials | {Partial(attrs["axis"])}),)


class _Message(NativeOp):
    def has_effect(self, attrs: Attrs) -> bool:
        return True


class Send(_Message):
    """To the matching rank of the stage `to`. It does not wait."""

    name = "pipe.send"
    required: ClassVar[dict[str, Any]] = {"to": int}

    def infer(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return ()


class Receive(_Message):
    """The next value that the stage `source` sends. `tangents` lists the incoming gradients that it comes from.

    With virtual stages, `sent_in` is the sender's, and `order` tells apart the messages of one of its steps.
    """

    name = "pipe.recv"
    traits = trait_set([Trait.FRESH])
    arity = 0
    required: ClassVar[dict[str, Any]] = {"source": int, "type": TensorType}
    optional: ClassVar[dict[str, Any]] = {"tangents": tuple, "sent_in": int, "order": int}

    def infer(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return (attrs["type"],)


class Run(NativeOp):
    """The entry function's whole body once it is cut into stages: each stage follows its row of `schedule`.

    With `loss`, backward can run inside the call, on an assumed gradient for the argument of that number.
    """

    name = "pipe.run"
    arity = None
    required: ClassVar[dict[str, Any]] = {"schedule": tuple, "types": tuple}
    optional: ClassVar[dict[str, Any]] = {"name": str, "loss": int}

    def infer_meta(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        self.check_form(operands, attrs)
        if not all(isinstance(each, TensorType) for each in attrs["types"]):
            raise Error("its attribute 'types' must list the types of its results")
        return attrs["types"]

    def operand_types(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return operands
