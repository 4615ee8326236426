from apir.kernels.memory import empty  # noqa: F401  # MOVED
