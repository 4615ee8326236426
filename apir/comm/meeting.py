from apir.comm.handshake import user_line  # noqa: F401  # MOVED
