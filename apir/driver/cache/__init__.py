"""The disk cache of compiled programs."""

from apir.driver.cache.running import run_with_cache

__all__ = ["run_with_cache"]
