"""The Python text of one fused kernel. It names no layer and no source line, so that equal rows of ops share it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from apir.codegen.expressions import Code, Expressions
from apir.dialect.aten import AtenOp
from apir.dialect.local import kernel, strides_needed
from apir.ir.graph import Op, Value

_NO_SIZES = (type(None), bool, float, complex, str, torch.dtype, torch.memory_format)


class KernelSource:
    """With `is_dynamic` the text is the same for all sizes, and takes those in attributes as arguments."""

    def __init__(self, ops: Sequence[Op], results: Sequence[Value], is_dynamic: bool) -> None:
        made = [result for op in ops for result in op.results]
        self.operands = list(dict.fromkeys(each for op in ops for each in op.operands if each.producer not in ops))
        self.sizes: list[int] = []
        self._names = {value: Code(f"v{number}") for number, value in enumerate([*self.operands, *made])}
        self._is_dynamic, self._literal = is_dynamic, Expressions().literal
        body = [self._line(op) for op in ops]
        parameters = ["device", *map(self._names.get, self.operands), *(f"n{i}" for i in range(len(self.sizes)))]
        lines = [
            f"def kernel({', '.join(map(str, parameters))}):",
            f"# {', '.join(map(self._describe, self.operands))} -> {', '.join(map(self._describe, results))}",
            *body,
            f"return {self._literal([self._names[result] for result in results])}",
        ]
        self.text = "\n    ".join(lines)

    def _describe(self, value: Value) -> str:
        return f"{value.type.dtype} in {len(value.type.shape)} dimensions" if self._is_dynamic else str(value.type)

    def _line(self, op: Op) -> str:
        definition = op.definition
        assert isinstance(definition, AtenOp)
        form = "{}" if strides_needed(definition) == "any" else "{}.contiguous()"
        operands = [Code(form.format(self._names[operand])) for operand in op.operands]
        attrs = {name: value if name.startswith("dim") else self._lifted(value) for name, value in op.attrs.items()}
        positional, named = definition.schema.call_arguments(operands, attrs, Code("device"))
        arguments = [*map(self._literal, positional), *(f"{name}={self._literal(x)}" for name, x in named.items())]
        returned = definition.returned(op.operand_types, op.attrs, op.site.device)
        names = (self._names[result] for result in op.results)
        targets = ", ".join("_" if item is None else next(names) for item in returned.items)
        is_tanh = op.name == "aten.tanh" and op.operand_types[0].dtype == torch.float32 and op.site.device == "cpu"
        call = f"{'tanh' if is_tanh else f'torch.ops.{kernel(definition)}'}({', '.join(arguments)})"
        return f"[{targets}] = {call}" if returned.is_sequence else f"{targets} = {call}"

    def _lifted(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._lifted, value))
        if not self._is_dynamic or isinstance(value, _NO_SIZES):
            return value
        self.sizes.append(value)
        return Code(f"n{len(self.sizes) - 1}")
