"""The base of ops that are apir's own."""

from __future__ import annotations

from typing import Any, ClassVar

from apir.errors import Error
from apir.ir.definition import Attrs, OpDef, Site, Types, register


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
