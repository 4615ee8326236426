"""What can be proved of index tensors: their range, what they count, and whether they follow a regular pattern."""

from __future__ import annotations

import torch

from apir.analysis.rows import arguments, as_write, is_filled_with, is_range, made_by
from apir.ir.graph import Value
from apir.ir.sizes import divides

_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)
"""They hold any count of tokens or number of an expert."""
_PICK_ITEMS = (
    "aten.view", "aten.clone", "aten.expand", "aten.slice", "aten.select", "aten.t", "aten.transpose", "aten.permute",
    "aten.gather", "aten.index", "aten.index_select", "aten.repeat", "aten._to_copy",
)  # fmt: skip


def same_items(value: Value) -> Value:
    """The first value with these numbers in this order, whatever its shape and dtype."""
    while (op := made_by(value, "aten.view", "aten.clone", "aten._to_copy")) and value.type.dtype in _EXACT:
        source = op.operands[0]
        may_round = source.type.dtype.is_floating_point and not made_by(source, "aten.histc")
        if source.type.dtype != value.type.dtype and (op.name == "aten.view" or may_round):
            break
        value = source
    return value


def is_below(value: Value, bound: int) -> bool:
    """Whether every item is sure to be in `range(bound)`."""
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
    return op.name in _PICK_ITEMS and is_below(op.operands[0], bound)


def counted(ends: Value) -> Value | None:
    """The ids of which `ends[e]` says how many are at most e, if they are all below its length."""
    # Counts are whole numbers, whatever their dtype.
    cast = made_by(ends, "aten._to_copy") if ends.type.dtype in _EXACT else None
    total = made_by(cast.operands[0] if cast else ends, "aten.cumsum")
    if total is None or len(total.result.type.shape) != 1 or total.result.type.dtype not in _EXACT:
        return None
    counts = same_items(total.operands[0])
    if (op := counts.producer) is None or counts.type.dtype not in _EXACT or len(counts.type.shape) != 1:
        return None
    size = counts.type.numel
    if op.name == "aten.histc":
        fits = op.attrs.get("min", 0) == 0 and op.attrs.get("max", 0) in (size - 1, size) and size > 1
        return same_items(op.operands[0]) if fits else None
    if (write := as_write(op)) is not None:
        fits = write.adds and is_filled_with(write.target, 0) and is_filled_with(write.rows, 1)
        return same_items(write.at) if fits else None
    if op.name == "aten.sum" and (match := made_by(same_items(op.operands[0]), "aten.eq")):
        shape = op.operands[0].type.shape
        is_over_ids = {dim % len(shape) for dim in op.attrs.get("dim") or ()} == set(range(len(shape) - 1))
        for ids, numbers in (match.operands, match.operands[::-1]) if len(match.operands) == 2 else ():
            is_one_hot = ids.type.shape[-1:] == (1,) and numbers.type.shape[-1:] == (size,) == (numbers.type.numel,)
            if is_over_ids and is_one_hot and is_range(same_items(numbers)):
                return same_items(ids)
    return None


def run_length(index: Value) -> int | None:
    """The k for which each item in row i of the index is `i // k`."""
    if (op := index.producer) is None or index.type.dtype not in (torch.int32, torch.int64):
        return None
    if is_range(index):
        return 1
    if len(op.operands) != 1 or not (source := op.operands[0]).type.shape or not index.type.shape:
        return None
    before, after, length = source.type.shape, index.type.shape, None
    if op.name == "aten.floor_divide" or (op.name == "aten.div" and op.attrs.get("rounding_mode")):
        length = op.attrs.get("other")
    elif op.name in ("aten.clone", "aten._to_copy", "aten.expand") and len(before) == len(after):
        length = 1 if before[0] == after[0] else None
    elif op.name == "aten.view" and "size" in op.attrs and before[0] and divides(before[0], after[0]):
        length = after[0] // before[0]
    inner = run_length(source) if type(length) is int and length > 0 else None
    return inner and inner * length  # type: ignore[operator]
