from apir.tensor.convert import join_rows  # noqa: F401  # MOVED
