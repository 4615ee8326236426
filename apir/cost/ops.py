"""What an op costs: its arithmetic and its memory traffic."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import torch

from apir.dialect.aten import AtenOp
from apir.dialect.attention.ops import is_causal_like, is_sdpa
from apir.dialect.collectives import Collective, Reshard, Transfer, Wait
from apir.dialect.deferred import Deferred
from apir.dialect.experts import computes, unwrapped
from apir.dialect.inplace import InPlace
from apir.dialect.kernels import AddMatmul, AddRows, KernelOp, LazyMatmul, LazyRows
from apir.dialect.pipe import Join, Receive, Send, Share
from apir.dialect.rng import RandomCall
from apir.dialect.signature import Signature
from apir.dialect.tiles import Take
from apir.ir.definition import attrs_key
from apir.ir.graph import Op
from apir.ir.mesh import Coordinates
from apir.ir.sizes import hint
from apir.ir.traits import Trait
from apir.ir.types import TensorType

PER_ELEMENT = 10
"""In FLOPs: writing one element of an op that is bound by memory."""
PER_WEIGHT = 50
"""In FLOPs: updating one weight, against a forward pass that is a third of the step."""
SOFTMAX_FLOPS = 48
"""What each attention score costs besides its matmuls, as arithmetic of a matmul that takes as long."""
OPTIMIZER_STATES = 2
"""AdamW's moments."""
LARGEST_RECYCLED = 32 * 2**20
"""The C allocator takes new pages from the system for anything larger."""

# The kernels whose speeds a cluster's file lists under these names, beside others under their op's.
MATMUL, MATMUL_OPERANDS = "product", "operands of products"
ATTENTION, ATTENTION_BACKWARD = "attention", "attention_backward"
BATCH_NORM, COPY, OPTIMIZER = "batch_norm", "copy", "optimizer"

FIRST: Coordinates = defaultdict(int)
"""The first shard along every axis, which is the largest."""
_CAUSAL_BLOCK = {True: 512, False: 128}
"""Kernels skip masked scores by whole blocks of keys, which are longer on a CPU."""
_RUNS_NO_KERNEL = Collective | Reshard | Transfer | Send | Receive | Share | Join | Wait | Deferred | Take
_CACHE_SIZE = 2**15


class KernelCost(NamedTuple):
    name: str
    flops: float
    nbytes: float
    """Read and written."""
    dtype: torch.dtype = torch.uint8


_kernels: dict[tuple[object, ...], KernelCost | None] = {}


@lru_cache(maxsize=_CACHE_SIZE)
def shard_of(held: TensorType) -> TensorType:
    return held.local(FIRST)


def multiplications(op: Op) -> int:
    """Those of the full contraction, however it is split; 0 for any other op."""
    definition, types, attrs = unwrapped(op)
    if not isinstance(definition, AtenOp) or not computes(op, Trait.CONTRACTION):
        return 0
    signature = definition.signature(types, attrs, op.site)
    counted = {label: hint(size) for label, size in signature.sizes.items() if label not in signature.picked}
    split = math.prod(size for label, size in counted.items() if not label.startswith("_"))
    unsplit = math.prod(size for label, size in counted.items() if label.startswith("_") and not label.endswith("_"))
    # Dimensions that a rule calls just `_` are not shared between tensors, so the largest tensor's stand for them.
    largest = max(
        math.prod(counted.get(label, 1) for expr in tensor for label in expr.labels if label.startswith("_"))
        for tensor in signature.tensors
    )
    return split * max(unsplit, largest)


def relative_cost(op: Op) -> int:
    """In FLOPs, for the full op however it is split. Of a branch, the costlier side counts, and of a loop, one trip."""
    definition = unwrapped(op)[0]
    if isinstance(definition, Deferred):
        return 0
    if definition.regions:
        return max(sum(map(relative_cost, region.ops)) for region in op.regions)
    if not isinstance(definition, AtenOp) or Trait.VIEW in definition.traits:
        return 0
    return PER_ELEMENT * sum(hint(result.type.numel) for result in op.results) + 2 * multiplications(op)


def kernel_cost(op: Op) -> KernelCost | None:
    """On the rank with the largest shards. None for an op that runs no kernel."""
    key = (op.definition, op.operand_types, op.result_types, attrs_key(op.attrs), op.site.device)
    try:
        return _kernels[key]
    except KeyError:
        if len(_kernels) >= _CACHE_SIZE:
            _kernels.clear()
    _kernels[key] = cost = _late_kernel_cost(op) if isinstance(op.definition, KernelOp | InPlace) else _kernel_cost(op)
    return cost


def runs_in_blocks(op: Op) -> bool:
    """Whether it is attention that has the spans of its mask, and so may call a kernel for each run of blocks."""
    return is_sdpa(op) and op.attrs.get("spans", True) is not None


def attention_flops(scores: float, head_size: int, is_backward: bool) -> float:
    """Forward has two matmuls. Backward has four, and computes the scores again."""
    return scores * (2 * head_size * (5 if is_backward else 2) + SOFTMAX_FLOPS)


def _kernel_cost(op: Op) -> KernelCost | None:
    definition, types, attrs = unwrapped(op)
    if isinstance(definition, _RUNS_NO_KERNEL) or not op.results or Trait.VIEW in definition.traits:
        return None
    written = sum(shard_of(held).nbytes for held in op.result_types)
    reads = [shard_of(held).nbytes for held in op.operand_types]
    if op.has_trait(Trait.GATHER):
        reads = [min(size, written) for size in reads]
    elif op.has_trait(Trait.FILL) or op.name == "dist.idle":
        reads = []
    nbytes, dtype = written + sum(reads), op.results[0].type.dtype
    if not isinstance(definition, AtenOp) or not computes(op, Trait.CONTRACTION):
        return KernelCost(_measured_name(op), 0, nbytes, dtype)
    placement = definition.place(types, attrs, op.site)
    signature = placement.signature
    # A picked label shrinks the work too: a rank that holds half of the experts gets half of the tokens.
    count = multiplications(op) * math.prod(dim.local_size(FIRST) / dim.size for dim in placement.splits.values())
    if signature.sizes.keys() >= {"_k", "_d"} and op.has_trait(Trait.ATTENTION):
        return _attention_cost(op, signature, count, nbytes, dtype)
    return KernelCost(op.name if op.has_trait(Trait.CONVOLUTION) else MATMUL, 2 * count, nbytes, dtype)


def _late_kernel_cost(op: Op) -> KernelCost:
    """Of the fused and in-place ops that the late passes make."""
    is_in_place, result = isinstance(op.definition, InPlace), op.results[0].type
    kernel = op.definition.inner(op.attrs)[0] if isinstance(op.definition, InPlace) else op.definition
    shards, written = [shard_of(each) for each in op.operand_types], shard_of(result).nbytes
    # Writing over what was just read fetches no memory of its own.
    nbytes = sum(each.nbytes for each in shards) + (written // 2 if is_in_place else written)
    if isinstance(kernel, LazyMatmul | AddMatmul) or Trait.MATMUL in kernel.traits:
        left, right = shards[-2:]
        return KernelCost(MATMUL, 2 * left.numel * right.shape[1], nbytes, left.dtype)
    if isinstance(kernel, LazyRows | AddRows):
        return KernelCost("aten.add", 0, 3 * shards[isinstance(kernel, AddRows)].nbytes, result.dtype)
    if isinstance(kernel, KernelOp) or Trait.SOFTMAX in kernel.traits:  # These go over their data twice.
        return KernelCost(op.name, 0, 2 * nbytes, result.dtype)
    return KernelCost(kernel.name, 0, nbytes, result.dtype)


def _measured_name(op: Op) -> str:
    """The name under which the speed of a kernel that is bound by memory is measured."""
    if isinstance(op.definition, RandomCall):
        return "rng.fill"
    return BATCH_NORM if BATCH_NORM in op.name and "backward" not in op.name else op.name


def _attention_cost(op: Op, signature: Signature, count: float, nbytes: int, dtype: torch.dtype) -> KernelCost:
    scores, is_backward = count / max(signature.sizes["_d"], 1), "backward" in op.name
    if is_causal_like(op.attrs):
        scores *= (1 + min(1.0, _CAUSAL_BLOCK[op.site.device == "cpu"] / max(signature.sizes["_k"], 1))) / 2
    flops = attention_flops(scores, signature.sizes["_d"], is_backward)
    return KernelCost(ATTENTION_BACKWARD if is_backward else ATTENTION, flops, nbytes, dtype)
