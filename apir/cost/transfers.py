"""The bytes and the time of one collective, inside a node and between nodes."""

from __future__ import annotations

import math
from typing import NamedTuple

from apir.cost.cluster import Cluster
from apir.ir.mesh import Mesh

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send")
PACKED_BELOW = 128 * 1024
"""Tensors of fewer bytes travel in one message with the other small ones of their bucket."""
NETWORK_LATENCY = 3
"""Of a message between nodes, as a multiple of that inside one."""


class Group(NamedTuple):
    size: int
    per_node: int
    """How many of its members share a node."""

    @property
    def crosses_nodes(self) -> bool:
        return self.per_node < self.size


def group_of(mesh: Mesh, axis: str, cluster: Cluster) -> Group:
    """The slowest of the groups along an axis. Ranks fill the nodes in order."""
    names, size, node = list(mesh), mesh[axis], cluster.devices_per_node
    stride = math.prod(mesh[name] for name in names[names.index(axis) + 1 :])
    if mesh.size <= node or node % (stride * size) == 0:
        return Group(size, size)
    return Group(size, max(1, math.gcd(node, stride * size) // stride))


def pair_of(mesh: Mesh, axis: str, first: int, second: int, cluster: Cluster) -> Group:
    """The ranks at two places along an axis."""
    names, node = list(mesh), cluster.devices_per_node
    stride = math.prod(mesh[name] for name in names[names.index(axis) + 1 :])
    low, high = min(first, second) * stride, (max(first, second) + 1) * stride - 1
    return Group(2, 2 if low // node == high // node else 1)


def bytes_sent(kind: str, nbytes: float, size: int) -> float:
    """By one member. `nbytes` is the larger of its operand and its result."""
    return nbytes if kind == "send" else nbytes * (size - 1) / size * (2 if kind == "all_reduce" else 1)


def rounds(kind: str, size: int) -> int:
    """The messages that follow one another in a tree. Two members reduce by one exchange."""
    return math.ceil(math.log2(size)) * (2 if kind == "all_reduce" and size > 2 else 1)


def collective_time(kind: str, nbytes: float, group: Group, cluster: Cluster, hierarchical: bool = False) -> float:
    """Seconds, once all members have arrived. The links inside a node and the network work at the same time."""
    size, per_node, traits = group.size, group.per_node, cluster.traits
    if size < 2:
        return 0.0
    sent, speed = bytes_sent(kind, nbytes, size), traits.speeds.get(kind, 1.0)
    latency = cluster.latency * traits.overheads.get(kind, 1.0) * rounds(kind, size)
    if not group.crosses_nodes:
        return latency + sent / (cluster.bandwidth * speed)
    if hierarchical:
        crossing = sent * (math.ceil(size / per_node) - 1) / (size - 1)
    elif traits.is_cpu or kind == "all_to_all":
        crossing = sent * (size - per_node) / (size - 1)
    else:
        # NCCL runs a ring through each member's own network card.
        crossing = sent / per_node
    inside, across = (sent - crossing) / cluster.bandwidth, crossing / cluster.network_bandwidth
    takes_turns = hierarchical or traits.is_cpu
    return NETWORK_LATENCY * latency + (inside + across if takes_turns else max(inside, across)) / speed
