"""The way that always works: every rank gathers the operands and runs the op as one device would."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from apir.comm.meeting import user_line
from apir.containers import tree_leaves, tree_map_only
from apir.dialect.aten import aten_op
from apir.dialect.torch_internals import OpOverload
from apir.errors import Error, warn
from apir.frontend.annotate import OP_BY_OP
from apir.frontend.torch_internals import running_autograd_node
from apir.rng import drawing_from
from apir.tensor.sharded import ShardedTensor
from apir.tensor.shards import Base

aten = torch.ops.aten

# Their schemas do not say so.
_UPDATE_STATISTICS = {
    aten.native_batch_norm,
    aten.cudnn_batch_norm,
    aten.miopen_batch_norm,
    aten.batch_norm_update_stats,
}
# They read nothing of their target, so it need not be gathered.
_RANDOM_FILLS = {aten.normal_, aten.uniform_}
_warned: set[OpOverload] = set()


def written_names(op: OpOverload) -> list[str]:
    """The arguments that an op may write to."""
    declared = [argument.name for argument in aten_op(op).schema.arguments if argument.is_written]
    return [*declared, "running_mean", "running_var"] if op.overloadpacket in _UPDATE_STATISTICS else declared


def run_whole(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], generator: torch.Generator | None = None
) -> Any:
    what, named = str(op), aten_op(op).schema.named(args, kwargs)
    written = [item for item in tree_leaves([named.get(name) for name in written_names(op)]) if _is_sharded(item)]
    for tensor in written:
        tensor._shards.check_writable()
    bases = dict.fromkeys(tensor._shards.base for tensor in written)
    is_overwritten = op.overloadpacket in _RANDOM_FILLS and all(tensor._shards in bases for tensor in written)
    mirrors: dict[Base, Tensor] = {b: b.blank(b.device) if is_overwritten else b.mirror(what) for b in bases}
    wholes: dict[int, tuple[ShardedTensor, Tensor]] = {}

    def whole(tensor: ShardedTensor) -> Tensor:
        if id(tensor) not in wholes:
            mirror = mirrors.get(tensor._shards.base)
            plain = _gathered(tensor, what) if mirror is None else tensor._shards.view_of(mirror)
            wholes[id(tensor)] = tensor, plain
        return wholes[id(tensor)][1]

    plain_args, plain_kwargs = tree_map_only(ShardedTensor, whole, (args, kwargs))
    with nullcontext() if generator is None else drawing_from(generator):
        result = op(*plain_args, **plain_kwargs)
    if any(whole(tensor).shape != tensor.shape for tensor in written):
        raise Error(f"{op} would resize a ShardedTensor, which is not possible; use its result in place of out=")
    for base, mirror in mirrors.items():
        base.scatter(mirror, what)
    originals = {id(whole(tensor)): tensor for tensor in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result) if written else result


def warn_of_gathering(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Once for each op, and only if it gathers something that is split."""
    # An op-by-op call has a warning of its own, and in backward the line would be that of `backward()`.
    if op.namespace == "aten" and (OP_BY_OP.get() is not None or running_autograd_node() is not None):
        return
    if op in _warned or not any(_is_sharded(x) and x.dist_type.split_axes for x in tree_leaves((args, kwargs))):
        return
    _warned.add(op)
    warn(
        f"{op} at {user_line()} has no sharding rule, so every rank gathers its operands and runs it whole. "
        "The result is right; to save the time and memory, declare a rule with apir.rule"
    )


def _gathered(tensor: ShardedTensor, what: str) -> Tensor:
    """With the order of strides that it has on one device, on which random numbers and results' strides depend."""
    whole = tensor._shards.gather(what)
    if tensor.is_contiguous():
        return whole.contiguous()
    shaped = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_like(shaped, device=whole.device).copy_(whole)


def _is_sharded(item: Any) -> bool:
    return isinstance(item, ShardedTensor)
