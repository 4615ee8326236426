"""Tensors that only know where their values are, so that a library's code can convert weights without reading any.

A `LazyTensor` is a patchwork of boxes of its sources: tensors in files, or on other ranks. Slicing, transposing,
stacking and concatenating only rearrange the patchwork, so that any box of the result can be read alone:

    gate_up = cat([stack([w1_0, w1_1]), stack([w3_0, w3_1])], 1)      four pieces; gate_up[1] reads w1_1 and w3_1

Any other op makes a new source, which is computed in full when a part of it is read.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.containers import map_tensors, tensors_in
from apir.dialect.torch_internals import schema_of
from apir.errors import Error
from apir.storage.boxes import Box, overlap
from apir.tensor.torch_internals import NO_TORCH_FUNCTION, make_wrapper

aten = torch.ops.aten
_META = torch.device("meta")
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_kept: ContextVar[dict[Source, Tensor] | None] = ContextVar("last_computed", default=None)


class NotLazy(Error):
    """The code writes in place, or makes tensors on the lazy tensors' device, where they have no values."""


class Source(ABC):
    @abstractmethod
    def read(self, boxes: list[Box]) -> None:
        """Fill each box with the values at its offsets."""

    def leaves(self) -> list[Source]:
        """The sources that are not computed, from which its values come."""
        return [self]


class _Piece(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    source: Source
    origin: tuple[int, ...]
    """Where it starts in the source."""
    dims: tuple[int | None, ...]
    """For each dimension, the source's. None only where the size is 1."""

    def in_source(self, part: Box) -> Box:
        """`part` counts from the piece's offsets."""
        origin, sizes, strides = list(self.origin), [1] * len(self.origin), [1] * len(self.origin)
        for dim, start, size, stride in zip(self.dims, part.offsets, part.values.shape, part.values.stride()):
            if dim is not None:
                origin[dim], sizes[dim], strides[dim] = origin[dim] + start, size, stride
        return Box(tuple(origin), part.values.as_strided(sizes, strides))


class LazyTensor(Tensor):
    """It is on the meta device, and moving it elsewhere reads it."""

    pieces: list[_Piece]
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(op, args, kwargs or {})

    def read(self, boxes: list[Box]) -> None:
        by_source: dict[Source, list[Box]] = {}
        for piece in self.pieces:
            for part in filter(None, (overlap(box, piece.offsets, piece.sizes) for box in boxes)):
                by_source.setdefault(piece.source, []).append(piece.in_source(part))
        for source, parts in by_source.items():
            source.read(parts)

    def full(self) -> Tensor:
        source = self.pieces[0].source if self.pieces else None
        if isinstance(source, _Computed) and self.pieces == _whole(source, source.shape) and self.dtype == source.dtype:
            return source.compute().contiguous()
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read([Box((0,) * self.dim(), values)])
        return values

    def leaves(self) -> list[Source]:
        return list(dict.fromkeys(leaf for piece in self.pieces for leaf in piece.source.leaves()))

    def tolist(self) -> Any:
        return self.full().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyTensor({self.dtype}, {list(self.shape)})"


def lazy(source: Source, shape: Sequence[int], dtype: torch.dtype) -> LazyTensor:
    return _made(_whole(source, shape), shape, dtype)


def as_lazy(tensor: Tensor) -> LazyTensor:
    return tensor if isinstance(tensor, LazyTensor) else computed(tensor.detach, (), tensor)


def computed(function: Callable[..., Tensor], args: Sequence[Any], like: Tensor) -> LazyTensor:
    """What the function will return, when the lazy tensors among its arguments have been read."""
    return lazy(_Computed(function, args, like), like.shape, like.dtype)


def blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)


@contextlib.contextmanager
def keeping_last_computed() -> Iterator[None]:
    """So that reading a computed tensor block by block computes it once."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


class _Computed(Source):
    def __init__(self, function: Callable[..., Tensor], args: Sequence[Any], like: Tensor) -> None:
        self._function, self._args, self.shape, self.dtype = function, args, like.shape, like.dtype

    def compute(self) -> Tensor:
        token = _kept.set(None)
        try:
            return self._function(*_read_in_full(self._args))
        finally:
            _kept.reset(token)

    def read(self, boxes: list[Box]) -> None:
        kept = {} if (kept := _kept.get()) is None else kept
        if self not in kept:
            kept.clear()
            kept[self] = self.compute()
        for offsets, target in boxes:
            target.copy_(kept[self][tuple(slice(start, start + size) for start, size in zip(offsets, target.shape))])

    def leaves(self) -> list[Source]:
        return [leaf for each in tensors_in(self._args) if isinstance(each, LazyTensor) for leaf in each.leaves()]


def _whole(source: Source, shape: Sequence[int]) -> list[_Piece]:
    zeros = (0,) * len(shape)
    return [_Piece(zeros, tuple(shape), source, zeros, tuple(range(len(shape))))]


def _made(pieces: list[_Piece], shape: Sequence[int], dtype: torch.dtype) -> LazyTensor:
    tensor = make_wrapper(LazyTensor, shape, dtype, _META)
    tensor.pieces = pieces
    return tensor


def _read_in_full(value: Any) -> Any:
    return map_tensors(lambda each: each.full() if isinstance(each, LazyTensor) else each, value)


def _dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if any(each.is_meta and not isinstance(each, LazyTensor) for each in tensors_in((args, kwargs))):
        raise NotLazy(f"{op} mixes weights with a tensor on the meta device")
    writes = schema_of(op).is_mutable
    if writes and isinstance(kwargs.get("out", args[0]), LazyTensor):
        raise NotLazy(f"{op} writes to weights that are only being converted")
    if writes or kwargs.get("device") not in (None, _META):
        return op(*_read_in_full(args), **_read_in_full(kwargs))
    try:
        result = op(*map_tensors(blank, args), **map_tensors(blank, kwargs))
    except RuntimeError:
        if _NEEDS_VALUES.isdisjoint(op.tags):
            raise
        return op(*_read_in_full(args), **_read_in_full(kwargs))
    outputs = []
    for index, like in enumerate(tensors_in(result)):
        if (pieces := _rearranged(op, args, kwargs, like)) is None:
            outputs.append(computed(partial(_output_of, op, index), (args, kwargs), like))
        else:
            outputs.append(_made(pieces, like.shape, like.dtype))
    rest = iter(outputs)
    return map_tensors(lambda _: next(rest), result)


def _output_of(op: Any, index: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    on_cpu = {"device": torch.device("cpu")} if "device" in kwargs else {}
    return tensors_in(op(*args, **kwargs | on_cpu))[index]


def _rearranged(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> list[_Piece] | None:
    """None if the op does more than move values."""
    if not result.numel():
        return []
    if op in (aten.cat.default, aten.stack.default):
        dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % result.dim()
        return _joined([as_lazy(each) for each in args[0] if each.numel()], dim, op is aten.stack.default)
    if not isinstance(tensor := args[0], LazyTensor):
        return None
    is_widened = tensor.is_floating_point() and result.dtype in (torch.float32, torch.float64)
    if op is aten.clone.default or (op is aten._to_copy.default and is_widened and result.itemsize >= tensor.itemsize):
        return tensor.pieces
    if op.is_view and result.dtype == tensor.dtype and not (result.is_conj() or result.is_neg()):
        return _viewed(tensor, result)
    return None


def _joined(tensors: list[LazyTensor], dim: int, is_new_dim: bool) -> list[_Piece]:
    pieces, start = [], 0
    for tensor in tensors:
        for piece in tensor.pieces:
            offsets, sizes, dims = list(piece.offsets), list(piece.sizes), list(piece.dims)
            if is_new_dim:
                offsets[dim:dim], sizes[dim:dim], dims[dim:dim] = [0], [1], [None]
            offsets[dim] += start
            pieces.append(_Piece(tuple(offsets), tuple(sizes), piece.source, piece.origin, tuple(dims)))
        start += 1 if is_new_dim else tensor.shape[dim]
    return pieces


def _viewed(tensor: LazyTensor, view: Tensor) -> list[_Piece] | None:
    """The view's strides and offset tell whether it is a box of the tensor, with its dimensions in some order."""
    by_stride = {stride: dim for dim, stride in enumerate(tensor.stride()) if tensor.shape[dim] > 1}
    starts = [int(view.storage_offset()) // stride % size for size, stride in zip(tensor.shape, tensor.stride())]
    lengths, kept = [1] * tensor.dim(), list[int | None]()
    for size, stride in zip(view.shape, view.stride()):
        dim = by_stride.pop(stride, None) if size > 1 else None
        if size > 1 and (dim is None or starts[dim] + size > tensor.shape[dim]):
            return None
        if dim is not None:
            lengths[dim] = size
        kept.append(dim)
    pieces = []
    for piece in tensor.pieces:
        firsts = list(map(max, starts, piece.offsets))
        ends = [min(a + b, c + d) for a, b, c, d in zip(starts, lengths, piece.offsets, piece.sizes)]
        if all(first < end for first, end in zip(firsts, ends)):
            origin = list(piece.origin)
            for theirs, first, offset in zip(piece.dims, firsts, piece.offsets):
                if theirs is not None:
                    origin[theirs] += first - offset
            offsets = tuple(0 if dim is None else firsts[dim] - starts[dim] for dim in kept)
            sizes = tuple(1 if dim is None else ends[dim] - firsts[dim] for dim in kept)
            dims = tuple(None if dim is None else piece.dims[dim] for dim in kept)
            pieces.append(_Piece(offsets, sizes, piece.source, tuple(origin), dims))
    return pieces
