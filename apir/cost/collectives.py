"""What a collective costs: the bytes of a ring algorithm, and the latency of a tree algorithm."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import numpy as np

from apir.ir.graph import Op
from apir.ir.mesh import STAGE_AXIS, Mesh

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send")
NETWORK_LATENCY = 3
"""Of a message between nodes, as a multiple of that inside one."""

PER_BYTE_SENT = 50
"""In FLOPs, for passes, which know no cluster. The next three are for them too."""
COLLECTIVE_LATENCY_BYTES = 1024
"""What starting a collective costs. It is small, so that it chooses only among plans that send alike."""
OUTER_AXIS_FACTOR = 1.1
"""How much more a byte costs on each axis than on the one inside it."""
REPACKING_FACTOR = 1.25
"""A gather or a scatter also repacks its shards, so two of them cost more than an all-reduce."""

_Bytes = TypeVar("_Bytes", float, np.ndarray)


class RankGroup(NamedTuple):
    size: int
    per_node: int
    """How many of its members share a node."""

    @property
    def crosses_nodes(self) -> bool:
        return self.per_node < self.size

    @classmethod
    def along(cls, mesh: Mesh, axis: str, node_size: int) -> RankGroup:
        """The slowest of the groups along an axis. Ranks fill the nodes in order."""
        size, stride = mesh[axis], mesh.stride(axis)
        if mesh.size <= node_size or node_size % (stride * size) == 0:
            return cls(size, size)
        return cls(size, max(1, math.gcd(node_size, stride * size) // stride))

    @classmethod
    def between_stages(cls, mesh: Mesh, first: int, second: int, node_size: int) -> RankGroup:
        stride = mesh.stride(STAGE_AXIS)
        low, high = min(first, second) * stride, (max(first, second) + 1) * stride - 1
        return cls(2, 2 if low // node_size == high // node_size else 1)


def kind_of(op: Op) -> str:
    """Of a collective or a send. The exchanges of experts' tokens count as an all-to-all."""
    return next((kind for kind in KINDS if op.name.partition(".")[2].startswith(kind)), "all_to_all")


def display_name(op: Op) -> str:
    return op.name.partition(".")[2].replace("_start", " (weights)" if "gather" in op.name else " (gradients)")


def bytes_sent(kind: str, nbytes: _Bytes, size: int) -> _Bytes:
    """By one member. `nbytes` is the larger of its operand and its result."""
    return nbytes if kind == "send" else nbytes * (size - 1) / size * (2 if kind == "all_reduce" else 1)


def rounds(kind: str, size: int) -> int:
    """The messages that follow one another in a tree. Two members reduce by one exchange."""
    return math.ceil(math.log2(size)) * (2 if kind == "all_reduce" and size > 2 else 1)
