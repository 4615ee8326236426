from apir.comm.store import fresh_store  # noqa: F401  # MOVED
