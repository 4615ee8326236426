from apir.passes.registry import default_passes  # noqa: F401  # MOVED
