# ruff: noqa: I001  # MOVED
from apir.frontend.tracing.annotate import Fetched  # noqa: F401  # MOVED
from apir.frontend.tracing.annotate import collecting  # noqa: F401  # MOVED
from apir.frontend.tracing.annotate import fetch  # noqa: F401  # MOVED
