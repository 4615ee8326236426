from apir.cost.cluster import cluster_at_hand  # noqa: F401  # MOVED
