from apir.driver.disk_cache import run_with_cache as run_with_cache  # MOVED
