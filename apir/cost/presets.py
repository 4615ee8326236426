from apir.cost.cluster import GPUS  # noqa: F401  # MOVED
