# ruff: noqa: I001  # MOVED
from apir.analysis.fusion import is_elementwise as is_itemwise  # noqa: F401  # MOVED
from apir.analysis.fusion import is_fusible as is_fusable  # noqa: F401  # MOVED
from apir.analysis.fusion import is_view  # noqa: F401  # MOVED
from apir.analysis.fusion import viewed  # noqa: F401  # MOVED
