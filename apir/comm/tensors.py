from apir.comm.transport import SMALL_BYTES  # noqa: F401  # MOVED
