from apir.frontend.guards.builtin_overrides import BuiltinOverrides as Shadows  # noqa: F401  # MOVED
from apir.frontend.guards.builtin_overrides import uncompiled_type  # noqa: F401  # MOVED
