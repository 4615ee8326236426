from apir.cost.measure import now  # noqa: F401  # MOVED
