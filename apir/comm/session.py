# ruff: noqa: I001  # MOVED
from apir.comm.connections import ConnectionPool as Session  # noqa: F401  # MOVED
from apir.comm.connections import current_pool as current_session  # noqa: F401  # MOVED
from apir.comm.connections import close_pools as end_sessions  # noqa: F401  # MOVED
