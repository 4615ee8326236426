# ruff: noqa: I001  # MOVED
from apir.comm.store import FailureNote as Note  # noqa: F401  # MOVED
from apir.comm.store import follow_notes  # noqa: F401  # MOVED
from apir.comm.store import leave_note  # noqa: F401  # MOVED
