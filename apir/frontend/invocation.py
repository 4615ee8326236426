# ruff: noqa: I001  # MOVED
from apir.frontend.guards.invocation import Invocation  # noqa: F401  # MOVED
from apir.frontend.guards.invocation import names_of  # noqa: F401  # MOVED
