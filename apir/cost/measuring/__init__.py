"""`Cluster.measure`: timing this machine's kernels, and its links through apir's own communicator."""

from apir.cost.measuring.machine import cluster_at_hand

__all__ = ["cluster_at_hand"]
