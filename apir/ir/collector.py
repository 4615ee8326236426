from apir.ir.pass_manager import gc_paused as collector_paused  # noqa: F401  # MOVED
