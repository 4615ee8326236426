from apir.frontend.tracing.annotate import EAGER_FALLBACK as OP_BY_OP  # noqa: F401  # MOVED
from apir.frontend.tracing.annotate import shard  # noqa: F401  # MOVED
