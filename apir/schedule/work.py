from apir.schedule.schedule import Schedule  # noqa: F401  # MOVED
