"""Nested state as a tree for JSON, whose leaves name stored tensors and values.

    {"lr": [0.1], "sums": {"a": tensor}}
    ["dict", [["lr", ["value", "x.lr"]], ["sums", ["dict", [["a", ["tensor", "x.sums.a"]]]]]]]

Containers are opened where `torch.distributed.checkpoint` opens them, so that it finds each leaf under the same key.
Leaves are read back without running any code that they name.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import io
import pathlib
import pickle
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, Protocol

import numpy
import torch
from torch import Tensor

from apir.containers import check_depth
from apir.errors import Error

Node = list[Any]
KeyPath = tuple[str | int, ...]

MAX_OPENED = 256
"""A longer list or dict of simple values is stored as one leaf, since each leaf has a cost of its own."""

SIMPLE = frozenset((bool, int, float, str, type(None)))
_FACTORIES = {each.__name__: each for each in (int, float, list, set, dict)}
_MAPPINGS = ("dict", "OrderedDict", "defaultdict")
_ALLOWING = threading.Lock()


class Leaves(Protocol):
    def tensor(self, key: str, like: Any = None) -> Tensor: ...

    def value(self, key: str) -> Any: ...


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple | deque) else []


def holds(value: Any, wanted: Callable[[Any], bool], depth: int = 0) -> bool:
    """Whether the value, or anything inside it but a number or a string, is wanted."""
    check_depth(depth)
    inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple | deque) else ()
    return wanted(value) or any(holds(each, wanted, depth + 1) for each in inside if type(each) not in SIMPLE)


def flatten(value: Any, path: KeyPath, name_leaf: Callable[[KeyPath, Any], str]) -> Node:
    check_depth(len(path))
    if not _is_opened(value):
        return ["tensor" if is_dense(value) else "value", name_leaf(path, value)]
    if not isinstance(value, Mapping):
        items = [flatten(child, (*path, index), name_leaf) for index, child in enumerate(value)]
        return ["deque", items, value.maxlen] if isinstance(value, deque) else [type(value).__name__, items]
    pairs = [[key, flatten(child, (*path, str(key)), name_leaf)] for key, child in value.items()]
    if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
        return ["defaultdict", pairs, getattr(value.default_factory, "__name__")]  # noqa: B009
    return ["OrderedDict" if isinstance(value, OrderedDict) else "dict", pairs]


def _is_opened(value: Any) -> bool:
    if not isinstance(value, Mapping):
        if type(value) not in (list, tuple, deque):
            return False
        is_usual = len(value) <= MAX_OPENED and holds(value, lambda each: isinstance(each, Mapping))
    elif not all(type(key) in (str, int) for key in value):
        return False
    elif isinstance(value, defaultdict):
        return value.default_factory in _FACTORIES.values()
    else:
        # Numbers as keys would be strings without apir, so such a table stays one leaf if it can.
        is_named = type(value) in (dict, OrderedDict) and all(type(key) is str for key in value)
        is_usual = is_named and 0 < len(value) <= MAX_OPENED
    # `torch.load` refuses the last two.
    return is_usual or holds(value, lambda each: isinstance(each, Tensor | defaultdict | deque))


def branches(node: Node) -> dict[Any, Node]:
    if node[0] in ("tensor", "value"):
        return {}
    return dict(node[1] if node[0] in _MAPPINGS else enumerate(node[1]))


def tensor_keys(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    if node[0] == "tensor":
        yield path, node[1]
    for key, branch in branches(node).items():
        yield from tensor_keys(branch, (*path, key))


def tensors_by_path(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    if is_dense(value):
        yield path, value
    for key, child in children(value) if _is_opened(value) else ():
        yield from tensors_by_path(child, (*path, key))


def rebuild(node: Node, leaves: Leaves, like: Any = None) -> Any:
    """`like` is the state that it replaces. A tensor takes the layout and the device of the one in its place."""
    kind = node[0]
    if kind in ("tensor", "value"):
        return leaves.tensor(node[1], like) if kind == "tensor" else leaves.value(node[1])
    others = dict(children(like))
    items = {key: rebuild(branch, leaves, others.get(key)) for key, branch in branches(node).items()}
    match kind:
        case "dict":
            return items
        case "OrderedDict":
            return OrderedDict(items)
        case "defaultdict":
            return defaultdict(_FACTORIES[node[2]], items)
        case "deque":
            return deque(items.values(), node[2])
    return (tuple if kind == "tuple" else list)(items.values())


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def serialize(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def deserialize(data: bytes) -> Any:
    with _ALLOWING:
        # The list of allowed classes is the whole process's, so it is left alone where that will do.
        with contextlib.suppress(pickle.UnpicklingError):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        # The context takes its classes off the list afterwards, so those that the user put there are left out.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([each for each in _data_classes() if each not in allowed]):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def serialize_checked(value: Any, name: str) -> bytes:
    """A value that would not load is refused now, while the job can still do something about it."""
    try:
        data = serialize(value)
        if holds(value, _may_be_refused):
            deserialize(data)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{name}, a {type(value).__name__}, cannot be stored as data. Use tensors, arrays, numbers, strings, "
            "lists and dicts, or allow its classes with torch.serialization.add_safe_globals, for loading too"
        ) from error
    return data


def _may_be_refused(value: Any) -> bool:
    if type(value) is dict:
        return not SIMPLE.issuperset(map(type, value))
    return type(value) not in SIMPLE and type(value) not in (list, tuple)


@cache
def _data_classes() -> list[Any]:
    array: Any = numpy.zeros(1)
    return [
        *(array.__reduce__()[0], array[0].__reduce__()[0], numpy.ndarray, numpy.dtype),
        *{type(numpy.dtype(code)) for code in numpy.typecodes["All"] if code != "O"},
        *(bytes, frozenset, range, slice, argparse.Namespace, types.SimpleNamespace, type(pathlib.Path())),
        *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    ]
