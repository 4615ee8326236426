"""`F.embedding_bag` as a lookup and a reduction, which can be split, and lookups whose gradients are sparse.

A program has no sparse tensor. It adds an argument of zeros to the rows that it looks up, and so returns their
gradient, and it returns the indices as one more output. `runtime/sparse.py` makes the table's gradient of the two.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from apir.dialect.rules.helpers import widened
from apir.dialect.torch_internals import assert_all
from apir.dialect.torch_sizes import from_torch
from apir.frontend.torch_internals import untraced
from apir.frontend.tracing.annotate import ACTIVE
from apir.frontend.tracing.recorder import Recorder
from apir.frontend.user_code import Unwatched
from apir.ir.interface import Role
from apir.ir.sizes import hint

_EMBEDDING = inspect.signature(F.embedding)


def embedding(*args: Any, **kwargs: Any) -> Tensor:
    given = _EMBEDDING.bind(*args, **kwargs).arguments
    table, indices = given["weight"], given["input"]
    if not _has_sparse_gradient(table, given) or given.get("scale_grad_by_freq"):
        return F.embedding(*args, **kwargs)
    recorder, _ = ACTIVE.get() or (None, None)
    assert recorder is not None
    fake_arg = recorder.fake_args.by_fake.get(id(table))
    if fake_arg is None or not fake_arg.names or recorder.scope.outer is not None:
        raise recorder.graph_break("it takes a sparse gradient for a computed table, or inside control flow")
    rows = F.embedding(**given | {"weight": table.detach()})
    padding = -1 if given.get("padding_idx") is None else given["padding_idx"] % len(table)
    zeros, kept = _new_argument(recorder, rows), indices.clone()
    recorder.node_of(zeros).meta["lookup"] = recorder.node_of(kept), {"table": fake_arg.names[0], "padding": padding}
    return rows + zeros


def _has_sparse_gradient(table: Tensor, options: dict[str, Any]) -> bool:
    return bool(options.get("sparse")) and table.requires_grad and torch.is_grad_enabled()


def _new_argument(recorder: Recorder, like: Tensor) -> Tensor:
    with Unwatched():
        with untraced():
            real = torch.zeros((), dtype=like.dtype, device="cpu").expand([*map(hint, from_torch(like.shape))])
            real.requires_grad_()
        name = f"sparse_rows{len(recorder.fake_args.by_fake)}"
        return recorder.fake_args.make(real, Role.CONSTANT, [name], (like.shape, like.stride())).fake


def embedding_bag(indices: Tensor, table: Tensor, **options: Any) -> Tensor:
    """On one rank, and for arguments that it refuses, PyTorch's own kernel stays."""
    _, mesh = ACTIVE.get() or (None, None)
    is_needed = _has_sparse_gradient(table, options) or (mesh is not None and mesh.size > 1)
    if not is_needed or not _is_usual(indices, table, options):
        return F.embedding_bag(indices, table, **options)
    mode, weights, padding = options["mode"], options["per_sample_weights"], options["padding_idx"]
    lookup = {name: options[name] for name in ("padding_idx", "max_norm", "norm_type", "sparse")}
    rows = widened(embedding(indices, table, **lookup))
    counts = torch.ones_like(indices, dtype=torch.bool) if padding is None else indices != padding % len(table)
    bags = _Rows() if indices.ndim == 2 else _Runs(indices, options["offsets"], options["include_last_offset"])
    counts = bags.within(counts)[..., None]
    if mode == "max":
        return _largest(rows, counts, bags).to(table.dtype)
    if weights is not None:
        rows = rows * weights[..., None]
    total = bags.sum(rows * counts if padding is not None or options["include_last_offset"] else rows)
    return (total / bags.sum(counts.to(total.dtype)).clamp(min=1) if mode == "mean" else total).to(table.dtype)


def _is_usual(indices: Tensor, table: Tensor, options: dict[str, Any]) -> bool:
    mode, offsets, weights = options["mode"], options["offsets"], options["per_sample_weights"]
    if offsets is None:
        has_bags = indices.ndim == 2
    else:
        has_bags = indices.ndim == offsets.ndim == 1 and offsets.shape[0] > int(options["include_last_offset"])
        has_bags &= offsets.dtype in (torch.int32, torch.int64)
    is_weighted_well = weights is None or (mode, weights.shape, weights.dtype) == ("sum", indices.shape, table.dtype)
    is_known = mode in ("sum", "mean") or (mode == "max" and not options["sparse"])
    is_plain = table.is_floating_point() and not options["scale_grad_by_freq"]
    return bool(has_bags and is_weighted_well and is_known and is_plain and indices.numel() > 0)


def _largest(rows: Tensor, counts: Tensor, bags: _Rows | _Runs) -> Tensor:
    """Of equal values the first gets the gradient, and an empty bag gives zeros."""
    values = rows.detach().masked_fill(~counts, -torch.inf)
    length = rows.shape[-2]
    places = torch.arange(length, device=rows.device)[:, None]
    is_largest = counts & ~(values < bags.spread(bags.max(values)))
    first = -bags.max(torch.where(is_largest, -places, -length))
    return bags.pick(rows, first.clamp(max=length - 1)).masked_fill(bags.sum(counts.to(rows.dtype)) == 0, 0)


class _Rows:
    """Each row of the indices is a bag."""

    def within(self, mask: Tensor) -> Tensor:
        return mask

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(1)

    def max(self, x: Tensor) -> Tensor:
        return x.amax(1)

    def spread(self, x: Tensor) -> Tensor:
        return x[:, None]

    def pick(self, x: Tensor, places: Tensor) -> Tensor:
        return x.gather(1, places[:, None]).squeeze(1)


class _Runs:
    """The bags lie end to end, and start at the offsets."""

    def __init__(self, indices: Tensor, offsets: Tensor, has_end: bool) -> None:
        assert_all(offsets[:1] == 0, "the first offset of an embedding bag must be 0")
        assert_all(offsets <= indices.shape[0], "an offset of an embedding bag is beyond the indices")
        self._count = offsets.shape[0] - 1 if has_end else offsets.shape[0]
        bags = torch.bucketize(torch.arange(indices.shape[0], device=indices.device), offsets, right=True) - 1
        self._is_in_one, self._bags = bags < self._count, bags.clamp(max=self._count - 1)

    def within(self, mask: Tensor) -> Tensor:
        return mask & self._is_in_one

    def sum(self, x: Tensor) -> Tensor:
        """This op is linear, so the ranks that split a table add up their bags and not their rows."""
        return torch.ops.aten.embedding_dense_backward(x, self._bags, self._count, -1, False)

    def max(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(self._count, x.shape[1])
        return zeros.scatter_reduce(0, self._bags[:, None].expand(x.shape), x, "amax", include_self=False)

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._bags)

    def pick(self, x: Tensor, places: Tensor) -> Tensor:
        return x.gather(0, places)


LOOKUPS: dict[Any, Any] = {F.embedding: embedding, F.embedding_bag: embedding_bag}
