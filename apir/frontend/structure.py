"""Taking a call's arguments and results apart, and building them again around other tensors.

Unlike `apir.containers` it opens any object, such as a key-value cache, runs no constructor, and gives a hashable tree
that is part of the call's cache key.
"""

from __future__ import annotations

import enum
import inspect
import io
import logging
import random
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset

from apir.dialect.torch_sizes import SYMBOLIC
from apir.errors import Error
from apir.frontend.torch_internals import CACHED_SIZES, PARAMETER_MARK
from apir.ir.definition import variety

MAX_DEPTH = 100
READ_BY_NAME = (torch.optim.Optimizer, DataLoader, Dataset)
"""These are large, or change at each step, so only the attributes that the model's code mentions are followed."""
_OPAQUE = (
    type, ModuleType, enum.Enum, torch.Size, logging.Logger, logging.Handler, io.IOBase, threading.Thread,
    random.Random, inspect.Signature, *READ_BY_NAME, *SYMBOLIC,
)  # fmt: skip
_Function = TypeVar("_Function", bound=Callable[..., Any])


def per_class(function: _Function) -> _Function:
    """Caches a question about a class. Type checkers do not take classes for hashable, so it keeps the signature."""
    return cast(_Function, lru_cache(maxsize=4096)(function))


class TreeNode(NamedTuple):
    """A container or an object. A leaf's tree is None."""

    kind: type
    keys: tuple[Any, ...]
    """For a dict its keys, and for a sequence its indices."""
    attributes: tuple[str, ...]
    children: tuple[TreeNode | None, ...]
    maxlen: int | None = None
    """That of a deque."""
    key_varieties: Any = None
    """Trees with the keys 1 and True must differ."""


@per_class
def is_opaque(kind: Any) -> bool:
    """Whether capture never looks inside such an object."""
    return issubclass(kind, _OPAQUE) or is_internal(kind)


@per_class
def slots_of(kind: Any) -> dict[str, MemberDescriptorType]:
    classes = [each for each in kind.__mro__ if "__slots__" in vars(each) or each.__name__ == "defaultdict"]
    return {name: slot for each in classes for name, slot in vars(each).items() if type(slot) is MemberDescriptorType}


def attributes_of(value: Any) -> dict[str, Any]:
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name, slot in slots_of(type(value)).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def tensor_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if is_users_attribute(name, type(value))}


@per_class
def is_users_attribute(name: str, kind: Any) -> bool:
    """Whether it was the user who put such a Python attribute on a tensor."""
    is_sharded = issubclass(kind, torch.Tensor) and kind.__module__.startswith("apir.")
    return name != PARAMETER_MARK and name not in CACHED_SIZES and (is_sharded or not is_internal(kind))


@per_class
def is_internal(kind: Any) -> bool:
    return str(kind.__module__).startswith(("torch._", "apir."))


@per_class
def _base_of(kind: Any) -> Any:
    """The built-in class that can make an empty instance, or None if there is none."""
    if is_opaque(kind) or issubclass(kind, torch.nn.Module | torch.Tensor) or kind is object:
        return None
    for base in (OrderedDict, dict, list, tuple, deque, SimpleNamespace):
        if issubclass(kind, base):
            return base
    makers = [vars(each)["__new__"] for each in kind.__mro__[:-1] if "__new__" in vars(each)]
    is_python = all(isinstance(getattr(maker, "__func__", None), FunctionType) for maker in makers)
    return object if is_python and (kind.__dictoffset__ or slots_of(kind)) else None


def flatten(
    value: Any, kept: Container[int] | None = None, containers: list[Any] | None = None
) -> tuple[TreeNode | None, list[Any]]:
    """The tree and its leaves. Objects whose ids are in `kept` are leaves; by default, those that hold no tensor.

    `containers` gets what `containers_along` would give.
    """
    leaves: list[Any] = []
    inner = [] if containers is None else containers
    ancestors: list[int] = []

    def visit(item: Any) -> TreeNode | None:
        base = _base_of(type(item))
        if base is None or id(item) in ancestors or (kept is not None and id(item) in kept):
            leaves.append(item)
            return None
        if len(ancestors) == MAX_DEPTH:
            raise Error(f"the model's arguments or results are nested more than {MAX_DEPTH} deep; flatten them")
        is_dict = issubclass(base, dict)
        items = base.items(item) if is_dict else () if base in (object, SimpleNamespace) else enumerate(item)
        entries, attributes, start = dict(items), attributes_of(item), len(leaves)
        inner.append(item)
        count = len(inner)
        ancestors.append(id(item))
        children = tuple(map(visit, (*entries.values(), *attributes.values())))
        ancestors.pop()
        if kept is None and not any(children) and not any(map(torch.is_tensor, leaves[start:])):
            leaves[start:] = [item]
            del inner[count - 1 :]
            return None
        keys, maxlen = tuple(entries), item.maxlen if base is deque else None
        return TreeNode(type(item), keys, tuple(attributes), children, maxlen, is_dict and variety(keys))

    tree = visit(value)
    # It encloses itself, and would keep the tensors until the next garbage collection.
    visit = None  # type: ignore[assignment]
    return tree, leaves


def unflatten(tree: TreeNode | None, next_leaf: Callable[[], Any]) -> Any:
    """Fresh containers and objects. No constructor runs, since it might compute."""
    if tree is None:
        return next_leaf()
    kind: Any = tree.kind
    base, children = _base_of(kind), [unflatten(child, next_leaf) for child in tree.children]
    items = children[: len(tree.keys)]
    if base is tuple:
        made = kind(items) if hasattr(kind, "n_sequence_fields") else tuple.__new__(kind, items)
    else:
        made = base.__new__(kind)
        if issubclass(base, dict):
            for key, item in zip(tree.keys, items):
                base.__setitem__(made, key, item)
        elif base is deque:
            deque.__init__(made, items, tree.maxlen)
        elif items:
            base.extend(made, items)
    for name, item in zip(tree.attributes, children[len(items) :]):
        set_attribute(made, name, item)
    return made


def set_attribute(owner: Any, name: str, value: Any) -> None:
    if slot := slots_of(type(owner)).get(name):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value


def leaves_along(tree: TreeNode | None, value: Any) -> Iterator[Any]:
    """What another value of the same build has in the places of the tree's leaves."""
    if tree is None:
        yield value
        return
    for child, item in zip(tree.children, _children(tree, value)):
        yield from leaves_along(child, item)


def containers_along(tree: TreeNode | None, value: Any) -> Iterator[Any]:
    """What a value has in the places of the tree's inner nodes."""
    if tree is not None:
        yield value
        for child, item in zip(tree.children, _children(tree, value)):
            yield from containers_along(child, item)


def _children(tree: TreeNode, value: Any) -> list[Any]:
    base, attributes = _base_of(tree.kind), attributes_of(value)
    return [*(base.__getitem__(value, key) for key in tree.keys), *(attributes[name] for name in tree.attributes)]


def leaf_paths(tree: TreeNode | None) -> Iterator[tuple[Any, ...]]:
    if tree is None:
        yield ()
        return
    for key, child in zip((*tree.keys, *tree.attributes), tree.children):
        yield from ((key, *path) for path in leaf_paths(child))
