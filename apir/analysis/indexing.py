"""How ops index and treat the rows (dimension 0) of tensors, and what can be proved of the indices."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from apir.dialect.aten import AtenOp
from apir.dialect.signature import Expr, Signature
from apir.ir.graph import Op, Value
from apir.ir.sizes import divides
from apir.ir.traits import Trait

_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)
"""The dtypes that hold any token count or expert id exactly."""
_COPY_ELEMENTS = (
    "aten.clone", "aten.expand", "aten.repeat", "aten.slice", "aten.select", "aten.gather", "aten.index",
    "aten.index_select",
)  # fmt: skip
"""Every element of the result is one of the first operand. Not every view or gather promises that: a view may negate,
reinterpret or overrun its operand."""


def arguments(op: Op) -> dict[str, Any]:
    return op.definition.arguments(op.operands, op.attrs)


def produced_by(value: Value, *names: str) -> Op | None:
    return value.producer if value.producer is not None and value.producer.name in names else None


def is_filled_with(value: Value, number: int) -> bool:
    return (op := produced_by(value, "aten.full")) is not None and op.attrs["fill_value"] == number


def is_arange(value: Value) -> bool:
    """Whether it is `arange(n)`."""
    op = produced_by(value, "aten.arange")
    return op is not None and op.attrs.get("start", 0) == 0 and op.attrs.get("step", 1) == 1


class Rowwise(NamedTuple):
    """The operands and results that share their rows. A result that does not is a reduction over them."""

    operands: list[Value]
    results: list[Value]
    label: Expr


def as_rowwise(op: Op, value: Value) -> Rowwise | None:
    """None unless the op's rule says that it treats each row of `value` by itself."""
    if not isinstance(op.definition, AtenOp) or not value.type.shape:
        return None
    if op.definition.uses_generator(op.operand_types, op.attrs):
        return None
    signature = op.definition.signature(op.operand_types, op.attrs, op.site)
    values = (*op.operands, *op.results)
    row = signature.tensors[values.index(value)][0]
    if len(row.labels) != 1 or row.labels[0] in signature.unsplittable | signature.expanded:
        return None
    rows = rowwise_along(op, signature, row)
    for each, exprs in zip(values, signature.tensors):
        places = [index for index, expr in enumerate(exprs) if row.labels[0] in expr.labels]
        if places != ([0] if each in (*rows.operands, *rows.results) else []):
            return None
    return rows


def rowwise_along(op: Op, signature: Signature, row: Expr) -> Rowwise:
    return Rowwise(
        [each for each, exprs in zip(op.operands, signature.operands) if exprs[:1] == (row,)],
        [each for each, exprs in zip(op.results, signature.results) if exprs[:1] == (row,)],
        row,
    )


def _indexes_rows(op: Op, table: Value, index: Value) -> bool:
    """Whether the index holds row indices, and is no mask."""
    is_first = op.attrs.get("dim", 0) == 0 and op.attrs.get("indices", (True,))[0]
    return bool(is_first and table.type.shape and index.type.shape and index.type.dtype.is_signed)


class RowLookup(NamedTuple):
    source: Value
    at: Value


def as_lookup(op: Op | None) -> RowLookup | None:
    """`source[index]`, whichever op spells it. The index of a `gather` has the shape of its result."""
    if op is None or len(op.operands) != 2 or op.name not in ("aten.index", "aten.index_select", "aten.gather"):
        return None
    source, index = op.operands
    rest = source.type.shape[1:]
    expected = (*(index.type.shape[:1] if op.name == "aten.gather" else index.type.shape), *rest)
    return RowLookup(source, index) if _indexes_rows(op, source, index) and op.result.type.shape == expected else None


class RowWrite(NamedTuple):
    target: Value
    at: Value
    rows: Value
    adds: bool


_SCATTERS = ("aten.scatter", "aten.scatter_add")


def as_write(op: Op) -> RowWrite | None:
    """`target[index] = rows` or `+=`, whichever op spells it. The index of a `scatter` has the shape of the rows."""
    if len(op.operands) != 3 or op.name not in ("aten.index_put", "aten.index_copy", "aten.index_add", *_SCATTERS):
        return None
    target, index, rows = op.operands
    if not _indexes_rows(op, target, index) or op.attrs.get("alpha", 1) != 1 or "reduce" in op.attrs:
        return None
    is_scatter = op.name in _SCATTERS
    expected = (*(index.type.shape[:1] if is_scatter else index.type.shape), *target.type.shape[1:])
    if rows.type.shape != expected or rows.type.dtype != target.type.dtype:
        return None
    if is_scatter and index.type.shape != expected:
        return None
    return RowWrite(target, index, rows, op.name.endswith("_add") or bool(op.attrs.get("accumulate")))


def same_elements(value: Value) -> Value:
    """The earliest value with the same elements in the same order, whatever its shape and dtype."""
    while value.type.dtype in _EXACT:
        if not (op := value.producer_with(Trait.RESHAPE, Trait.CAST) or produced_by(value, "aten.clone")):
            break
        source = op.operands[0]
        may_round = source.type.dtype.is_floating_point and not produced_by(source, "aten.histc")
        if source.type.dtype != value.type.dtype and may_round:
            break
        value = source
    return value


def is_below(value: Value, bound: int) -> bool:
    """Whether every element is sure to be in `range(bound)`."""
    op = value.producer
    if op is None or value.type.dtype not in (torch.int32, torch.int64):
        return False
    if op.name in ("aten.topk", "aten.sort", "aten.max", "aten.min", "aten.argmax", "aten.argmin"):
        if value is op.results[0] and "arg" not in op.name:
            return len(op.operands) == 1 and is_below(op.operands[0], bound)
        dim, source = arguments(op)["dim"], op.operands[0].type
        return bool((source.numel if dim is None or not source.shape else source.shape[dim]) <= bound)
    if op.name == "aten.remainder" and "other" in op.attrs:
        return bool(0 < op.attrs["other"] <= bound)
    if op.name == "aten.clamp" and None not in (low := op.attrs.get("min"), high := op.attrs.get("max")):
        return bool(0 <= low <= high < bound)  # type: ignore[operator]
    if op.name in ("aten.cat", "aten.stack"):
        return all(is_below(operand, bound) for operand in op.operands)
    copies = op.has_trait(Trait.RESHAPE, Trait.TRANSPOSE, Trait.CAST, Trait.RESHARD) or op.name in _COPY_ELEMENTS
    return copies and is_below(op.operands[0], bound)


def counted_ids(ends: Value) -> Value | None:
    """The `ids` for which `ends` is `cumsum(bincount(ids))`, provided that they are all below its length."""
    # Counts are integers, whatever their dtype.
    cast = ends.producer_with(Trait.CAST) if ends.type.dtype in _EXACT else None
    total = produced_by(cast.operands[0] if cast else ends, "aten.cumsum", "apir.group_ends")
    if total is None or len(total.result.type.shape) != 1 or total.result.type.dtype not in _EXACT:
        return None
    counts = same_elements(total.operands[0])
    if (op := counts.producer) is None or counts.type.dtype not in _EXACT or len(counts.type.shape) != 1:
        return None
    size = counts.type.numel
    if op.name == "aten.histc":
        fits = op.attrs.get("min", 0) == 0 and op.attrs.get("max", 0) in (size - 1, size) and size > 1
        return same_elements(op.operands[0]) if fits else None
    if (write := as_write(op)) is not None:
        fits = write.adds and is_filled_with(write.target, 0) and is_filled_with(write.rows, 1)
        return same_elements(_unclamped(write.at, size)) if fits else None
    if op.name == "aten.sum" and (marked := _marked_ids(op)) is not None:
        return same_elements(marked)
    if op.name == "aten.sum" and (match := produced_by(same_elements(op.operands[0]), "aten.eq")):
        shape = op.operands[0].type.shape
        is_over_ids = {dim % len(shape) for dim in op.attrs.get("dim") or ()} == set(range(len(shape) - 1))
        for ids, numbers in (match.operands, match.operands[::-1]) if len(match.operands) == 2 else ():
            is_one_hot = ids.type.shape[-1:] == (1,) and numbers.type.shape[-1:] == (size,) == (numbers.type.numel,)
            if is_over_ids and is_one_hot and is_arange(same_elements(numbers)):
                return same_elements(ids)
    return None


def _unclamped(ids: Value, bound: int) -> Value:
    op = produced_by(ids, "aten.clamp")
    is_idle = op and (op.attrs.get("min"), op.attrs.get("max")) == (0, bound - 1) and is_below(op.operands[0], bound)
    return op.operands[0] if op and is_idle else ids


def _marked_ids(total: Op) -> Value | None:
    """The `ids` of `zeros.scatter(1, ids, 1).sum(0)`, if they come from `topk`, so that no row has one twice."""
    marks = total.operands[0]
    if len(marks.type.shape) != 2 or [dim % 2 for dim in total.attrs.get("dim") or ()] != [0]:
        return None
    while cast := marks.producer_with(Trait.CAST):
        marks = cast.operands[0]
    if (op := produced_by(marks, "aten.scatter")) is None or "reduce" in op.attrs or op.attrs["dim"] % 2 != 1:
        return None
    zeros, ids, *source = op.operands
    is_one = is_filled_with(source[0], 1) if source else op.attrs.get("value") == 1
    top = produced_by(ids, "aten.topk")
    is_distinct = top is not None and ids is top.results[1] and arguments(top)["dim"] % 2 == 1
    return ids if is_one and is_distinct and is_filled_with(zeros, 0) else None


def run_length(index: Value) -> int | None:
    """The k for which each element in row i of the index is `i // k`."""
    if (op := index.producer) is None or index.type.dtype not in (torch.int32, torch.int64):
        return None
    if is_arange(index):
        return 1
    if len(op.operands) != 1 or not (source := op.operands[0]).type.shape or not index.type.shape:
        return None
    before, after, length = source.type.shape, index.type.shape, None
    if op.name == "aten.floor_divide" or (op.name == "aten.div" and op.attrs.get("rounding_mode")):
        length = op.attrs.get("other")
    elif (op.has_trait(Trait.CAST) or op.name in ("aten.clone", "aten.expand")) and len(before) == len(after):
        length = 1 if before[0] == after[0] else None
    elif op.has_trait(Trait.RESHAPE) and before[0] and divides(before[0], after[0]):
        length = after[0] // before[0]
    inner = run_length(source) if type(length) is int and length > 0 else None
    return inner and inner * length  # type: ignore[operator]
