"""How ops treat the rows of their tensors, which are along dimension 0."""

from __future__ import annotations

from typing import Any, NamedTuple

from apir.dialect.aten import AtenOp
from apir.dialect.signature import Expr, Signature
from apir.ir.graph import Op, Value


def arguments(op: Op) -> dict[str, Any]:
    return op.definition.arguments(op.operands, op.attrs)


def made_by(value: Value, *names: str) -> Op | None:
    return value.producer if value.producer is not None and value.producer.name in names else None


def is_filled_with(value: Value, number: int) -> bool:
    return (op := made_by(value, "aten.full")) is not None and op.attrs["fill_value"] == number


def is_range(value: Value) -> bool:
    """Whether it is 0, 1, 2 and so on."""
    op = made_by(value, "aten.arange")
    return op is not None and op.attrs.get("start", 0) == 0 and op.attrs.get("step", 1) == 1


class Rows(NamedTuple):
    """The operands and results that share their rows. A result that does not is a reduction over them."""

    operands: list[Value]
    results: list[Value]
    label: Expr


def rows_of(op: Op, value: Value) -> Rows | None:
    """None unless the op's rule says that it treats each row of `value` by itself."""
    if not isinstance(op.definition, AtenOp) or not value.type.shape:
        return None
    if op.definition.uses_generator(op.operand_types, op.attrs):
        return None
    signature = op.definition.signature(op.operand_types, op.attrs, op.site)
    values = (*op.operands, *op.results)
    row = signature.tensors[values.index(value)][0]
    if len(row.labels) != 1 or row.labels[0] in signature.whole | signature.expanded:
        return None
    rows = with_label(op, signature, row)
    for each, exprs in zip(values, signature.tensors):
        places = [index for index, expr in enumerate(exprs) if row.labels[0] in expr.labels]
        if places != ([0] if each in (*rows.operands, *rows.results) else []):
            return None
    return rows


def with_label(op: Op, signature: Signature, row: Expr) -> Rows:
    return Rows(
        [each for each, exprs in zip(op.operands, signature.operands) if exprs[:1] == (row,)],
        [each for each, exprs in zip(op.results, signature.results) if exprs[:1] == (row,)],
        row,
    )


def _is_by_row(op: Op, table: Value, index: Value) -> bool:
    """Whether the index holds numbers of rows, and is no mask."""
    is_first = op.attrs.get("dim", 0) == 0 and op.attrs.get("indices", (True,))[0]
    return bool(is_first and table.type.shape and index.type.shape and index.type.dtype.is_signed)


class Lookup(NamedTuple):
    source: Value
    at: Value


def as_lookup(op: Op | None) -> Lookup | None:
    """`source[index]`, however it is spelt. The index of a `gather` has the shape of its result."""
    if op is None or len(op.operands) != 2 or op.name not in ("aten.index", "aten.index_select", "aten.gather"):
        return None
    source, index = op.operands
    rest = source.type.shape[1:]
    expected = (*(index.type.shape[:1] if op.name == "aten.gather" else index.type.shape), *rest)
    return Lookup(source, index) if _is_by_row(op, source, index) and op.result.type.shape == expected else None


class Write(NamedTuple):
    target: Value
    at: Value
    rows: Value
    adds: bool


_SCATTERS = ("aten.scatter", "aten.scatter_add")


def as_write(op: Op) -> Write | None:
    """`target[index] = rows` or `+=`, however it is spelt. The index of a `scatter` has the shape of the rows."""
    if len(op.operands) != 3 or op.name not in ("aten.index_put", "aten.index_copy", "aten.index_add", *_SCATTERS):
        return None
    target, index, rows = op.operands
    if not _is_by_row(op, target, index) or op.attrs.get("alpha", 1) != 1 or "reduce" in op.attrs:
        return None
    is_scatter = op.name in _SCATTERS
    expected = (*(index.type.shape[:1] if is_scatter else index.type.shape), *target.type.shape[1:])
    if rows.type.shape != expected or rows.type.dtype != target.type.dtype:
        return None
    if is_scatter and index.type.shape != expected:
        return None
    return Write(target, index, rows, op.name.endswith("_add") or bool(op.attrs.get("accumulate")))
