"""Base classes of ops: those that are apir's own, and those whose layouts follow from a sharding rule."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, ClassVar

from apir.dialect.placement import Layout, Placement, choose
from apir.dialect.signature import Signature
from apir.errors import Error
from apir.ir.definition import Attrs, OpDef, Site, Types, attrs_from, attrs_key, register
from apir.ir.dims import Dim


class NativeOp(OpDef):
    """A subclass registers itself under its `name`, and lists its attributes with their types."""

    arity: ClassVar[int | None] = 1
    required: ClassVar[dict[str, Any]] = {}
    optional: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.full_name = cls.name
            register(cls())

    def infer_meta(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        self.check_form(operands, attrs)
        return tuple(result.on(site.stages) for result in self.infer(operands, attrs, site))

    def operand_types(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return tuple(operand.on(site.stages) for operand in operands)

    def infer(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        raise NotImplementedError

    def check_form(self, operands: Types, attrs: Attrs) -> None:
        if self.arity is not None and len(operands) != self.arity:
            raise Error(f"it takes {self.arity} operands, not {len(operands)}")
        if missing := set(self.required) - set(attrs):
            raise Error(f"it needs the attribute {min(missing)!r}")
        for name, value in attrs.items():
            kind = self.required.get(name) or self.optional.get(name)
            if kind is None:
                raise Error(f"it has no attribute {name!r}")
            if not isinstance(value, kind):
                raise Error(f"its attribute {name!r} must be of type {kind.__name__}, not {value!r}")


LAYOUT = "layout"
"""The attribute that holds the first result's layout, where the operands do not settle it."""

Key = tuple[Any, ...]


class RuledOp(OpDef):
    def describe(self, operands: Types, attrs: Attrs, device: str) -> tuple[Signature, Types]:
        """The signature and the result types, for full operands."""
        raise NotImplementedError

    def signature(self, operands: Types, attrs: Attrs, site: Site) -> Signature:
        return _describe(self, replicated_types(operands), _key(without_layout(attrs)), site.device)[0]

    def place(
        self,
        operands: Types,
        attrs: Attrs,
        site: Site,
        wanted: tuple[Layout | None, ...] = (),
        may_stay_partial: tuple[bool, ...] | None = None,
        may_expand: bool = False,
    ) -> Placement:
        return _place(self, tuple(operands), _key(attrs), site.device, wanted, may_stay_partial, may_expand)

    def infer_meta(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return _types(self, tuple(operands), _key(attrs), site)[1]

    def operand_types(self, operands: Types, attrs: Attrs, site: Site) -> Types:
        return _types(self, tuple(operands), _key(attrs), site)[0]


def without_layout(attrs: Attrs) -> Attrs:
    return {name: value for name, value in attrs.items() if name != LAYOUT} if LAYOUT in attrs else attrs


def _key(attrs: Attrs) -> Key:
    key = attrs_key(attrs)
    try:
        hash(key)
    except TypeError:
        raise Error(f"attributes must be immutable, with tuples for lists; got {dict(attrs)}") from None
    return key


def replicated_types(operands: Types) -> Types:
    return tuple(operand.replicated for operand in operands)


# Repeated layers ask the same questions, and so does the verifier after each pass.
@lru_cache(maxsize=2**14)
def _types(definition: RuledOp, operands: Types, key: Key, site: Site) -> tuple[Types, Types]:
    """What the operands must be, and what the results are."""
    placement, stages = definition.place(operands, attrs_from(key), site), site.stages
    return tuple(each.on(stages) for each in placement.operands), tuple(each.on(stages) for each in placement.results)


@lru_cache(maxsize=2**14)
def _place(
    definition: RuledOp,
    operands: Types,
    key: Key,
    device: str,
    wanted: tuple[Layout | None, ...],
    may_stay_partial: tuple[bool, ...] | None,
    may_expand: bool,
) -> Placement:
    attrs = attrs_from(key)
    signature, results = _describe(definition, replicated_types(operands), attrs_key(without_layout(attrs)), device)
    if (layout := attrs.get(LAYOUT)) is not None:
        if not isinstance(layout, tuple) or [isinstance(d, Dim) and d.size for d in layout] != [*results[0].shape]:
            raise Error(f"the layout {layout} does not describe a result of shape {list(results[0].shape)}")
        wanted = (layout,)
    unstaged = tuple(operand.on(None) for operand in operands)
    return choose(signature, unstaged, results, wanted, may_stay_partial, may_expand)


@lru_cache(maxsize=2**14)
def _describe(definition: RuledOp, operands: Types, key: Key, device: str) -> tuple[Signature, Types]:
    return definition.describe(operands, attrs_from(key), device)


def forget_signatures() -> None:
    for cached in (_types, _place, _describe):
        cached.cache_clear()
