# ruff: noqa: I001  # MOVED
from apir.frontend.tracing.dynamic_shapes import SymbolNames as Names  # noqa: F401  # MOVED
from apir.frontend.tracing.dynamic_shapes import DynamicShapes as Symbols  # noqa: F401  # MOVED
