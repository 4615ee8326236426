from apir.analysis.layers import find_repetitions as find_runs  # noqa: F401  # MOVED
