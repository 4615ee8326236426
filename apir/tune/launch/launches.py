from apir.tune.launch.runner import settings_of  # noqa: F401  # MOVED
