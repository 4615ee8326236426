# ruff: noqa: I001  # MOVED
from apir.frontend.graph_break import CaptureWarning  # noqa: F401  # MOVED
from apir.frontend.graph_break import RaisedAfterSideEffect as Raised  # noqa: F401  # MOVED
from apir.frontend.graph_break import GraphBreak as Refusal  # noqa: F401  # MOVED
