from apir.overrides import overridden  # noqa: F401  # MOVED
