from apir.kernels.memory import (
    LARGEST_KEPT,  # noqa: F401  # MOVED
    keep_freed_memory,  # noqa: F401  # MOVED
)
