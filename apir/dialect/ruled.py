"""Ops whose layouts follow from a signature."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from apir.dialect.placement import Layout, Placement, choose
from apir.dialect.signature import Signature
from apir.errors import Error
from apir.ir.definition import Attrs, OpDef, Site, Types, attrs_key
from apir.ir.dims import Dim

LAYOUT = "layout"
"""The attribute that holds the first result's layout, where the operands do not settle it."""


class RuledOp(OpDef):
    def describe(self, operands: Types, attrs: Attrs, device: str) -> tuple[Signature, Types]:
        """The signature and the result types, for whole operands."""
        raise NotImplementedError

    def signature(self, operands: Types, attrs: Attrs, site: Site) -> Signature:
        return self._described(operands, attrs, site)[0]

    def place(
        self,
        operands: Types,
        attrs: Attrs,
        site: Site,
        wanted: tuple[Layout | None, ...] = (),
        may_stay_partial: tuple[bool, ...] | None = None,
        may_expand: bool = False,
    ) -> Placement:
        signature, results = self._described(operands, attrs, site)
        if (layout := attrs.get(LAYOUT)) is not None:
            if not isinstance(layout, tuple) or [isinstance(d, Dim) and d.size for d in layout] != [*results[0].shape]:
                raise Error(f"the layout {layout} does not describe a result of shape {list(results[0].shape)}")
            wanted = (layout,)
        unstaged = tuple(operand.on(None) for operand in operands)
        return choose(signature, unstaged, results, wanted, may_stay_partial, may_expand)

    def infer_meta(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return tuple(result.on(site.stages) for result in self.place(operands, attrs, site).results)

    def operand_types(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return tuple(operand.on(site.stages) for operand in self.place(operands, attrs, site).operands)

    def _described(self, operands: Types, attrs: Attrs, site: Site) -> tuple[Signature, Types]:
        key = attrs_key(without_layout(attrs))
        try:
            hash(key)
        except TypeError:
            raise Error(f"attributes must be immutable, with tuples for lists; got {dict(attrs)}") from None
        return _describe(self, tuple(operand.plain for operand in operands), key, site.device)


def without_layout(attrs: Attrs) -> Attrs:
    return {name: value for name, value in attrs.items() if name != LAYOUT} if LAYOUT in attrs else attrs


@lru_cache(maxsize=2**14)
def _describe(definition: RuledOp, operands: Types, key: tuple[Any, ...], device: str) -> tuple[Signature, Types]:
    return definition.describe(operands, {name: value for name, _, value in key}, device)


def forget_signatures() -> None:
    _describe.cache_clear()
