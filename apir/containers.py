"""Walking nested containers.

PyTorch's pytree serves for an op's arguments and results, and is imported from here. It opens only the exact types
that are registered with it, so it would miss the tensors in a dataclass, a `BatchEncoding` or a subclass of `dict`,
and it would drop a state dict's metadata. The functions below are for such data of the user's.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from apir.errors import Error

__all__ = ["tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

MAX_NESTING = 100
IsLeaf = Callable[[Any], bool]


class StructureMismatch(Error):
    """Trees that should have the same containers and keys do not."""


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Error(f"containers are nested more than {MAX_NESTING} deep, or one holds itself")


def zip_leaves(function: Callable[[list[Any]], Any], trees: Sequence[Any], is_leaf: IsLeaf, depth: int = 0) -> Any:
    """A tree like the first, with `function` of the trees' leaves in each place."""
    first = trees[0]
    if (children := _children(first, is_leaf, depth)) is None:
        return function(list(trees))
    tables = [children]
    for tree in trees[1:]:
        if (table := _children(tree, is_leaf, depth)) is None or table.keys() != children.keys():
            raise StructureMismatch(
                f"one {type(first).__name__} has the entries {list(children)[:8]}, and another has others"
            )
        tables.append(table)
    mapped = {key: zip_leaves(function, [table[key] for table in tables], is_leaf, depth + 1) for key in children}
    return _rebuilt(first, children, mapped)


def leaves_in(tree: Any, is_leaf: IsLeaf, depth: int = 0) -> list[Any]:
    if (children := _children(tree, is_leaf, depth)) is None:
        return [tree]
    return [leaf for child in children.values() for leaf in leaves_in(child, is_leaf, depth + 1)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Other leaves pass through. Containers keep their types and their attributes."""
    return zip_leaves(lambda one: function(one[0]) if isinstance(one[0], Tensor) else one[0], [tree], _is_read_only)


def tensors_in(tree: Any) -> list[Tensor]:
    """In the order in which `map_tensors` visits them."""
    return [leaf for leaf in leaves_in(tree, _is_read_only) if isinstance(leaf, Tensor)]


def _is_read_only(value: Any) -> bool:
    return isinstance(value, Mapping) and not isinstance(value, MutableMapping)


def _children(tree: Any, is_leaf: IsLeaf, depth: int) -> dict[Any, Any] | None:
    """By key, index or field. None for a leaf."""
    if isinstance(tree, Tensor) or is_leaf(tree):
        return None
    check_depth(depth)
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return dict(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _rebuilt(like: Any, old: dict[Any, Any], new: dict[Any, Any]) -> Any:
    changed = {key: value for key, value in new.items() if value is not old[key]}
    if isinstance(like, list | tuple):
        if not changed:
            return like
        return type(like)(*new.values()) if hasattr(like, "_fields") else type(like)(new.values())
    if _is_read_only(like):
        return new
    copied, assign = copy.copy(like), type(like).__setitem__ if isinstance(like, MutableMapping) else object.__setattr__
    for key, value in changed.items():
        assign(copied, key, value)
    return copied
