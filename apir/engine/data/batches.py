"""Batches as trees of tensors: stacking rows, joining batches, and telling whether two ranks hold the same."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import default_collate

from apir.comm import checksums
from apir.errors import Error
from apir.tensor import ShardedTensor
from apir.tensor.convert import MAX_NESTING, map_tensors

ATOMS = (type(None), bool, int, float, str, bytes)


class Unlike(Error):
    """Rows or batches differ in more than their number."""


def zip_leaves(function: Callable[[list[Any]], Any], trees: Sequence[Any], depth: int = 0) -> Any:
    """A tree like the first, with `function` of each place's leaves. A list of strings is one leaf: it is a column."""
    first = trees[0]
    if depth > MAX_NESTING:
        raise Error(f"a batch is nested more than {MAX_NESTING} deep, or holds itself")
    if (children := _children(first)) is None:
        return function(list(trees))
    tables = [_children(tree) for tree in trees]
    if any(table is None or table.keys() != children.keys() for table in tables):
        raise Unlike(f"one {type(first).__name__} has the entries {list(children)[:8]}, and another has others")
    made = {key: zip_leaves(function, [table[key] for table in tables if table], depth + 1) for key in children}
    if isinstance(first, list | tuple):
        return type(first)(*made.values()) if hasattr(first, "_fields") else type(first)(made.values())
    if isinstance(first, Mapping) and not isinstance(first, MutableMapping):
        return made
    copied = copy.copy(first)
    for key, value in made.items():
        (type(first).__setitem__ if isinstance(first, MutableMapping) else object.__setattr__)(copied, key, value)
    return copied


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return None if is_column(tree) else dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str | bytes) for item in value)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    zip_leaves(lambda found: leaves.extend(found) or found[0], [tree])  # type: ignore[func-returns-value]
    return leaves


def stack_rows(rows: Sequence[Any]) -> Any:
    """As PyTorch's default, but an entry may be None in every row."""

    def stack(values: list[Any]) -> Any:
        try:
            return None if all(value is None for value in values) else default_collate(values)
        except (RuntimeError, TypeError) as error:
            raise Unlike(str(error)) from None

    try:
        return zip_leaves(stack, rows)
    except Unlike as error:
        raise Error(f"the rows cannot be stacked into a batch: {error}. Give a collate_fn that pads them") from None


def join_batches(batches: Sequence[Any]) -> Any:
    """End to end. Raises `Unlike` unless they differ only in their rows."""
    counts = [rows_in(batch) for batch in batches]

    def join(values: list[Any]) -> Any:
        if all(map(is_column, values)):
            return [item for value in values for item in value]
        if not all(isinstance(value, Tensor) for value in values):
            if all(isinstance(value, ATOMS) and value == values[0] for value in values):
                return values[0]
            raise Unlike(f"they hold different values of type {type(values[0]).__name__}")
        if len(kinds := {(value.dtype, value.shape[1:]) for value in values}) > 1:
            raise Unlike(f"their rows are {' and '.join(sorted(f'{dtype}{list(shape)}' for dtype, shape in kinds))}")
        if all(value.shape[:1] == (count,) for value, count in zip(values, counts)):
            return torch.cat(values)
        if all(torch.equal(value, values[0]) for value in values):
            return values[0]
        raise Unlike(f"they hold different tensors of shape {list(values[0].shape)}, which are not rows")

    return batches[0] if len(batches) == 1 else zip_leaves(join, batches)


def rows_in(batch: Any) -> int:
    """The length of the first tensor that has one."""
    sized = (leaf for leaf in leaves_of(batch) if is_column(leaf) or (isinstance(leaf, Tensor) and leaf.dim()))
    return len(next(sized, [None]))


def dimensions_of(tree: Any) -> int:
    """Of the first tensor: a batch has one more than a row."""
    return next((leaf.dim() for leaf in leaves_of(tree) if isinstance(leaf, Tensor)), 0)


def moved(batch: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), batch)


def checksum(tree: Any) -> int:
    """Of the tensors, arrays, images, numbers and strings, and of the tensors and arrays that other objects hold."""
    total = 0
    for leaf in leaves_of(tree):
        if isinstance(leaf, Tensor):
            data = b"" if isinstance(leaf, ShardedTensor) else checksums.checksum([leaf]).to_bytes(4)
        elif isinstance(leaf, ATOMS) or is_column(leaf):
            data = ascii(leaf).encode()
        elif hasattr(type(leaf), "__array_interface__"):
            data = b"" if (array := numpy.asarray(leaf)).dtype.hasobject else array.tobytes()
        else:
            held = [each for each in getattr(leaf, "__dict__", {}).values() if isinstance(each, Tensor | numpy.ndarray)]
            data = checksum(held).to_bytes(4)
        total = zlib.crc32(data, total)
    return total
