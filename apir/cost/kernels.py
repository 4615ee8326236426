"""The arithmetic, the memory traffic and the time of one op, on the rank with the largest pieces."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import torch

from apir.cost.cluster import Cluster
from apir.dialect.aten import AtenOp
from apir.dialect.collectives import Collective, Reshard, Transfer
from apir.dialect.draws import RandomCall
from apir.dialect.experts import unwrapped
from apir.dialect.pipe import Join, Receive, Send, Share
from apir.dialect.signature import Signature
from apir.ir.definition import attrs_key
from apir.ir.graph import Op
from apir.ir.mesh import Coordinates
from apir.ir.sizes import hint
from apir.ir.types import TensorType

FIRST: Coordinates = defaultdict(int)
"""The first piece along every axis, which is the largest."""
PRODUCT, ATTENTION, ATTENTION_BACKWARD, COPY = "product", "attention", "attention_backward", "copy"
BATCH_NORM, OPERANDS_OF_PRODUCTS, OPTIMIZER = "batch_norm", "operands of products", "optimizer"
LARGEST_RECYCLED = 32 * 2**20
CACHE_BYTES = 2 * 2**20
SOFTMAX_FLOPS = 48
"""What each attention score costs besides its products, as arithmetic of a product that takes as long."""
_CAUSAL_BLOCK = {True: 512, False: 128}
"""Kernels skip masked scores by whole blocks of keys, which are longer on a CPU."""
_PICKING = frozenset(("embedding", "lookup", "index", "index_select", "gather", "pick"))
_REMEMBERED = 2**15


class Work(NamedTuple):
    kernel: str
    flops: float
    nbytes: int
    """Read and written."""
    dtype: torch.dtype


_works: dict[tuple[object, ...], Work | None] = {}


@lru_cache(maxsize=_REMEMBERED)
def shard_of(held: TensorType) -> TensorType:
    return held.local(FIRST)


def kernel_time(name: str, flops: float, nbytes: float, dtype: torch.dtype, cluster: Cluster) -> float:
    traits = cluster.traits
    speed, overhead = traits.speeds.get(name, 1.0), traits.op_overhead * traits.overheads.get(name, 1.0)
    overhead *= overhead_share(nbytes, cluster)
    arithmetic = flops / (cluster.flops * speed * traits.speeds.get(str(dtype), 1.0))
    traffic = nbytes / (cluster.memory_bandwidth * (traits.speeds.get(OPERANDS_OF_PRODUCTS, 1.0) if flops else speed))
    return overhead + arithmetic + traffic if traits.is_cpu else max(overhead, arithmetic, traffic)


def overhead_share(nbytes: float, cluster: Cluster) -> float:
    """For an op that moves `nbytes`, and for the views that follow it."""
    cached = cluster.traits.cached_share
    return cached + (1 - cached) * min(1.0, nbytes / CACHE_BYTES)


def copy_time(nbytes: int, cluster: Cluster) -> float:
    return kernel_time(COPY, 0, 2 * nbytes, torch.uint8, cluster)


def allocation_time(nbytes: int, cluster: Cluster) -> float:
    return nbytes * cluster.traits.page_fault if nbytes >= LARGEST_RECYCLED else 0.0


def scratch_bytes(op: Op, cluster: Cluster) -> int:
    """On a CPU a convolution copies what it reads and writes into a blocked layout."""
    if not cluster.traits.is_cpu or not op.name.startswith("aten.convolution"):
        return 0
    # Backward computes one gradient, which stands in for the operand of its size.
    return sum(shard_of(each.type).nbytes for each in (*op.operands, *(() if "backward" in op.name else op.results)))


def optimizer_time(nbytes: float, tensors: int, cluster: Cluster, states: int = 2) -> float:
    """A fused update of `nbytes` of weights. It reads their gradients, and reads and writes them and their state."""
    traffic = (3 + 2 * states) * nbytes
    return tensors * cluster.traits.tensor_overhead + kernel_time(OPTIMIZER, 0, traffic, torch.uint8, cluster)


def is_product(op: Op) -> bool:
    """An op with regions counts as one if it holds one."""
    if op.definition.regions:
        return any(is_product(inner) for region in op.regions for inner in region.ops)
    definition = unwrapped(op)[0]
    return isinstance(definition, AtenOp) and definition.rule is not None and definition.rule.is_product


def multiplications(op: Op) -> int:
    """Those of a whole product, however it is split; 0 for any other op."""
    definition, types, attrs = unwrapped(op)
    if not isinstance(definition, AtenOp) or not is_product(op):
        return 0
    signature = definition.signature(types, attrs, op.site)
    counted = {label: hint(size) for label, size in signature.sizes.items() if label not in signature.picked}
    split = math.prod(size for label, size in counted.items() if not label.startswith("_"))
    whole = math.prod(size for label, size in counted.items() if label.startswith("_") and not label.endswith("_"))
    # Dimensions that a rule calls just `_` are not shared between tensors, so the largest tensor's stand for them.
    largest = max(
        math.prod(counted.get(label, 1) for expr in tensor for label in expr.labels if label.startswith("_"))
        for tensor in signature.tensors
    )
    return split * max(whole, largest)


def work_of(op: Op) -> Work | None:
    """None for an op that runs no kernel."""
    key = (op.definition, op.operand_types, op.result_types, attrs_key(op.attrs), op.site.device)
    if key not in _works:
        if len(_works) >= _REMEMBERED:
            _works.clear()
        _works[key] = _work(op)
    return _works[key]


def _work(op: Op) -> Work | None:
    definition, types, attrs = unwrapped(op)
    moves = isinstance(definition, Collective | Reshard | Transfer | Send | Receive | Share | Join)
    if moves or op.name == "dist.wait" or not op.results or (isinstance(definition, AtenOp) and definition.may_alias):
        return None
    written = sum(shard_of(held).nbytes for held in op.result_types)
    reads = [shard_of(held).nbytes for held in op.operand_types]
    stem = op.name.partition(".")[2]
    if stem in _PICKING:
        reads = [min(size, written) for size in reads]
    elif stem.endswith("_like") or stem.startswith("new_") or op.name == "dist.idle":
        reads = []
    nbytes, dtype = written + sum(reads), op.results[0].type.dtype
    if not isinstance(definition, AtenOp) or not is_product(op):
        return Work(_family(op), 0, nbytes, dtype)
    placement = definition.place(types, attrs, op.site)
    signature = placement.signature
    # A picked label shrinks the work too: a rank that holds half of the experts gets half of the rows.
    count = multiplications(op) * math.prod(dim.local_size(FIRST) / dim.size for dim in placement.splits.values())
    if "_q" in signature.sizes:
        return _attention(op, signature, count, nbytes, dtype)
    return Work(op.name if "convolution" in stem else PRODUCT, 2 * count, nbytes, dtype)


def _family(op: Op) -> str:
    """The name under which the speed of a kernel that is no product is measured."""
    if isinstance(op.definition, RandomCall):
        return "rng.fill"
    return BATCH_NORM if BATCH_NORM in op.name and "backward" not in op.name else op.name


def _attention(op: Op, signature: Signature, multiplications: float, nbytes: int, dtype: torch.dtype) -> Work:
    scores, is_backward = multiplications / max(signature.sizes["_d"], 1), "backward" in op.name
    if op.attrs.get("is_causal"):
        scores *= causal_share(signature.sizes["_k"], op.site.device == "cpu")
    flops = attention_flops(scores, signature.sizes["_d"], is_backward)
    return Work(ATTENTION_BACKWARD if is_backward else ATTENTION, flops, nbytes, dtype)


def causal_share(keys: int, is_cpu: bool) -> float:
    return (1 + min(1.0, _CAUSAL_BLOCK[is_cpu] / max(keys, 1))) / 2


def attention_flops(scores: float, head_size: int, is_backward: bool) -> float:
    """Forward has two products. Backward has four, and computes the scores again."""
    return scores * (2 * head_size * (5 if is_backward else 2) + SOFTMAX_FLOPS)
