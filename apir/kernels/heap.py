# ruff: noqa: I001  # MOVED
from apir.kernels.memory import LARGEST_KEPT  # noqa: F401  # MOVED
from apir.kernels.memory import keep_freed_memory  # noqa: F401  # MOVED
