from apir.rng import fork_rng as borrowed  # noqa: F401  # MOVED
