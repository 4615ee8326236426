"""Noting what each op on sharded tensors was given.

A shard that only one rank holds cannot be compared with anything. So the ranks compare how they came by their shards:
the ops, with their numbers and replicated tensors. That shows a write on one rank only, or with another learning rate.
"""

from __future__ import annotations

import marshal
import zlib
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.dialect.torch_internals import OpOverload, schema_of
from apir.tensor.gathered import written_names
from apir.tensor.sharded import Handler, ShardedTensor, first_sharded, history_of, sample_of
from apir.tensor.shards import BaseShards

aten = torch.ops.aten

running_history = ContextVar("running_history", default=0)
"""That of the running op's results."""
NUMBERS = frozenset({bool, int, float, complex})
_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
_COPYING = {aten.copy_, aten.clone}


def digest(notes: list[Any]) -> int:
    """Equal in all processes. `hash` is not for NaN, and takes -1 for -2. Later versions of marshal show identities."""
    return zlib.crc32(marshal.dumps(notes, 2))


def has_usual_history(op: OpOverload) -> bool:
    """Whether its history is the digest of its name, its operands' histories and its numbers, in order."""
    return op.overloadpacket not in _OVERWRITING | _COPYING


def recording(op: OpOverload, handler: Handler) -> Handler:
    """The handler, after which what it has made or written has its history."""
    if op.is_view:
        return handler
    if op.__name__.startswith(("_foreach_", "_fused_")) and isinstance(schema_of(op).arguments[0].type, torch.ListType):
        return partial(_by_rows, str(op), handler)
    name, overwrites, copies = str(op), op.overloadpacket in _OVERWRITING, op.overloadpacket in _COPYING
    # What a scatter and its kind fill may be blank memory, and so may what a kernel has saved for backward.
    is_backward = "backward" in name
    fills_first = bool(written_names(op)) or any(word in name for word in ("scatter", "index_put", "copy"))

    def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if first_sharded(args, kwargs).world.is_embedded:
            return handler(args, kwargs)
        notes: list[Any] = [name]
        versions: dict[BaseShards, int] = {}
        if isinstance(first := args[0] if args else None, ShardedTensor):
            _note(args[:1], [] if overwrites and first._shards is first._shards.base else notes, versions)
        elif not isinstance(first, Tensor) or not fills_first:
            _note(args[:1], notes, versions)
        rest = [*args[1:], *(x for key, x in kwargs.items() if key != "out" or type(x) is ShardedTensor)]
        _note([x for x in rest if type(x) is not Tensor] if is_backward else rest, notes, versions)
        # One rank alone may keep a copy and put it back, and autograd copies a gradient if a hook holds it.
        is_copy = copies and len(notes) == 2 and type(notes[1]) is int
        token = running_history.set(history := notes[1] if is_copy else digest(notes))
        try:
            results = handler(args, kwargs)
        finally:
            running_history.reset(token)
        for base, version in versions.items():
            if base.version != version:
                base.history = history
        for result in results if isinstance(results, list | tuple) else [results]:
            if type(result) is ShardedTensor and result._shards.base not in versions:
                result._shards.base.history = history
        return results

    return run


def _by_rows(name: str, handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Each row of a foreach op has its own history, since ranks may list their parameters in different orders."""
    if first_sharded(args, kwargs).world.is_embedded:
        return handler(args, kwargs)
    count, given = len(args[0]), (*args, *kwargs.values())
    columns = [each for each in given if isinstance(each, list | tuple) and len(each) == count]
    common: list[Any] = [name]
    _note([each for each in given if all(each is not column for column in columns)], common, {})
    rows = []
    for row in zip(*columns):
        notes, versions = list(common), dict[BaseShards, int]()
        # A step count is read several times faster than its checksum is taken.
        _note([x.item() if type(x) is Tensor and x.is_cpu and not x.ndim else x for x in row], notes, versions)
        rows.append((digest(notes), versions))
    token = running_history.set(hash(tuple(history for history, _ in rows)) % 2**32)
    try:
        results = handler(args, kwargs)
    finally:
        running_history.reset(token)
    for history, versions in rows:
        for base, version in versions.items():
            if base.version != version:
                base.history = history
    for result, (history, versions) in zip(results if isinstance(results, list | tuple) else (), rows):
        if type(result) is ShardedTensor and result._shards.base not in versions:
            result._shards.base.history = history
    return results


def _note(items: Sequence[Any], notes: list[Any], versions: dict[BaseShards, int]) -> None:
    for item in items:
        if type(item) is ShardedTensor:
            base = item._shards.base
            versions[base] = base.version
            history = base.history if type(base) is BaseShards and base.source is None else history_of(base)
            notes.append(history if item._shards is base else (history, item.storage_offset()))
        elif type(item) in NUMBERS:
            notes.append(item)
        elif isinstance(item, Tensor):
            notes.append(sample_of(item))
        elif isinstance(item, list | tuple):
            _note(item, notes, versions)
