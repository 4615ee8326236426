from apir.cost.ops import OPTIMIZER_STATES  # noqa: F401  # MOVED
