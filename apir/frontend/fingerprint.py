# ruff: noqa: I001  # MOVED
from apir.frontend.guards.fingerprint import Fingerprint  # noqa: F401  # MOVED
from apir.frontend.guards.fingerprint import Identity  # noqa: F401  # MOVED
